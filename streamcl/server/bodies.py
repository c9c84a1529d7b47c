"""A request's body as records, within the stated limits."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from streamcl.core.errors import InvalidValueError, check_choice
from streamcl.core.prompt import Prompt
from streamcl.core.validation import validated
from streamcl.live.records import FIELDS, Record
from streamcl.live.wire import (
    MAX_PIXELS,
    LearnRequest,
    PredictRequest,
    TooLargeError,
    as_object,
    decode_image,
    is_correction,
    parse_json,
)
from streamcl.samples.features import is_features
from streamcl.samples.labels import Label
from streamcl.samples.target_kind import TargetKind
from streamcl.samples.values import MAX_FEATURES

MAX_BODY_NBYTES = 16 * 2**20
MAX_BATCH = 1000
Model = type[LearnRequest | PredictRequest]


def from_json_body(data: object, model: Model) -> Iterator[Record]:
    """One record, or a list of them."""
    pixels = MAX_PIXELS
    for number, item in enumerate(_within_batch(data if isinstance(data, list) else [data])):
        with _naming(number, isinstance(data, list)):
            if is_correction(item := as_object(item)):
                raise InvalidValueError(f"a correction has its own route, /{next(iter(item))}")
            request = validated(model, item, "field")
            if is_features(x := request.sample(pixels)) and len(x) > MAX_FEATURES:
                raise TooLargeError(f"a sample has at most {MAX_FEATURES:,} features")
            record = request.record(x)
        pixels -= _pixels(x)
        yield record


def from_uploads(
    files: list[bytes],
    texts: list[tuple[str, str]],
    labels: Mapping[str, Label],
    model: Model,
    target: TargetKind,
) -> Iterator[Record]:
    """A form has only text, so a `y` that spells a known integer or bool label is that label."""
    columns: dict[str, list[str]] = {}
    for name, text in texts:
        check_choice("field", name[:40], FIELDS[1:])
        columns.setdefault(name, []).append(text)
    if not files or any(len(column) != len(files) for column in columns.values()):
        raise InvalidValueError(
            "a form holds image files, and any y, id, task, key or weight once for each file"
        )
    pixels = MAX_PIXELS
    for number, file in enumerate(_within_batch(files)):
        given: dict[str, Any] = {name: c[number] for name, c in columns.items() if c[number]}
        if "y" in given:
            given["y"] = target.from_form(given["y"], labels, parse_json)
        with _naming(number, len(files) > 1):
            if "weight" in given:
                given["weight"] = parse_json(given["weight"])
            record = validated(model, given, "field").record(x := decode_image(file, pixels))
        pixels -= _pixels(x)
        yield record


def _within_batch(items: list[Any]) -> list[Any]:
    if len(items) > MAX_BATCH:
        raise TooLargeError(f"a batch holds at most {MAX_BATCH:,} records, not {len(items):,}")
    return items


def _pixels(x: object) -> int:
    if isinstance(x, Prompt):
        return sum(map(_pixels, x.images))
    return x.shape[0] * x.shape[1] if isinstance(x, np.ndarray) else 0


@contextmanager
def _naming(number: int, in_batch: bool) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        if in_batch:
            error.args = (f"record {number}: {error}",)
        raise
