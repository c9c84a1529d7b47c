"""CSV and TSV files. The header is the first line that names the label's column."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from streamcl.core.errors import DataError
from streamcl.data.cells import TextCells
from streamcl.data.columns import Choice, label_columns, tidy
from streamcl.data.dataset import Dataset
from streamcl.data.readings import readings
from streamcl.data.table import Rows, read_table

CSV_SUFFIXES = (".csv", ".tsv", ".tab")
SEPARATORS = ",;\t|"
HEADER_LINES = 50
#: With no labels to go by, this many lines of one cell must each look like a row.
MANY_LINES = 20


def read_csv(paths: Sequence[Path], choice: Choice) -> Dataset:
    rows = (row for path in paths for row in _rows(path, choice))
    return choice.read(paths, rows, lambda: read_table(paths, rows, choice, TextCells()))


def _rows(path: Path, choice: Choice) -> Rows:
    start = 0
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            start, separator, header = _header(path, list(islice(file, HEADER_LINES)), choice)
            file.seek(0)
            header = header[: max(place for place, name in enumerate(header) if name) + 1]
            quotes = _Quotes(path, separator, header, choice)
            lines = quotes.noting(islice(file, start, None))
            for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True):
                start += quotes.check(cells, start + 1)
                place, named = f"line {start} of {path}", len(header)
                if not "".join(cells).strip() or list(map(tidy, cells[:named])) == header:
                    continue
                if len(cells) < named or "".join(cells[named:]).strip():
                    raise DataError(f"{place} has {len(cells)} cells, and the header {named}")
                yield path, place, dict(zip(header, cells, strict=False))
            quotes.finish()
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8; save it as CSV UTF-8") from error
    except csv.Error as error:
        raise DataError(
            f"cannot read line {start + 1} of {path}: {error}. Does it open a quote by mistake?"
        ) from error


class _Quotes:
    """Tells a stray quote, which swallows the rows up to the next one, from a cell of many lines.

    The lines that it swallows each have the header's cells, with a label where the label goes.
    """

    def __init__(self, path: Path, separator: str, header: list[str], choice: Choice) -> None:
        self.path, self.separator, self.width = path, separator, len(header)
        found = label_columns(header, choice.label, choice.target_names)
        self.label = header.index(found[0]) if found else self.width - 1
        self.lines: list[str] = []
        self.labels: set[str] = set()
        #: Each suspect's first line, its lines, and the labels of those that have a row's cells.
        self.suspects: list[tuple[int, int, list[str]]] = []

    def noting(self, lines: Iterable[str]) -> Iterator[str]:
        for line in lines:
            self.lines.append(line)
            yield line

    def check(self, cells: list[str], start: int) -> int:
        """The record that was just read. Returns its number of lines."""
        lines, self.lines = self.lines, []
        if len(lines) == 1:
            self.labels.update(map(_label_form, cells[self.label : self.label + 1]))
            return 1
        try:
            list(csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True))
        except csv.Error:
            self._refuse(start, len(lines))
        split = [line.rstrip().split(self.separator) for line in lines if line.strip()]
        rows = [row for row in split if len(row) >= self.width and not any(row[self.width :])]
        if len(rows) >= MANY_LINES and len(rows) == len(split):
            self._refuse(start, len(lines))
        if len(rows) > max(1, len(split) / 2):
            self.suspects.append((start, len(split), [_label_form(r[self.label]) for r in rows]))
        return len(lines)

    def finish(self) -> None:
        for start, lines, labels in self.suspects:
            if sum(label in self.labels for label in labels) > max(1, lines / 2):
                self._refuse(start, lines)

    def _refuse(self, start: int, lines: int) -> None:
        raise DataError(
            f"line {start} of {self.path} opens a quote that takes in the next {lines - 1:,} lines "
            'as one cell; remove the stray ", or quote the cell and write "" for it'
        )


def _label_form(cell: str) -> str:
    """Any number stands for every other, since targets may be amounts."""
    return "0" if readings(cell := tidy(cell.strip('" '))) else cell


def _header(path: Path, lines: list[str], choice: Choice) -> tuple[int, str, list[str]]:
    """The lines up to and including it, the separator, and its names."""
    splits = [
        (number, separator, [tidy(cell) for cell in cells])
        for number, line in enumerate(lines, start=1)
        for separator in SEPARATORS
        for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
    ]
    splits = [reading for reading in splits if choice.may_be_header(reading[2])]
    if not splits:
        raise DataError(f"{path} has no header of two or more columns")
    widest = max(splits, key=lambda reading: sum(map(bool, reading[2])))
    label, usual = choice.label, choice.target_names
    found = next((reading for reading in splits if label_columns(reading[2], label, usual)), widest)
    choice.check_header(path, found[2])
    if twice := [name for name, count in Counter(found[2]).items() if name and count > 1]:
        raise DataError(f"{path} has more than one column called {twice[0]!r}")
    return found
