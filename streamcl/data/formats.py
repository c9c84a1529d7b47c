"""The formats of tables, and reading several files of them as one."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from streamcl.core.errors import DataError
from streamcl.data.arff import ARFF_SUFFIXES, arff_rows, read_arff
from streamcl.data.cells import as_text
from streamcl.data.columns import Choice, may_be_input
from streamcl.data.dataset import Dataset
from streamcl.data.delimited import CSV_SUFFIXES, csv_rows
from streamcl.data.jsonl import JSONL_SUFFIXES, json_rows, read_jsonl
from streamcl.data.opening import unpacked
from streamcl.data.parquet import parquet_rows, read_parquet
from streamcl.data.sheets import SHEET_SUFFIXES, sheet_rows
from streamcl.data.table import Rows, read_table

Read = Callable[[Sequence[Path], Choice], Dataset]


class Format(NamedTuple):
    suffixes: Collection[str]
    rows: Callable[[Path, Choice], Rows]
    #: For one whose cells have types.
    read: Read | None = None
    may_be_compressed: bool = True

    def has(self, path: Path) -> bool:
        return (unpacked(path) if self.may_be_compressed else path).suffix.lower() in self.suffixes


PARQUET = Format((".parquet", ".parq", ".pq"), parquet_rows, read_parquet, False)
JSONL, JSON = (Format(suffixes, json_rows, read_jsonl) for suffixes in (JSONL_SUFFIXES, [".json"]))
CSV, ARFF = Format(CSV_SUFFIXES, csv_rows), Format(ARFF_SUFFIXES, arff_rows, read_arff)
SHEETS = Format(SHEET_SUFFIXES, sheet_rows, None, False)
#: Only a file that is named on its own is taken for this.
PLAIN = Format((".txt", ".data", ".dat"), csv_rows)
TABLES = PARQUET, JSONL, CSV, ARFF, SHEETS, JSON


def format_of(path: Path) -> Format | None:
    return next((one for one in (*TABLES, PLAIN) if one.has(path)), None)


def read_files(paths: Sequence[Path], choice: Choice) -> Dataset:
    """Where their formats differ, every cell is read as a CSV file would have it."""
    formats = [format_of(path) or PARQUET for path in paths]
    if (read := formats[0].read) and all(one.read is read for one in formats):
        return read(paths, choice)
    rows = (row for path, one in zip(paths, formats, strict=True) for row in one.rows(path, choice))
    texts = ((p, place, {n: as_text(cell) for n, cell in row.items()}) for p, place, row in rows)
    own = rows if all(one is CSV for one in formats) else texts
    return choice.read(paths, rows, lambda: read_table(paths, own, choice, is_typed=False))


def with_their_like(tables: list[Path], others: list[Path], choice: Choice) -> list[Path]:
    """With the files of other formats that have the same columns, and are no copies of these."""
    found = {unpacked(path).with_suffix(""): path for path in reversed(tables)}
    usual = _columns(tables[0], choice) if others else None
    for path in others:
        if usual and _columns(path, choice) == usual:
            found.setdefault(unpacked(path).with_suffix(""), path)
    return sorted(found.values())


def _columns(path: Path, choice: Choice) -> set[str] | None:
    with suppress(DataError, StopIteration):
        *_, row = next((format_of(path) or PARQUET).rows(path, choice))
        return {name for name in row if may_be_input(name, "", choice)}
    return None
