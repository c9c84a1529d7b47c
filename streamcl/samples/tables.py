"""Many samples of features, read by column: each distinct cell once, and no row on its own."""

import datetime as dt
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, repeat
from typing import Any

import numpy as np

from streamcl.samples.columns import columns_wanted
from streamcl.samples.features import CATEGORY, NUMBER, as_entries, entry_rows, name_hashes
from streamcl.samples.frames import as_columns, as_numbers, is_missing
from streamcl.samples.spelled import MAX_MAGNITUDE

#: As `ENTRY`, with a word for each field.
WIDE_ENTRY = np.dtype([("key", "i8"), ("value", "f8"), ("kind", "i8"), ("field", "i8")])
#: Fewer rows are quicker one by one, unless they are an array of numbers already.
MIN_ROWS = 16
_ROWS_AT_ONCE = 2048
_NUMBERS = frozenset((float, int, bool, type(None)))
#: The names of a dict's values, in order; or the length of a vector.
Names = tuple[Any, ...] | int


class Table:
    """Of numbers alone, with NaN for a missing one."""

    def __init__(self, values: np.ndarray, names: Any) -> None:
        self.values, self.names, self.longest = values, names, values.shape[-1]

    def __len__(self) -> int:
        return len(self.values)

    def sample(self, place: int) -> Any:
        row = self.values[place]
        return (
            row if isinstance(self.names, int) else dict(zip(self.names, row.tolist(), strict=True))
        )

    def present(self, rows: slice) -> np.ndarray:
        return ~np.isnan(self.values[rows])

    @cached_property
    def number_keys(self) -> Any:
        """A set; or None if some name is not a plain one."""
        keys = [] if isinstance(self.names, int) else name_hashes(self.names)
        return None if keys is None else set(keys)

    def fullest(self) -> list[int]:
        """The row with the most categories and words, if it has any."""
        return []


class MixedTable(Table):
    """With strings or times. Its `values` are the entries that `read_features` gives each row."""

    def __init__(self, columns: list[Any], names: tuple[Any, ...]) -> None:
        self._columns, starts = columns, range(0, len(columns[0]), _ROWS_AT_ONCE)
        parts = (_read(names, [own[at : at + _ROWS_AT_ONCE] for own in columns]) for at in starts)
        entries, self._kinds, self._present = map(np.concatenate, zip(*parts, strict=True))
        super().__init__(entries, names)
        #: Where each row starts among them, and where the last one ends.
        self.starts = np.append(0, (sizes := self._kinds.sum(1)).cumsum())
        self.longest = int(sizes.max())
        #: The columns that each row calls for.
        self.widths = columns_wanted(self._kinds[:, NUMBER], self._kinds[:, CATEGORY])

    def __len__(self) -> int:
        return len(self._present)

    def sample(self, place: int) -> Any:
        return {name: own[place] for name, own in zip(self.names, self._columns, strict=True)}

    def present(self, rows: slice) -> np.ndarray:
        return self._present[rows]

    @cached_property
    def number_keys(self) -> set[int]:
        return set(np.unique(self.values["key"][self.values["kind"] == NUMBER]).tolist())

    def fullest(self) -> list[int]:
        return [int(self._kinds[:, CATEGORY:].sum(1).argmax())]


def as_table(xs: Any) -> Table | None:
    """None for any other samples, and for those that must be refused. They are read one by one."""
    with suppress(OverflowError):
        if not (found := as_numbers(xs) or _columns_in(xs)):
            return None
        values, names = found
        if isinstance(values, list) and all(isinstance(one, np.ndarray) for one in values):
            values = np.column_stack(values)
        if isinstance(values, list):
            with suppress(TypeError, ValueError):
                return MixedTable(values, names or ())
        elif values.size and not (abs(values) > MAX_MAGNITUDE).any():
            return Table(values, values.shape[1] if names is None else names)
    return None


def _columns_in(xs: Any) -> tuple[Any, Any] | None:
    """Of a frame or a list of samples. A column of numbers is an array, and any other a list."""
    types = set(map(type, xs)) if type(xs) is list and len(xs) >= MIN_ROWS else None
    if types == {np.ndarray} and {x.shape for x in xs} == {(xs[0].size,)}:
        return as_numbers(np.array(xs))
    if types == {dict}:
        names = tuple(dict.fromkeys(chain(*xs)))
        if len(names) * len(xs) > 2 * sum(map(len, xs)):
            return None
        columns = [list(map(dict.get, xs, repeat(name))) for name in names]
    elif found := as_columns(xs, MIN_ROWS):
        columns, names = found
    else:
        return None
    if not (keys := name_hashes(names)) or len(set(keys)) < len(keys):
        return None
    return [_as_array(one) if isinstance(one, list) else one for one in columns], names


def _as_array(cells: list[Any]) -> Any:
    return np.array(cells, np.float64) if _NUMBERS.issuperset(map(type, cells)) else cells


def _read(names: tuple[Any, ...], columns: list[Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The entries in order; for each row, their count by kind; and the cells that have any."""
    sizes, parts = zip(*map(_column, names, columns), strict=True)
    rows, found = len(sizes[0]), np.concatenate(parts)
    groups = 4 * np.concatenate([np.repeat(np.arange(rows), own) for own in sizes]) + found["kind"]
    kinds = np.bincount(groups, minlength=4 * rows).reshape(rows, 4)
    return found[np.lexsort((found["key"], groups))], kinds, np.column_stack(sizes) > 0


def _column(name: Any, cells: Sequence[Any] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many entries each cell has, and all of those."""
    if isinstance(cells, np.ndarray) and not (abs(cells) > MAX_MAGNITUDE).any():
        found = as_entries(entry_rows({name: 0})).astype(WIDE_ENTRY)
        found = found.repeat((is_there := ~np.isnan(cells)).sum())
        found["value"] = cells[is_there]
        return is_there.astype(np.int64), found
    # Times of different zones may be equal, and yet are read differently.
    is_plain = (_NUMBERS | {str}).issuperset(map(type, cells))
    distinct = dict.fromkeys(cells) if is_plain else cells
    if not (is_plain or all(isinstance(c, dt.date | str) or _is_gap(c) for c in cells)):
        raise TypeError("a code or a nested cell bears on other rows or columns")
    each = [entry_rows({name: cell}) for cell in distinct]
    codes = np.arange(len(cells))
    if is_plain:
        places = dict(zip(distinct, range(len(each)), strict=True))
        codes = np.array(list(map(places.__getitem__, cells)))
    own = (sizes := np.array(list(map(len, each))))[codes]
    sources = np.repeat(sizes.cumsum()[codes] - own.cumsum(), own) + np.arange(own.sum())
    return own, as_entries(chain(*each)).astype(WIDE_ENTRY)[sources]


def _is_gap(cell: object) -> bool:
    return is_missing(cell) or (type(cell) is float and cell != cell)
