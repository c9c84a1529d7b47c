"""CSV and TSV files. The header is the first line that names the label's column."""

import csv
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from streamcl.core.errors import DataError
from streamcl.data.cells import TextCells
from streamcl.data.columns import Choice, label_columns, tidy
from streamcl.data.dataset import Dataset
from streamcl.data.quotes import Quotes
from streamcl.data.table import Rows, read_table

CSV_SUFFIXES = (".csv", ".tsv", ".tab")
SEPARATORS = ",;\t|"
HEADER_LINES = 50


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
            quotes = Quotes(path, separator, header, choice)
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
