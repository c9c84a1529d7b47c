"""Tables as people hold them: pandas, anything that speaks Arrow, and numpy's and scipy's.

pandas and scipy are never imported here: whoever has such a table has imported them.
"""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from streamcl.core.errors import InvalidValueError


class Code(float):
    """A number that names a category, as a categorical column's do."""


def is_pandas(x: object, kind: str) -> bool:
    return isinstance(x, getattr(sys.modules.get("pandas"), kind, ()))


def is_missing(value: object) -> bool:
    return value is None or type(value).__name__ in ("NAType", "NaTType", "MaskedConstant")


def is_row(x: Any) -> bool:
    """Whether `from_row` makes a dict of it."""
    if isinstance(x, tuple):  # A named tuple of numbers is a vector.
        return hasattr(x, "_asdict") and any(isinstance(cell, str) for cell in x)
    if isinstance(x, np.void):
        return bool(x.dtype.names)
    return is_pandas(x, "Series") or (_is_sparse(x) and x.shape[:-1] in ((), (1,)))


def from_row(x: Any, of_text: bool = False) -> Any:
    """A row as a dict, or as its one text. Anything else stays as it is."""
    if not is_row(x):
        return x
    if _is_sparse(x):
        return next(_sparse_rows(x.reshape(1, -1)))
    if is_pandas(x, "Series"):
        return _sample(_names(x.index), x.tolist(), of_text)
    return _sample(x.dtype.names if isinstance(x, np.void) else [*x._asdict()], x, of_text)


def from_frame(xs: Any, of_text: bool) -> Any:
    """A table's rows, each as `from_row` gives it. Anything else stays as it is."""
    if is_pandas(xs, "DataFrame"):
        names, coded = _names(xs.columns), [dtype.name == "category" for dtype in xs.dtypes]
        rows = xs.to_numpy(object)
    elif _is_sparse(xs):
        return _sparse_rows(xs)
    elif (column := _from_arrow(xs)) is None:
        return xs
    elif not (fields := _arrow_fields(column)):
        return column.to_pylist()
    else:
        names, coded = _names(fields), [hasattr(field.type, "index_type") for field in column.type]
        rows = (row.values() for chunk in column.chunks for row in chunk.to_pylist())
    if any(coded):
        rows = (map(_as_category, cells, coded) for cells in rows)
    return (_sample(names, cells, of_text) for cells in rows)


def as_numbers(xs: Any) -> tuple[np.ndarray, tuple[Any, ...] | None] | None:
    """An array or a frame of numbers alone: as float64, and with any names."""
    if type(xs) is np.ndarray and xs.ndim == 2 and xs.dtype.kind in "biuf":
        return np.ascontiguousarray(xs, np.float64), None
    if is_pandas(xs, "DataFrame") and all(dtype.kind in "biuf" for dtype in xs.dtypes):
        values = xs.to_numpy(np.float64, na_value=np.nan)
        return np.ascontiguousarray(values), tuple(_names(xs.columns))
    found = None if is_pandas(xs, "DataFrame") else _arrow_columns(xs, numbers_alone=True)
    return found and (np.column_stack(found[0]), found[1])


def as_columns(xs: Any, min_rows: int) -> tuple[list[Any], tuple[Any, ...]] | None:
    """A frame's, with their names: numbers as float64, and all else as lists."""
    if len(getattr(xs, "shape", ())) != 2 or xs.shape[0] < min_rows:
        return None
    if not is_pandas(xs, "DataFrame"):
        return _arrow_columns(xs, numbers_alone=False)
    names = tuple(_names(xs.columns))
    return [
        column.to_numpy(np.float64, na_value=np.nan)
        if column.dtype.kind in "biuf"
        else _cells(column.tolist(), column.dtype.name == "category")
        for _, column in xs.items()
    ], names


def one_column(values: Any, role: str) -> Any:
    if is_pandas(values, "DataFrame"):
        columns = [values.iloc[:, place] for place in range(values.shape[1])]
    elif (column := _from_arrow(values)) is not None:
        columns = [part.to_pylist() for part in column.flatten()]
    else:
        return values
    if len(columns) != 1:
        raise InvalidValueError(f"{role} must be one column, not {len(columns)}")
    return columns[0]


def as_list(column: Any) -> list[Any]:
    """An array or a series gives Python's own types, unless they would lose something."""
    kind = getattr(getattr(column, "dtype", None), "kind", None)
    is_plain = getattr(column, "ndim", 0) == 1 and kind in set("biufUO")
    return column.tolist() if is_plain else list(column)


def _from_arrow(xs: object) -> Any:
    """A table comes as one column of structs."""
    speaks_arrow = hasattr(xs, "__arrow_c_stream__") or hasattr(xs, "__arrow_c_array__")
    if not speaks_arrow or is_pandas(xs, "Series"):
        return None
    import pyarrow

    return pyarrow.chunked_array(xs)


def _arrow_fields(column: Any) -> list[str]:
    import pyarrow

    return [field.name for field in column.type] if pyarrow.types.is_struct(column.type) else []


def _arrow_columns(xs: Any, numbers_alone: bool) -> tuple[list[Any], tuple[Any, ...]] | None:
    # A stream has no shape, and could not be read a second time.
    if len(getattr(xs, "shape", ())) != 2 or (table := _from_arrow(xs)) is None:
        return None
    from pyarrow.types import is_boolean, is_dictionary, is_floating, is_integer

    names, columns = _arrow_fields(table), table.flatten()
    numeric = [is_floating(c.type) or is_integer(c.type) or is_boolean(c.type) for c in columns]
    if not names or (numbers_alone and not all(numeric)):
        return None
    return [
        column.cast("float64", safe=False).to_numpy()
        if is_numeric
        else _cells(column.to_pylist(), is_dictionary(column.type))
        for column, is_numeric in zip(columns, numeric, strict=True)
    ], tuple(_names(names))


def _cells(cells: list[Any], is_coded: bool) -> list[Any]:
    has_codes = is_coded and any(c == c and _as_category(c, True) is not c for c in set(cells))
    return [_as_category(cell, True) for cell in cells] if has_codes else cells


def _is_sparse(x: object) -> bool:
    """By its type's name, since another thread may be halfway through importing scipy."""
    return type(x).__module__.startswith("scipy.sparse")


def _sparse_rows(matrix: Any) -> Iterator[dict[int, Any]]:
    rows = matrix.tolil()
    return (dict(zip(*row, strict=True)) for row in zip(rows.rows, rows.data, strict=True))


def _as_category(cell: Any, is_coded: bool) -> Any:
    if not (is_coded and isinstance(cell, int | float | np.number)):
        return cell
    return str(cell) if abs(float(cell)) >= 2**53 else Code(cell)


def _names(index: Any) -> list[Any]:
    if len(set(names := list(index))) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InvalidValueError(f"more than one column is called {twice!r}")
    return names


def _sample(names: Any, cells: Any, of_text: bool) -> Any:
    if not of_text:
        return dict(zip(names, cells, strict=True))
    if len(names) != 1:
        raise InvalidValueError(f"this learner takes one column of texts, not {names!r:.200}")
    (text,) = cells
    return None if is_missing(text) or text != text else text
