"""JSON files: an object on each line, or one array of objects."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from streamcl.core.errors import DataError
from streamcl.data.columns import Choice, Name, Row
from streamcl.data.dataset import Dataset
from streamcl.data.opening import opened
from streamcl.data.table import Rows, read_table

JSONL_SUFFIXES = (".jsonl", ".ndjson")
#: An array is read whole.
MAX_ARRAY_NBYTES = 2**30


def read_jsonl(paths: Sequence[Path], choice: Choice) -> Dataset:
    rows = (row for path in paths for row in json_rows(path, choice))
    return choice.read(paths, rows, lambda: read_table(paths, rows, choice))


def json_rows(path: Path, choice: Choice) -> Rows:
    is_first = True
    with opened(path, "rb") as file:
        for number, line in enumerate(file, start=1):
            place = f"line {number} of {path}"
            try:
                if not (text := line.decode("utf-8-sig").strip()):
                    continue
                if is_first and re.match(r"\[\s*(\{|$)", text):
                    yield from _array_rows(path)
                    return
                row, is_first = json.loads(text), False
            except DataError:
                raise
            except UnicodeDecodeError as error:
                raise DataError(f"{place} is not UTF-8; save the file as UTF-8") from error
            except (ValueError, RecursionError) as error:
                raise DataError(f"{place} is not one JSON object: {error}") from error
            if not isinstance(row, dict):
                raise DataError(f"{place} is not one JSON object: {text:.40}")
            yield path, place, _tidied(row, place)


def _array_rows(path: Path) -> Rows:
    with opened(path, "rb") as file:
        is_too_large = path.stat().st_size > MAX_ARRAY_NBYTES
        text = b"" if is_too_large else file.read(MAX_ARRAY_NBYTES + 1)
    if is_too_large or len(text) > MAX_ARRAY_NBYTES:
        raise DataError(
            f"{path} is a JSON array of over 1 GiB; save it with one object on each line"
        )
    try:
        rows = json.loads(text)
    except json.JSONDecodeError as error:
        raise DataError(f"{path} is not one JSON array: {error}") from error
    for number, row in enumerate(rows, start=1):
        place = f"item {number} of {path}"
        if not isinstance(row, dict):
            raise DataError(f"{place} is not a JSON object: {row!r:.40}")
        yield path, place, _tidied(row, place)


def _tidied(row: Row, place: str) -> Row:
    cells: Row = {}
    for key, cell in row.items():
        if (name := Name(key)) in cells:
            raise DataError(f"{place} has more than one {name}")
        cells[name] = cell
    return cells
