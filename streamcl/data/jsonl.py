"""JSON Lines files: an object on each line."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from streamcl.core.errors import DataError
from streamcl.data.columns import Choice, Row, tidy
from streamcl.data.dataset import Dataset
from streamcl.data.table import Rows, read_table

JSONL_SUFFIXES = (".jsonl", ".ndjson")


def read_jsonl(paths: Sequence[Path], choice: Choice) -> Dataset:
    rows = (row for path in paths for row in _rows(path))
    return choice.read(paths, rows, lambda: read_table(paths, rows, choice))


def _rows(path: Path) -> Rows:
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            place = f"line {number} of {path}"
            try:
                if not (text := line.decode("utf-8-sig").strip()):
                    continue
                row = json.loads(text)
            except UnicodeDecodeError as error:
                raise DataError(f"{place} is not UTF-8; save the file as UTF-8") from error
            except (ValueError, RecursionError) as error:
                _refuse_array(text, place)
                raise DataError(f"{place} is not one JSON object: {error}") from error
            if not isinstance(row, dict):
                _refuse_array(text, place)
                raise DataError(f"{place} is not one JSON object: {text:.40}")
            yield path, place, _tidied(row, place)


def _refuse_array(text: str, place: str) -> None:
    if re.match(r"\[\s*(\{|$)", text):
        raise DataError(
            f"{place} starts a JSON array, and JSON Lines has one object on each line; with "
            'pandas, save it by to_json(path, orient="records", lines=True)'
        )


def _tidied(row: Row, place: str) -> Row:
    cells: Row = {}
    for key, cell in row.items():
        if (name := tidy(key)) in cells:
            raise DataError(f"{place} has more than one {name}")
        cells[name] = cell
    return cells
