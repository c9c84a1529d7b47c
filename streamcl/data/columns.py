"""Finding the label, the inputs and the time among a table's columns."""

import ast
import math
import re
import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, ClassVar, Self

from streamcl.core.errors import DataError
from streamcl.data.dataset import Dataset
from streamcl.data.folders import IMAGE_SUFFIXES
from streamcl.data.schema import Schema
from streamcl.samples.label_lists import as_labels
from streamcl.samples.labels import Label
from streamcl.samples.numbers import as_number
from streamcl.samples.times import iso_time
from streamcl.samples.values import plain_value

#: The second lot count only where none of the first is there.
LABEL_NAMES = (("label", "labels", "class"), ("y", "target"))
#: Never inputs, unless asked for. pandas writes its index under the last two.
BOOKKEEPING = ("task", "split", "id", "idx", "index", "", "unnamed: 0", "__index_level_0__")
#: A column with this many words a cell holds prose, and no categories.
PROSE_WORDS = 6
#: Among numbers, up to so many different words stand for gaps.
MAX_GAP_WORDS = 4
Row = dict[str, Any]


@dataclass(frozen=True)
class Choice:
    """The columns that the user named."""

    label: str | None = None
    #: With commas between them.
    inputs: str | None = None
    time: str | None = None
    #: Whether the targets are numbers, and not labels.
    amounts: bool = False
    #: Whether they are lists of labels.
    lists: bool = False
    text_fields: tuple[str, ...] = ()
    #: Shared by the splits of one data set.
    schema: Schema = field(default_factory=Schema, compare=False)

    #: What the column of targets may be called.
    target_names: ClassVar[Sequence[Sequence[str]]] = LABEL_NAMES

    def may_be_header(self, names: list[str]) -> bool:
        return sum(map(bool, names)) > 1

    def check_header(self, path: Path, names: list[str]) -> None:
        find_label_column(path, names, self.label)

    def read(self, paths: Sequence[Path], rows: Any, as_table: Callable[[], Dataset]) -> Dataset:
        """A format offers its plain `rows`, and its own reading of them as a table."""
        return as_table()


def tidy(name: str) -> str:
    return " ".join(name.split()).casefold()


class Name(str):
    """A column's tidied name. The learner gets it as it was `written`, as it would from a frame."""

    written: str

    def __new__(cls, written: str) -> Self:
        name = super().__new__(cls, tidy(written))
        name.written = written.strip()
        return name


def columns_named(columns: Sequence[str], *names: str) -> list[str]:
    return [column for column in columns if tidy(column) in names]


def label_columns(
    columns: Sequence[str], asked: str | None, usual: Sequence[Sequence[str]] = LABEL_NAMES
) -> list[str]:
    lots = [(tidy(asked),)] if asked else usual
    return next(filter(None, (columns_named(columns, *names) for names in lots)), [])


def find_label_column(
    path: Path | str, columns: list[str], asked: str | None, typed: Sequence[str] = ()
) -> str:
    """`typed` are the columns that have class names."""
    found = label_columns(columns, asked)
    if not (asked or columns_named(columns, *LABEL_NAMES[0])):
        found = [column for column in typed if column in columns] or found
    if len(found) != 1:
        problem = f"has no column {asked!r}" if asked else "has no single label column"
        raise DataError(f"{path} {problem}; give --label-column one of: {', '.join(columns):.400}")
    return found[0]


def asked_column(path: Path, columns: Sequence[str], asked: str) -> str:
    if not (found := columns_named(columns, tidy(asked))):
        raise DataError(f"{path} has no column {asked!r}; it has: {', '.join(columns):.400}")
    return found[0]


