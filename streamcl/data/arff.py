"""ARFF files, as Weka, MOA and OpenML write them. Unless one is named so, the last is the label."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import arff

from streamcl.core.errors import DataError
from streamcl.data.columns import Choice, Name, label_columns
from streamcl.data.dataset import Dataset
from streamcl.data.opening import opened
from streamcl.data.table import Rows, read_table

ARFF_SUFFIXES = (".arff",)
#: The library has no dates, so they are read as strings, which a table takes for dates.
_DATE = re.compile(r"""^(\s*@attribute\s+(?:'[^']*'|"[^"]*"|\S+)\s+)date\b.*""", re.I)


def read_arff(paths: Sequence[Path], choice: Choice) -> Dataset:
    names = list(next(arff_rows(paths[0], choice), (0, 0, [""]))[2])
    label = choice.label or (None if label_columns(names, None) else names[-1])
    rows = (row for path in paths for row in arff_rows(path, choice))
    return choice.read(paths, rows, lambda: read_table(paths, rows, replace(choice, label=label)))


def arff_rows(path: Path, choice: Choice) -> Rows:
    try:
        with opened(path) as file:
            found = arff.load(lines := _Lines(file), return_type=arff.DENSE_GEN)
            names = [Name(name) for name, _ in found["attributes"]]
            if twice := [name for name, count in Counter(names).items() if count > 1]:
                raise DataError(f"{path} has more than one attribute called {twice[0]!r}")
            for number, cells in enumerate(found["data"], start=1):
                yield path, f"row {number} of {path}", dict(zip(names, cells, strict=True))
    except arff.ArffException as error:
        error.line = lines.count  # The library counts only those of the header.
        raise DataError(f"cannot read {path} as ARFF: {error}") from error


class _Lines:
    def __init__(self, file: Iterable[str]) -> None:
        self.file, self.count = iter(file), 0

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        """MOA ends each row with a comma."""
        line, self.count = next(self.file), self.count + 1
        return _DATE.sub(r"\1string", line).rstrip().removesuffix(",")
