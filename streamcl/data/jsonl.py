"""JSON Lines files: an object on each line, with a text, a label and perhaps a task."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from streamcl.core.errors import DataError
from streamcl.core.labels import Label
from streamcl.data.columns import cell_label, columns_named, find_label_column
from streamcl.data.dataset import Dataset

JSONL_SUFFIXES = (".jsonl", ".ndjson")


@dataclass(frozen=True)
class _Texts:
    texts: list[str]
    kind = "texts"

    def read(self, row: int) -> str:
        return self.texts[row]


def read_jsonl(paths: Sequence[Path], label_column: str | None) -> Dataset:
    texts: list[str] = []
    labels: list[Label] = []
    tasks: list[str] = []
    for path in paths:
        for place, row in _objects(path):
            text, task = (_cell(row, name, place) for name in ("text", "task"))
            if not (isinstance(text, str) and text.strip()):
                raise DataError(f"{place} has no text: {row!r:.120}")
            texts.append(text)
            labels.append(
                cell_label(row[find_label_column(place, list(row), label_column, [])], place)
            )
            if task is not None:
                tasks.append(str(cell_label(task, place, "task")).strip().casefold())
            if len(tasks) not in (0, len(texts)):
                raise DataError(f"{place}: either every line has a task, or none has")
    if not texts:
        raise DataError(f"{paths[0]} has no rows")
    data = Dataset.of(_Texts(texts), labels)
    return replace(data, tasks=np.array(tasks, object)) if tasks else data


def _objects(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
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
                raise DataError(f"{place} is not one JSON object: {error}") from error
            if not isinstance(row, dict):
                raise DataError(f"{place} is not one JSON object: {text:.40}")
            yield place, row


def _cell(row: dict[str, Any], name: str, place: str) -> Any:
    if len(keys := columns_named(list(row), name)) > 1:
        raise DataError(f"{place} has more than one {name}: {', '.join(keys)}")
    return row[keys[0]] if keys else None
