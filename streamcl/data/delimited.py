"""CSV and TSV files. The header is the first line that names the label's column."""

import csv
from collections import Counter
from collections.abc import Sequence
from itertools import chain, islice
from operator import eq
from pathlib import Path
from typing import TypeVar

from streamcl.core.errors import DataError
from streamcl.data.columns import Choice, Name, Row, label_columns, tidy
from streamcl.data.opening import opened
from streamcl.data.quotes import Quotes
from streamcl.data.table import Rows

CSV_SUFFIXES = (".csv", ".tsv", ".tab")
SEPARATORS = ",;\t|"
HEADER_LINES = 50
Place = TypeVar("Place")


def csv_rows(path: Path, choice: Choice) -> Rows:
    start = 0
    try:
        with opened(path) as file:
            first = list(islice(file, HEADER_LINES))
            readings = [
                ((number, separator), cells)
                for number, line in enumerate(first, start=1)
                for separator in SEPARATORS
                for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
            ]
            (start, separator), header = find_header(path, readings, choice)
            quotes = Quotes(path, separator, header, choice)
            lines = quotes.noting(chain(first[start:], file))
            for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True):
                start += quotes.check(cells, start + 1)
                if row := named_cells(header, cells, place := f"line {start} of {path}"):
                    yield path, place, row
            quotes.finish()
    except csv.Error as error:
        raise DataError(
            f"cannot read line {start + 1} of {path}: {error}. Does it open a quote by mistake?"
        ) from error


def find_header(
    path: Path, lines: Sequence[tuple[Place, list[str]]], choice: Choice
) -> tuple[Place, list[str]]:
    named = [(place, list[str](map(Name, cells))) for place, cells in lines]
    if not (named := [line for line in named if choice.may_be_header(line[1])]):
        raise DataError(f"{path} has no header of two or more columns")
    widest = max(named, key=lambda line: sum(map(bool, line[1])))
    label, usual = choice.label, choice.target_names
    place, names = next((line for line in named if label_columns(line[1], label, usual)), widest)
    choice.check_header(path, names)
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise DataError(f"{path} has more than one column called {twice[0]!r}")
    return place, names[: max(number for number, name in enumerate(names) if name) + 1]


def named_cells(header: list[str], cells: list[str], place: str) -> Row | None:
    """None for an empty row, and for the header once more."""
    named = len(header)
    if not "".join(cells).strip() or (
        len(cells) >= named and all(map(eq, map(tidy, cells), header))
    ):
        return None
    if len(cells) < named or "".join(cells[named:]).strip():
        raise DataError(f"{place} has {len(cells)} cells, and the header {named}")
    return dict(zip(header, cells, strict=False))
