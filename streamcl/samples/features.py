"""Vectors and feature dicts as users give them, checked and turned into arrays."""

import datetime as dt
import hashlib
import re
from collections.abc import Mapping
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from itertools import islice
from numbers import Real
from typing import Any
from uuid import UUID

import numpy as np
import torch

from streamcl.core.errors import InvalidTypeError, InvalidValueError, shown
from streamcl.samples.frames import Code, from_row, is_missing, is_pandas, is_row
from streamcl.samples.labels import as_label

MAX_FEATURES = 65_536
#: Sums of these, and their differences, stay finite in float32.
MAX_MAGNITUDE = 1e30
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
Key = str | int | tuple[Any, ...]
_COMPARABLE_TYPES, _MAX_CACHED_NAMES = frozenset((float, int, bool, str, type(None))), 1024
_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)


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
    return _entries(x) if isinstance(x, Mapping) else _vector(x)


def holds_plain_values(x: dict[Any, Any]) -> bool:
    """Whether `==` tells that it would be read as another is."""
    return len(x) <= _MAX_CACHED_NAMES and _COMPARABLE_TYPES.issuperset(map(type, x.values()))


def plain_features(x: Mapping[Any, Any]) -> dict[Key, float | str]:
    """An equal sample of plain keys and values, without the missing ones."""
    values = ((_key(key), _value(key, value)) for key, value in x.items())
    return {key: value for key, value in values if value is not None}


def name_hashes(names: tuple[Any, ...]) -> list[int] | None:
    """The keys of the numbers of these names; None if some name is not a plain one."""
    if len(names) > MAX_FEATURES or not {str, int}.issuperset(map(type, names)):
        return None
    return [_name_hash(_key(name)) for name in names]


def _entries(x: Mapping[Any, Any]) -> np.ndarray:
    """By kind, and then in the order of their hashes and so not of the dict."""
    rows = []
    for key, value in plain_features(x).items():
        name = _name_hash(key)
        if isinstance(value, str):
            rows.append((CATEGORY, _category_hash(key, value), 1.0, field_of(name)))
            rows += ((WORD, _category_hash(key, w), 1.0, field_of(~name)) for w in _words(value))
        else:
            rows.append((CODE if type(value) is Code else NUMBER, name, value, 0))
    return np.array([(key, value, kind, field) for kind, key, value, field in sorted(rows)], ENTRY)


def field_of(name_hash: int) -> int:
    return 1 + name_hash % (FIELDS - 1)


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
    cells = [_value(place, value) for place, value in enumerate(x)]
    if text := next((cell for cell in cells if isinstance(cell, str)), None):
        raise InvalidTypeError(
            f"a vector holds numbers, not {text!r:.40}; put categories in a dict"
        )
    return np.array(cells, np.float64)


def _key(key: object) -> Key:
    if type(key) is str:
        return key
    key = key.item() if isinstance(key, np.generic) else key
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, int):
        return int(as_label(key, "feature's name"))
    if isinstance(key, tuple):
        return tuple(map(_key, key))
    raise InvalidTypeError(
        f"a feature's name is a string, an integer or a tuple of them: {shown(key)}"
    )


def _value(key: object, value: Any) -> float | str | None:
    if type(value) is float and abs(value) <= MAX_MAGNITUDE:
        return value
    if is_missing(value):
        return None
    if isinstance(value, np.datetime64 | np.timedelta64):  # Nanoseconds would come out as an int.
        value = value.astype(f"{value.dtype.char}8[us]")
    if isinstance(value, np.generic | np.ndarray | torch.Tensor) and value.ndim == 0:
        return None if (value := value.item()) is None else _plain_value(key, value)
    return _plain_value(key, value)


def _plain_value(key: object, value: Any) -> float | str | None:
    if isinstance(value, str):
        return str.__str__(value) or None
    if isinstance(value, float | int | Decimal | Real):
        if value != value:
            return None
        if abs(value) > MAX_MAGNITUDE:  # type: ignore[operator]
            raise InvalidValueError(
                f"feature {shown(key)} is infinite or beyond ±{MAX_MAGNITUDE:g}; "
                "give None or NaN for a missing value"
            )
        return value if type(value) is Code else float(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace") or None
    if isinstance(value, Enum | UUID) or is_pandas(value, "Interval"):
        return str(value)
    if isinstance(value, dt.time):
        return 3600 * value.hour + 60 * value.minute + value.second + value.microsecond / 1e6
    if is_pandas(value, "Period"):
        value = value.start_time
    if isinstance(value, dt.date):
        value = value if isinstance(value, dt.datetime) else dt.datetime.combine(value, dt.time())
        value = value.replace(tzinfo=value.tzinfo or dt.UTC) - _EPOCH
    if isinstance(value, dt.timedelta):
        return value.total_seconds()
    raise InvalidTypeError(
        f"feature {shown(key)} must be a number, a string, a time or None, not "
        f"{type(value).__name__}"
    )


@lru_cache(4096)
def code_hash(column_hash: int, code: float) -> int:
    return _hash(f"{column_hash}={code + 0.0!r}")


def _category_hash(key: Key, value: str) -> int:
    return _hash(ascii((key, value))[:-1])


@lru_cache(4096)
def _name_hash(key: Key) -> int:
    return _hash(ascii(key))


def _hash(text: str) -> int:
    """The same in every process, unlike `hash`."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)
