"""What the cells of a table mean. A column is numbers or categories, and never a guess."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from streamcl.core.errors import DataError
from streamcl.data.columns import Row, cell_amount, cell_time, tidy
from streamcl.data.readings import looks_like_a_date, readings
from streamcl.samples.labels import Label

MISSING = frozenset(("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-"))
#: Amounts with units would pass for categories.
_DRESSED = re.compile(
    r"[+-]?inf(inity)?|[(+-]*[$€£¥][\d.,()+ -]+|[+-]?[\d., ]+[$€£¥%]|\([\d.,]+\)"
    r"|[+-]?\d{1,3}([,.' ]\d{3})+([.,]\d+)?|[+-]?[\d.,]+e[+-]?\d+"
)
_DOUBTS = {
    "point": "whose comma may mark decimals or thousands",
    "day first": "whose day and month may stand either way round",
}
_INTEGER = re.compile(r"-?(0|[1-9]\d{0,17})(?:[.,]0+)?")


@dataclass
class _Column:
    """What its cells have shown so far. An example is a cell and its place."""

    words: int = 0
    others: int = 0
    #: The conventions that all its numbers or dates fit; None before the first.
    fitting: set[str] | None = None
    examples: dict[str, tuple[object, str]] = field(default_factory=dict)

    def see(self, cell: str, example: tuple[object, str]) -> None:
        found = readings(cell)
        is_word = not (found or _DRESSED.fullmatch(cell) or looks_like_a_date(cell))
        self.words, self.others = self.words + is_word, self.others + (not is_word)
        if not found:
            problem = "among numbers" if is_word else "which is no plain number or full date"
            self.examples.setdefault(problem, example)
            return
        self.fitting = {*found} if self.fitting is None else self.fitting & {*found}
        if not self.fitting:
            self.examples.setdefault("which is not written as those above it are", example)
        # A lone point is a decimal one, unless the column's other cells show that it is not.
        elif len({*found.values()}) > 1 and ("point" not in found or "," in cell):
            self.examples.setdefault(_DOUBTS["point" if "point" in found else "day first"], example)

    def convention(self, name: object) -> str | None:
        """None for categories."""
        if self.words >= self.others:
            return None
        for problem, (cell, place) in self.examples.items():
            if problem not in _DOUBTS.values() or len(self.fitting or ()) > 1:
                raise DataError(
                    f"{place} has {cell!r:.40} in column {name!r}, {problem}; mend it, or leave "
                    "the column out of --columns"
                )
        return max(self.fitting or ())  # "point", where it fits


def _spaced(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", cell).split())


def _tidied(cell: str) -> str:
    return _spaced(cell).casefold().replace("−", "-")


class TextCells:
    """Surveys every row, since any one of them can show that a column is not what it seemed."""

    def __init__(self) -> None:
        self.columns: defaultdict[Any, _Column] = defaultdict(_Column)
        self.spellings: dict[str, str] = {}

    def label(self, cell: str, place: str) -> str:
        if not (label := cell.strip()):
            raise DataError(f"{place} has no label")
        # Single letters may well be classes in both cases.
        if len(label) > 1 and (first := self.spellings.setdefault(tidy(label), label)) != label:
            raise DataError(f"{place} has the label {label!r}, which is {first!r} further up")
        return label

    def typed_labels(self, labels: list[Any]) -> list[Label]:
        matches = {label: _INTEGER.fullmatch(label) for label in set(labels)}
        if not all(matches.values()):
            return labels
        return [int(re.split("[.,]", label)[0]) for label in labels]

    def typed_lists(self, lists: list[tuple[Label, ...]]) -> list[tuple[Label, ...]]:
        typed = iter(self.typed_labels([label for labels in lists for label in labels]))
        return [tuple(islice(typed, len(labels))) for labels in lists]

    def survey(self, row: Row, place: str) -> Row:
        present = {}
        for name, raw in row.items():
            if (cell := _tidied(raw or "")) not in MISSING:
                present[name] = cell
                self.columns[name].see(cell, (raw, place))
        return present

    def converter(self) -> Callable[[Row], Row]:
        chosen = {name: column.convention(name) for name, column in self.columns.items()}
        return partial(_converted, {name: way for name, way in chosen.items() if way})


class TypedCells:
    """In JSON a string is a category or a date, so a number in quotes would pass for a category."""

    def __init__(self) -> None:
        self.strings = TextCells()
        self.numeric: set[object] = set()
        #: For each column, its first string, and its first that has a decimal point.
        self.first: dict[object, tuple[str, str]] = {}
        self.decimal: dict[object, tuple[str, str]] = {}
        self.dated: set[object] = set()

    def survey(self, features: dict[Any, float | str], place: str) -> dict[Any, float | str]:
        strings = {name: cell for name, cell in features.items() if isinstance(cell, str)}
        self.numeric |= features.keys() - strings.keys()
        for name, cell in (present := self.strings.survey(strings, place)).items():
            self.first.setdefault(name, (strings[name], place))
            if "day first" in (found := readings(cell)) or looks_like_a_date(cell):
                self.dated.add(name)
            elif "point" in found and "." in cell:
                self.decimal.setdefault(name, (strings[name], place))
        # They keep their case, as they would in a dict that is later predicted on.
        kept = {name: _spaced(strings[name]) for name in present}
        return {name: cell for name, cell in features.items() if name not in strings} | kept

    def converter(self) -> Callable[[Any], Any]:
        columns = self.strings.columns
        quoted = {n: e for n, e in self.decimal.items() if not columns[n].words}
        quoted |= {n: example for n, example in self.first.items() if n in self.numeric}
        for name, (cell, place) in quoted.items():
            raise DataError(
                f"{place} has the string {cell!r:.40} in {name!r}, which holds numbers; write "
                "numbers without quotes, or leave it out of --columns"
            )
        chosen = {name: columns[name].convention(name) for name in self.dated}
        return partial(_converted, {name: way for name, way in chosen.items() if way})


class _Numbers:
    """A column of numbers. Its texts wait to be read until all of them have shown a convention."""

    def __init__(self, name: str) -> None:
        self.name, self.column, self.cells = name, _Column(), list[float | str]()

    def _keep_text(self, cell: object, place: str) -> bool:
        """Whether the cell was a text that reads as a number."""
        if not (isinstance(cell, str) and readings(text := _tidied(cell))):
            return False
        self.column.see(text, (cell, place))
        self.cells.append(text)
        return True

    def values(self) -> list[float]:
        way = self.column.convention(self.name) or ""
        return [readings(cell)[way] if isinstance(cell, str) else cell for cell in self.cells]


class Amounts(_Numbers):
    """A column of targets that are numbers."""

    def add(self, cell: object, place: str) -> None:
        if not isinstance(cell, str):
            self.cells.append(cell_amount(cell, place))
        elif not self._keep_text(cell, place):
            raise DataError(f"{place} has the target {cell!r:.40}, which is no plain number")


class Times(_Numbers):
    """The column that orders a stream."""

    def __init__(self) -> None:
        super().__init__("of times")

    def add(self, cell: object, place: str) -> None:
        if not self._keep_text(cell, place):
            self.cells.append(cell_time(cell, place))

    def seconds(self) -> np.ndarray | None:
        return np.array(self.values()) if self.cells else None


def _converted(conventions: dict[Any, str], row: Any) -> Any:
    if not (conventions and isinstance(row, dict)):
        return row
    return row | {n: readings(_tidied(row[n]))[conventions[n]] for n in row.keys() & conventions}
