"""Finding a stray quote in a CSV file, which swallows the rows up to the next one."""

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path

from streamcl.core.errors import DataError
from streamcl.data.columns import Choice, label_columns, tidy
from streamcl.data.readings import readings

#: Without their labels to go by, this many lines of one cell must each look like a row.
MANY_LINES = 20


class Quotes:
    """Unlike a real cell's lines, swallowed ones have a row's cells, and a label in its place."""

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
