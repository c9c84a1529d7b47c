"""Vectors and feature dicts as users give them, checked and turned into arrays."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any, cast

import numpy as np
import torch

from streamcl.core.errors import InvalidTypeError, InvalidValueError
from streamcl.samples.frames import Code, from_row, is_row
from streamcl.samples.spelled import MAX_MAGNITUDE, spelled
from streamcl.samples.times import Moment
from streamcl.samples.values import (
    FLAT_TYPES,
    MAX_FEATURES,
    Key,
    plain_features,
    plain_key,
    plain_value,
)

#: A dict is read as an array of these, and a vector as float64 with NaN where a value is missing.
ENTRY = np.dtype([("key", np.int64), ("value", np.float64), ("kind", np.int8), ("field", np.int16)])
#: An entry's kind. A code's key is its column's, and any other category's stands for its value too.
NUMBER, CODE, CATEGORY, WORD = range(4)
#: An entry's field is one of this many, by its key's name. Numbers all have the first.
FIELDS = 251
#: A text in a dict counts by this many of its first words.
MAX_WORDS = 512
#: Scripts without spaces count by the character.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
WORD_PATTERN = re.compile(
    rf"[{_UNSPACED}]|[^\s!-/:-@\[-`{{-~\u2000-\u206f\u3000-\u303f\uff00-\uff20{_UNSPACED}]+"
)
DIVIDER = re.compile(rf"[\s{_UNSPACED}]")
#: The widths of embeddings. Unless they have unit length, they are among the third.
MIN_EMBEDDING, MAX_EMBEDDING, ENCODER_WIDTHS = 64, 4096, range(384, 4097, 128)
_COMPARABLE_TYPES, _MAX_CACHED_NAMES = frozenset((float, int, bool, str, type(None))), 1024


def is_features(x: object) -> bool:
    if isinstance(x, np.ndarray | torch.Tensor):
        return x.ndim == 1
    return isinstance(x, Mapping | list | tuple) or is_row(x)


def read_features(x: Any) -> np.ndarray:
    x = from_row(x)
    if not is_features(x):
        shape = f" of shape {tuple(x.shape)}" if hasattr(x, "shape") else ""
        raise InvalidTypeError(
            f"this learner takes a numeric vector or a dict of features, not {type(x).__name__}"
            + shape
        )
    if len(x) > MAX_FEATURES:
        raise InvalidValueError(f"a sample has at most {MAX_FEATURES:,} features, not {len(x):,}")
    return as_entries(sorted(entry_rows(x))) if isinstance(x, Mapping) else _vector(x)


def is_embedding(sample: np.ndarray) -> bool:
    """Whether it looks like an encoder's output: many unequal numbers of one size and both signs.

    It has unit length, or else a width that encoders have.
    """
    values = sample["value"] if sample.dtype == ENTRY else sample
    if not MIN_EMBEDDING <= len(values) <= MAX_EMBEDDING or np.isnan(values).any():
        return False
    is_usual = abs(np.square(values).sum() - 1) < 0.02 or len(values) in ENCODER_WIDTHS
    is_even = np.ptp(values) < 200 * np.median(np.abs(values)) and 0.3 < np.mean(values > 0) < 0.7
    return bool(is_usual and is_even and 2 * len(np.unique(values)) > min(len(values), 400))


def holds_plain_values(x: dict[Any, Any]) -> bool:
    """Whether `==` tells that it would be read as another is."""
    return len(x) <= _MAX_CACHED_NAMES and _COMPARABLE_TYPES.issuperset(map(type, x.values()))


def names_in(x: Any) -> tuple[Any, ...]:
    """The keys that have a value, in a dict or a row that has been read."""
    x = x if isinstance(x, dict) else from_row(x)
    if not isinstance(x, Mapping):
        return ()
    if not FLAT_TYPES.issuperset(map(type, x.values())):
        return tuple(plain_features(x))
    return tuple([key for key, value in x.items() if value == value and value not in (None, "")])


def name_hashes(names: tuple[Any, ...]) -> list[int] | None:
    """The keys of the numbers of these names; None if some name is not a plain one."""
    if len(names) > MAX_FEATURES or not {str, int}.issuperset(map(type, names)):
        return None
    return [name_hash(plain_key(name)) for name in names]


def entry_rows(x: Mapping[Any, Any]) -> list[tuple[int, int, float, int]]:
    """They sort by kind, and then in the order of their hashes and so not of the dict."""
    rows = []
    for key, given in plain_features(x).items():
        name, value = name_hash(key), cast(Any, given)
        if type(value) is float:
            rows.append((NUMBER, name, value, 0))
            continue
        if isinstance(given, str):
            rows.append((CATEGORY, _category_hash(key, given), 1.0, field_of(name)))
            rows += ((WORD, _category_hash(key, w), 1.0, field_of(~name)) for w in _words(given))
            value = spelled(given)
        if isinstance(value, tuple):
            rows += ((CATEGORY, _category_hash(key, one), 1.0, field_of(name)) for one in value)
        elif value is not None:
            rows.append((CODE if type(value) is Code else NUMBER, name, value, 0))
        if isinstance(value, Moment):
            rows += ((NUMBER, cycle_hash(key, of), at, 0) for of, at in value.cycles().items())
    return rows


def as_entries(rows: Iterable[tuple[int, int, float, int]]) -> np.ndarray:
    return np.array([(key, value, kind, field) for kind, key, value, field in rows], ENTRY)


def field_of(name_hash: int) -> int:
    """The vocabulary reads its low byte. The rest tells a stored category's key from others."""
    more, field = divmod(name_hash, FIELDS - 1)
    return 1 + field + (more % 128 << 8)


def _words(text: str) -> set[str]:
    """None for a single word, or for an id that only punctuation divides."""
    if not DIVIDER.search(text):
        return set()
    words = {found[0].casefold() for found in islice(WORD_PATTERN.finditer(text), MAX_WORDS)}
    return words - {text}


def _vector(x: Any) -> np.ndarray:
    if not len(x):
        raise InvalidValueError("the vector is empty")
    if isinstance(x, torch.Tensor):
        x = x.detach().cpu()
        x = (x.double() if x.is_floating_point() else x).numpy()
    if isinstance(x, np.ndarray) and x.dtype.kind in "biuf":
        values = np.ma.filled(x.astype(np.float64), np.nan)
        if not (np.abs(values) > MAX_MAGNITUDE).any():
            return values
    cells = [plain_value(place, value) for place, value in enumerate(x)]
    if text := next((cell for cell in cells if isinstance(cell, str)), None):
        raise InvalidTypeError(
            f"a vector holds numbers, not {text!r:.40}; put categories in a dict"
        )
    return np.array(cells, np.float64)


@lru_cache(4096)
def code_hash(column_hash: int, code: float) -> int:
    return _hash(f"{column_hash}={code + 0.0!r}")


def _category_hash(key: Key, value: str) -> int:
    return _hash(ascii((key, value))[:-1])


@lru_cache(4096)
def cycle_hash(key: Key, cycle: str) -> int:
    return _hash(f"{key!a} {cycle}")


@lru_cache(4096)
def name_hash(key: Key) -> int:
    return _hash(ascii(key))


def _hash(text: str) -> int:
    """The same in every process, unlike `hash`."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)
