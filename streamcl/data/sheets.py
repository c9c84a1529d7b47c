"""Spreadsheets. The one sheet whose header names the label's column is read as a CSV file is."""

from collections.abc import Iterator
from pathlib import Path

from streamcl.core.errors import DataError
from streamcl.data.cells import as_text
from streamcl.data.columns import Choice, label_columns
from streamcl.data.delimited import HEADER_LINES, find_header, named_cells
from streamcl.data.table import Rows

SHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def sheet_rows(path: Path, choice: Choice) -> Rows:
    sheets = {name: rows for name, rows in _sheets(path) if rows}
    fitting = [
        name
        for name, rows in sheets.items()
        if any(label_columns(row, choice.label, choice.target_names) for row in rows[:HEADER_LINES])
    ]
    if len(fitting) > 1:
        raise DataError(
            f"{path} has a table in each of {', '.join(fitting):.200}; save each as a file"
        )
    rows = sheets.get(next(iter(fitting or sheets), ""), [])
    start, header = find_header(path, list(enumerate(rows[:HEADER_LINES], start=1)), choice)
    for number, cells in enumerate(rows[start:], start=start + 1):
        if row := named_cells(header, cells, place := f"row {number} of {path}"):
            yield path, place, row


def _sheets(path: Path) -> Iterator[tuple[str, list[list[str]]]]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(path) as book:
            for name in book.sheet_names:
                sheet = book.get_sheet_by_name(name, load_merged_cells=False)
                rows = sheet.to_python(skip_empty_area=False)
                yield name, [list(map(as_text, row)) for row in rows]
    except CalamineError as error:
        raise DataError(f"cannot read {path} as a spreadsheet: {error}") from error
