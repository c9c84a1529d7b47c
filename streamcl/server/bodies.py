"""A request's body as records, within the stated limits."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from streamcl.core.errors import InvalidValueError, check_choice
from streamcl.core.prompt import Prompt
from streamcl.live.records import FIELDS, Record, checked_name, plain_sample
from streamcl.live.wire import MAX_PIXELS, TooLargeError, decode_image, from_json
from streamcl.samples.features import MAX_FEATURES, is_features
from streamcl.samples.labels import Label

MAX_BODY_NBYTES = 16 * 2**20
MAX_BATCH = 1000
Fields = dict[str, Any]


def from_json_body(data: object) -> Iterator[Fields]:
    """One record, or a list of them."""
    pixels = MAX_PIXELS
    for number, item in enumerate(_within_batch(data if isinstance(data, list) else [data])):
        with _naming(number, isinstance(data, list)):
            if "x" not in (fields := from_json(item, pixels)):
                raise InvalidValueError(f"a correction has its own route, /{next(iter(fields))}")
            if is_features(x := fields["x"]) and len(x) > MAX_FEATURES:
                raise TooLargeError(f"a sample has at most {MAX_FEATURES:,} features")
        pixels -= _pixels(x)
        yield fields


def from_uploads(
    files: list[bytes], texts: list[tuple[str, str]], labels: Mapping[str, Label]
) -> Iterator[Fields]:
    """A form has only text, so a `y` that spells a known integer or bool label is that label."""
    columns: dict[str, list[str]] = {}
    for name, text in texts:
        check_choice("field", name[:40], FIELDS[1:])
        columns.setdefault(name, []).append(text)
    if not files or any(len(column) != len(files) for column in columns.values()):
        raise InvalidValueError(
            "a form holds image files, and any y, id, task or key once for each file"
        )
    pixels = MAX_PIXELS
    for number, file in enumerate(_within_batch(files)):
        fields: Fields = dict.fromkeys(FIELDS) | {n: c[number] or None for n, c in columns.items()}
        with _naming(number, len(files) > 1):
            x = decode_image(file, pixels)
        pixels -= _pixels(x)
        yield fields | {"x": x, "y": labels.get(fields["y"], fields["y"])}


def as_records(rows: list[Fields], read: Callable[..., Record]) -> list[Record]:
    records = []
    for number, fields in enumerate(rows):
        with _naming(number, len(rows) > 1):
            records.append(read(**fields))
    return records


def question(x: object, y: object, id: object, task: object, key: object) -> Record:
    """A record for /predict, which needs no id."""
    if x is None or y is not None:
        raise InvalidValueError("a prediction takes x and no y")
    if id is not None:
        return Record.checked(x, y, id, task, key)
    return Record(plain_sample(x), task=checked_name(task, "task"))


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
