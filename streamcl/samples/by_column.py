"""Reading a frame's rows together, so that each distinct cell of a column is read once."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np

from streamcl.samples.features import ENTRY, NUMBER, as_entries, entry_rows, name_hashes
from streamcl.samples.spelled import MAX_MAGNITUDE

#: So many rows are read together, if there are at least the other number.
ROWS_AT_ONCE, MIN_ROWS = 2048, 16
_NUMBERS = frozenset((float, int, bool))
_PLAIN = _NUMBERS | {str, type(None)}


class ReadRow(dict[Any, Any]):
    """A row, with what `read_features` gives for it."""

    __slots__ = ("entries",)
    entries: np.ndarray


def read_together(rows: Iterable[Any]) -> Iterator[Any]:
    """Rows that it cannot read stay as they are, and are then read or refused one by one."""
    remaining = iter(rows)
    while some := list(islice(remaining, ROWS_AT_ONCE)):
        with suppress(TypeError, ValueError, OverflowError):
            some = _read(some) or some
        yield from some


def _read(rows: list[Any]) -> list[ReadRow] | None:
    if len(rows) < MIN_ROWS or set(map(type, rows)) != {dict} or len({*map(tuple, rows)}) > 1:
        return None
    if not (keys := name_hashes(names := tuple(rows[0]))) or len(set(keys)) < len(keys):
        return None
    columns = list(zip(*map(dict.values, rows), strict=True))
    if not all(_PLAIN.issuperset(map(type, cells)) for cells in columns):
        return None
    owners, found = map(np.concatenate, zip(*map(_column, names, keys, columns), strict=True))
    order = np.lexsort((*(found[name] for name in ("field", "value", "key", "kind")), owners))
    found, ends = found[order], np.searchsorted(owners[order], range(len(rows) + 1)).tolist()
    read = list(map(ReadRow, rows))
    for row, (start, end) in zip(read, pairwise(ends), strict=True):
        row.entries = found[start:end]
    return read


def _column(name: Any, key: int, cells: tuple[Any, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Its entries, each with its row's number."""
    if _NUMBERS.issuperset(map(type, cells)):
        values = np.array(cells, np.float64)
        if not (abs(values) > MAX_MAGNITUDE).any():
            found = np.zeros(len(owners := np.flatnonzero(~np.isnan(values))), ENTRY)
            found["key"], found["value"], found["kind"] = key, values[owners], NUMBER
            return owners, found
    places = {cell: place for place, cell in enumerate(dict.fromkeys(cells))}
    each = [entry_rows({name: cell}) for cell in places]
    sizes, codes = np.array(list(map(len, each))), list(map(places.__getitem__, cells))
    owners = np.repeat(np.arange(len(cells)), own := sizes[codes])
    sources = (sizes.cumsum()[codes] - own.cumsum())[owners] + np.arange(len(owners))
    return owners, as_entries(chain(*each))[sources]
