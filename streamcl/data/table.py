"""Rows of features, texts or image paths, whatever format they came in."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from streamcl.core.errors import DataError
from streamcl.data import columns
from streamcl.data.cells import Amounts, TextCells, Times, TypedCells
from streamcl.data.columns import Choice, Row, cell_label
from streamcl.data.dataset import Dataset, ImageSource, Sample, Source
from streamcl.data.spool import Spool
from streamcl.samples.features import read_features
from streamcl.samples.labels import Label
from streamcl.samples.values import plain_features, restored, stored

#: The rows that decide which columns are the inputs.
FIRST_ROWS = 200
#: A row's file, its place in words, and its cells by tidied name.
Rows = Iterator[tuple[Path, str, Row]]


@dataclass(frozen=True)
class _Cells:
    kind: str
    spool: Spool
    convert: Callable[[Any], Sample] = lambda cells: cells

    def read(self, row: int) -> Sample:
        if isinstance(cells := json.loads(self.spool[row]), dict):
            cells = {name: restored(cell) for name, cell in cells.items()}
        return self.convert(cells)

    @property
    def digest(self) -> bytes:
        return self.spool.hash.digest()


@dataclass(frozen=True)
class _Paths(ImageSource):
    spool: Spool

    def open(self, row: int) -> Path:
        return Path(json.loads(self.spool[row])[0])

    def describe(self, row: int) -> str:
        return "{}, named in {}".format(*json.loads(self.spool[row]))


def read_table(paths: Sequence[Path], rows: Rows, choice: Choice, is_typed: bool = True) -> Dataset:
    """One pass, which keeps the labels and spools the inputs."""
    schema = choice.schema
    cells = None if is_typed else TextCells(schema)
    if not (first := list(islice(rows, FIRST_ROWS))):
        raise DataError(f"{paths[0]} has no rows")
    label = columns.find_label_column(first[0][1], list(first[0][2]), choice.label)
    kind, names = schema.inputs or columns.find_inputs(
        paths[0], [row for *_, row in first], label, choice
    )
    files, sizes = defaultdict[Path, Counter[str]](Counter), Counter[Path]()
    time = choice.time and columns.asked_column(paths[0], list(first[0][2]), choice.time)
    spool, times, typed = Spool(), Times(), TypedCells(schema)
    labels, amounts, lists = list[Label](), Amounts(label), list[tuple[Label, ...]]()
    texts = {columns.tidy(name): name for name in choice.text_fields}
    schema.names |= texts
    # A key may first appear after the rows that were looked at.
    finds_more = kind == "features" and not choice.inputs
    marks: dict[str, list[str]] = {"task": [], "split": []}

    @lru_cache(1)
    def inputs_among(*own: str) -> list[str]:
        given = [
            n for n in own if n in names or (finds_more and columns.may_be_input(n, label, choice))
        ]
        for name in given:
            schema.names.setdefault(name, name if schema.folds else getattr(name, "written", name))
        return given

    for count, (path, place, row) in enumerate(chain(first, rows), start=1):
        cell = row[
            label if label in row else columns.find_label_column(place, [*row], choice.label)
        ]
        if choice.amounts:
            amounts.add(cell, place)
        elif choice.lists:
            lists.append(columns.cell_labels(cell, place))
            if cells:
                lists[-1] = tuple(cells.label(str(one), place) for one in lists[-1])
        else:
            y = cell_label(cell, place)
            labels.append((cells or typed.strings).label(y, place) if isinstance(y, str) else y)
        files[path].update(given := inputs_among(*row))
        sizes[path] += 1
        if kind == "texts":
            inputs: object = _text(row, names, place)
        elif kind == "images":
            inputs = [str(image_path(path, row.get(names[0]))), place]
        else:
            chosen = {name: row[name] for name in given if name not in texts}
            inputs = cells.survey(chosen, place) if cells else _features(chosen, place, typed)
            if texts and isinstance(inputs, dict):  # They stay as they were written.
                inputs |= {name: _as_text(row.get(name)) for name in texts}
        row_bytes = identity = json.dumps(inputs).encode()
        if is_typed and isinstance(inputs, dict):
            row_bytes = json.dumps({name: stored(cell) for name, cell in inputs.items()}).encode()
        spool.append(row_bytes, identity)
        if time:
            times.add(row.get(time), place)
        note_marks(marks, row, place, count, label)
    schema.compare(files, sizes)
    schema.inputs = kind, names
    source: Source = _Paths(spool) if kind == "images" else _Cells(kind, spool)
    if kind == "features":
        source = _Cells(kind, spool, (cells or typed).converter())
    tasks, splits = (np.array(values, object) if values else None for values in marks.values())
    if choice.amounts:
        data = Dataset.ungrouped(source, amounts.values())
    elif choice.lists:
        data = Dataset.ungrouped(source, cells.typed_lists(lists) if cells else lists)
    else:
        data = Dataset.of(source, cells.typed_labels(labels) if cells else labels)
    return replace(data, tasks=tasks, splits=splits, times=times.seconds(), columns=(*names, label))


def note_marks(
    marks: dict[str, list[str]], row: Row, place: str, rows: int, label: str = ""
) -> None:
    for mark, values in marks.items():
        if row.get(mark) not in (None, "") and mark != label:
            values.append(columns.tidy(str(cell_label(row[mark], place, mark))))
        if len(values) not in (0, rows):
            raise DataError(f"{place}: either every line has a {mark}, or none has")


def _text(row: Row, names: list[str], place: str) -> str:
    parts = [cell for name in names if isinstance(cell := row.get(name), str) and cell.strip()]
    if not parts:
        raise DataError(f"{place} has no text: {row!r:.120}")
    return "\n".join(parts)


def _as_text(cell: object) -> str | None:
    return None if cell is None or cell != cell else str(cell)


def image_path(table: Path, cell: object) -> Path:
    """Beside the table or, for a bare name, in a folder named like it or called images."""
    name = str(cell or "").strip().replace("\\", "/")
    places = [table.parent / folder / name for folder in ("", table.stem, "images")]
    return next(filter(Path.is_file, places), places[0])


def _features(cells: Row, place: str, typed: TypedCells) -> object:
    """A lone list of numbers is a vector, and a lone object a dict of features."""
    lone = next(iter(cells.values())) if len(cells) == 1 else None
    try:
        if isinstance(lone, list) and lone and not any(isinstance(c, str | dict) for c in lone):
            read_features(vector := [None if cell != cell else cell for cell in lone])
            return [None if cell is None else float(cell) for cell in vector]
        return typed.survey(plain_features(lone if isinstance(lone, dict) else cells), place)
    except (TypeError, ValueError) as error:
        raise DataError(f"{place}: {error}. Choose the inputs with --columns") from error