def find_inputs(path: Path, rows: list[Row], label: str, choice: Choice) -> tuple[str, list[str]]:
    """From a table's first rows: the kind of sample, and its columns."""
    cells: dict[str, list[Any]] = {}
    for row in rows:
        for name, cell in row.items():
            cells.setdefault(name, []).extend([] if cell in (None, "") else [cell])
    if choice.inputs:
        asked = filter(str.strip, choice.inputs.split(","))
        names = [asked_column(path, list(cells), name) for name in asked]
        if label in names:
            raise DataError(f"--columns must not include the label, {label}")
    else:
        names = [name for name in cells if may_be_input(name, label, choice)]
        names = [name for name in names if name == "text" and not choice.text_fields] or names
    if texts := [asked_column(path, list(cells), name) for name in choice.text_fields]:
        if label in texts:
            raise DataError(f"--text-fields must not include the label, {label}")
        return "features", list(dict.fromkeys([*texts, *names]))
    if not names:
        raise DataError(f"{path} has no column of inputs beside {label}")
    images = [name for name in names if cells[name] and all(map(_names_image, cells[name]))]
    prose = [name for name in names if name == "text" or _is_prose(cells[name], len(names) == 1)]
    if len(images) == 1 and not (choice.inputs and len(names) > 1):
        return "images", images
    if prose == names and (choice.inputs or len(names) == 1):
        return "texts", names
    if images:
        raise DataError(
            f"{path} mixes images ({', '.join(images)}) with other columns; give --columns the "
            f"inputs, from: {', '.join(names):.400}"
        )
    return "features", names


def may_be_input(name: str, label: str, choice: Choice) -> bool:
    """A column such as label_text would give the answer away."""
    others = (*BOOKKEEPING, *LABEL_NAMES[0], label, tidy(choice.time or ""))
    return name not in others and not name.startswith((f"{label}_", f"{label} "))


def cell_labels(value: object, place: str) -> tuple[Label, ...]:
    """In a text they stand as in Python or JSON, or between semicolons, bars or else commas."""
    try:
        if isinstance(value, str) and (text := value.strip()).startswith(("[", "{", "(")):
            # numpy prints an array without commas, and Python would join its strings.
            value = ast.literal_eval(
                re.sub(r"(?<=['\d])\s+(?=['\d])", ",", text) if "," not in text else text
            )
        elif isinstance(value, str):
            separator = next(filter(text.__contains__, ";|"), ",")
            value = filter(None, map(str.strip, text.split(separator)))
        elif value is None or isinstance(value, int | float):
            value = [] if value is None or value != value else [cell_label(value, place)]
        return as_labels(value)
    except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError) as error:
        raise DataError(f"{place} has no list of labels: {error}") from error


def cell_label(value: object, place: str, role: str = "label") -> Label:
    if isinstance(value, list) and role == "label":
        raise DataError(f"{place} has the list {value!r:.40} as its label; give --target labels")
    if isinstance(value, float) and value.is_integer():  # as pandas often saves integers
        value = int(value)
    if not isinstance(value, str | int):
        raise DataError(f"{place} has {role} {value!r:.40}, not a string or an integer")
    return value


def cell_amount(value: object, place: str) -> float:
    try:
        return as_number(value)
    except (TypeError, ValueError) as error:
        raise DataError(f"{place}: {error}") from error


def cell_time(value: object, place: str) -> float:
    """In seconds, where it is a date."""
    with suppress(TypeError, ValueError):
        time = iso_time(value) if isinstance(value, str) else None
        plain = plain_value(0, value if time is None else time)
        if plain is not None and math.isfinite(seconds := float(plain)):
            return seconds
    raise DataError(
        f"{place} has the time {value!r:.40}; write times as numbers or like 2024-01-31 13:30:00"
    )


def _names_image(cell: object) -> bool:
    return isinstance(cell, str) and PurePath(cell.strip()).suffix.lower() in IMAGE_SUFFIXES


def _is_prose(cells: list[Any], alone: bool) -> bool:
    if not (cells and all(isinstance(cell, str) for cell in cells)):
        return False
    words = {cell for cell in cells if any(map(str.isalpha, cell))}
    if len(words) <= MAX_GAP_WORDS < len(cells) and not words.issuperset(cells):
        return False  # They are numbers, with a phrase for the gaps.
    return statistics.mean(len(cell.split()) for cell in cells) >= (1.5 if alone else PROSE_WORDS)
