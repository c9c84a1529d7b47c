"""pandas frames and rows. It is never imported here: whoever has a frame has imported it."""

import sys
from typing import Any

from streamcl.core.errors import InvalidValueError


def is_pandas(x: object, kind: str) -> bool:
    return isinstance(x, getattr(sys.modules.get("pandas"), kind, ()))


def is_missing(value: object) -> bool:
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def from_row(x: Any, of_text: bool = False) -> Any:
    """A row as a dict, or as its one text. Anything else stays as it is."""
    if not is_pandas(x, "Series"):
        return x
    return _sample(_names(x.index), x.tolist(), x.isna().tolist(), of_text)


def from_frame(xs: Any, of_text: bool) -> Any:
    """A frame's rows, each as `from_row` gives it. Iterating over it would give its names."""
    if not is_pandas(xs, "DataFrame"):
        return xs
    names, rows = _names(xs.columns), zip(xs.to_numpy(object), xs.isna().to_numpy(), strict=True)
    return (_sample(names, cells, missing, of_text) for cells, missing in rows)


def one_column(values: Any, role: str) -> Any:
    if not is_pandas(values, "DataFrame"):
        return values
    if values.shape[1] != 1:
        raise InvalidValueError(f"{role} must be one column, not {values.shape[1]}")
    return values.iloc[:, 0]


def _names(index: Any) -> list[Any]:
    if index.has_duplicates:
        raise InvalidValueError(f"more than one column is called {index[index.duplicated()][0]!r}")
    return index.tolist()


def _sample(names: list[Any], cells: Any, missing: Any, of_text: bool) -> Any:
    """pandas writes NaN for a missing number, so there it is no error."""
    values = [None if absent else cell for cell, absent in zip(cells, missing, strict=True)]
    if not of_text:
        return dict(zip(names, values, strict=True))
    if len(values) != 1:
        raise InvalidValueError(f"this learner takes one column of texts, not {names!r:.200}")
    return values[0]
