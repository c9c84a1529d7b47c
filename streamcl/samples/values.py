"""A feature's name and its value in their plain forms, from whatever types users hold them in."""

import datetime as dt
from collections.abc import Iterator, Mapping, Set
from decimal import Decimal
from enum import Enum
from numbers import Real
from typing import Any
from uuid import UUID

import numpy as np
import torch

from streamcl.core.errors import InvalidTypeError, InvalidValueError, shown
from streamcl.samples.frames import Code, is_missing, is_pandas
from streamcl.samples.labels import as_label
from streamcl.samples.spelled import MAX_MAGNITUDE
from streamcl.samples.times import Moment

MAX_FEATURES, MAX_DEPTH = 65_536, 32
Key = str | int | tuple[Any, ...]
#: A tuple is a set of categories.
Value = float | str | tuple[str, ...]
_NUMBERS = frozenset((float, int, bool, np.float64))
FLAT_TYPES = frozenset((float, int, bool, str, type(None), np.float64, np.float32, np.int64))


def plain_features(x: Mapping[Any, Any]) -> dict[Key, Value]:
    """An equal sample of plain keys and values, flattened, and without the missing ones."""
    if FLAT_TYPES.issuperset(map(type, x.values())):
        values = ((plain_key(key), plain_value(key, value)) for key, value in x.items())
        return {key: value for key, value in values if value is not None}
    flat, count = dict[Key, Value](), 0
    for key, nested in x.items():
        for name, value in _flattened(plain_key(key), nested, 0):
            if (count := count + 1) > MAX_FEATURES:
                raise InvalidValueError(f"a sample has at most {MAX_FEATURES:,} features")
            if value is not None and flat.setdefault(name, value) is not value:
                raise InvalidValueError(f"two features are called {shown(name)} once flattened")
    return flat


def stored(value: Value) -> Any:
    """For JSON, which would lose its type."""
    if isinstance(value, Moment):
        return {"time": value.time.isoformat()}
    return [value] if type(value) is Code else value


def restored(value: Any) -> Value:
    if isinstance(value, dict):
        return Moment(dt.datetime.fromisoformat(value["time"]))
    if isinstance(value, list):
        return tuple(value) if isinstance(value[0], str) else Code(*value)
    return value


def _flattened(name: Key, value: Any, depth: int) -> Iterator[tuple[Key, Any]]:
    """A list's strings are categories, as is all in a set. Any other item goes by its place."""
    if depth > MAX_DEPTH:
        raise InvalidValueError(f"feature {shown(name)} is nested more than {MAX_DEPTH} deep")
    if isinstance(value, np.ndarray | torch.Tensor) and value.ndim:
        value = value[: MAX_FEATURES + 1].tolist()
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _flattened(f"{name}.{plain_key(key)}", inner, depth + 1)
    elif isinstance(value, list | tuple | Set):
        if len(value) > MAX_FEATURES:
            raise InvalidValueError(f"feature {shown(name)} has over {MAX_FEATURES:,} values")
        categories = set()
        for place, item in enumerate(value):
            if isinstance(item, str | bytes | Enum | UUID) or isinstance(value, Set):
                categories.add(plain_value(name, item))
            else:
                yield from _flattened(f"{name}.{place}", item, depth + 1)
        yield name, tuple(sorted(map(str, categories - {None}))) or None
    else:
        yield name, plain_value(name, value)


def plain_key(key: object) -> Key:
    if type(key) is str:
        return key
    key = key.item() if isinstance(key, np.generic) else key
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, int):
        return int(as_label(key, "feature's name"))
    if isinstance(key, tuple):
        return tuple(map(plain_key, key))
    raise InvalidTypeError(
        f"a feature's name is a string, an integer or a tuple of them: {shown(key)}"
    )


def plain_value(key: object, value: Any) -> float | str | None:
    if type(value) in _NUMBERS and abs(value) <= MAX_MAGNITUDE:
        return float(value)
    if is_missing(value):
        return None
    if isinstance(value, np.datetime64 | np.timedelta64):  # Nanoseconds would come out as an int.
        value = value.astype(f"{value.dtype.char}8[us]")
    if isinstance(value, np.generic | np.ndarray | torch.Tensor) and value.ndim == 0:
        return None if (value := value.item()) is None else _scalar(key, value)
    return _scalar(key, value)


def _scalar(key: object, value: Any) -> float | str | None:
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
        return value if isinstance(value, Code | Moment) else float(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace") or None
    if isinstance(value, Enum | UUID) or is_pandas(value, "Interval"):
        return str(value)
    if isinstance(value, dt.time):
        return 3600 * value.hour + 60 * value.minute + value.second + value.microsecond / 1e6
    if is_pandas(value, "Period"):
        value = value.start_time
    if isinstance(value, dt.date):
        return Moment(value)
    if isinstance(value, dt.timedelta):
        return value.total_seconds()
    raise InvalidTypeError(
        f"feature {shown(key)} must be a number, a string, a time, a list, a dict or None, not "
        f"{type(value).__name__}"
    )
