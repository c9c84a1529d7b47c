"""What the cells of a table mean. A column is numbers or categories, and never a guess."""

import datetime as dt
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from streamcl.core.errors import DataError
from streamcl.data.columns import MAX_GAP_WORDS, Row, cell_amount, cell_time, tidy
from streamcl.data.readings import looks_like_a_date, readings
from streamcl.data.schema import Schema
from streamcl.samples.labels import Label
from streamcl.samples.spelled import spelled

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
_DECIMAL = re.compile(r"-?[0-9]{1,29}(\.[0-9]+)?")
_INTEGER = re.compile(r"-?(0|[1-9]\d{0,17})(?:[.,]0+)?")
#: Up to so many different integers beside short words, such as 10, 20 and AB, are codes.
MAX_CODES, _CODE = 30, re.compile(r"\w{1,4}|\S*\d\S*")
#: The spellings are counted of so many categories in a column, each at most so long.
MAX_SPELLED, MAX_SPELLED_LENGTH = 100_000, 100


@dataclass
class _Column:
    """What its cells have shown so far. An example is a cell and its place."""

    words: int = 0
    others: int = 0
    #: Some of the different words, and of the different other cells.
    kinds: tuple[set[str], set[str]] = field(default_factory=lambda: (set(), set()))
    #: The conventions that all its numbers or dates fit; None before the first.
    fitting: set[str] | None = None
    examples: dict[str, tuple[object, str]] = field(default_factory=dict)
    #: The last that may have narrowed them.
    last: tuple[object, str] = "", ""

    def see(self, cell: str, example: tuple[object, str]) -> None:
        found = readings(cell)
        is_word = not (found or _DRESSED.fullmatch(cell) or looks_like_a_date(cell))
        self.words, self.others = self.words + is_word, self.others + (not is_word)
        if len(kind := self.kinds[not is_word]) <= MAX_CODES:
            kind.add(cell)
        if not found:
            problem = "among numbers" if is_word else "which is no plain number or full date"
            self.examples.setdefault(problem, example)
            return
        self.last = example if {*found} != self.fitting else self.last
        self.fitting = {*found} if self.fitting is None else self.fitting & {*found}
        if not self.fitting:
            self.examples.setdefault("which is not written as those above it are", example)
        # A lone point is a decimal one, unless the column's other cells show that it is not.
        elif len({*found.values()}) > 1 and ("point" not in found or "," in cell):
            self.examples.setdefault(_DOUBTS["point" if "point" in found else "day first"], example)

    @property
    def is_decimal(self) -> bool:
        """Whether one more plain decimal number would tell nothing new."""
        return self.fitting == {"point"} and len(self.kinds[1]) > MAX_GAP_WORDS

    @property
    def holds_categories(self) -> bool:
        """A few words such as "not measured" among many numbers are gaps, however common."""
        words, others = self.kinds
        if self.words >= self.others and len(words) >= min(len(others), MAX_GAP_WORDS + 1):
            return True
        are_codes = all(map(_CODE.fullmatch, words)) and all(map(str.isdigit, others))
        recur = 2 * len(others) <= min(self.others, 2 * MAX_CODES) and self.words > len(words)
        return are_codes and recur

    def convention(self, name: object, settled: str | None = None) -> str | None:
        """None for categories. Another split may have `settled` on one for numbers."""
        if self.holds_categories and not settled:
            return None
        if settled and settled not in (self.fitting or [settled]):
            self.examples.setdefault("which is not written as in the training data", self.last)
        fitting = {settled} if settled else self.fitting or set()
        for problem, (cell, place) in self.examples.items():
            if problem not in _DOUBTS.values() or len(fitting) > 1:
                raise DataError(
                    f"{place} has {cell!r:.40} in column {name!r}, {problem}; mend it, or leave "
                    "the column out of --columns"
                )
        return max(fitting)  # "point", where it fits


def as_text(cell: object) -> str:
    """A typed cell, as a CSV file would have it."""
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() and abs(cell) < 2**53 else repr(cell)
    if isinstance(cell, dt.time | dt.timedelta):
        return as_text(cell_time(cell, "a cell"))
    return "" if cell is None else str(cell)


def _spaced(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", cell).split())


def _tidied(cell: str) -> str:
    return _spaced(cell).casefold().replace("−", "-")


class TextCells:
    """Surveys every row, since any one of them can show that a column is not what it seemed."""

    def __init__(self, schema: Schema) -> None:
        self.schema, self.columns = schema, defaultdict[Any, _Column](_Column)
        self.spellings: dict[str, str] = {}
        self._written = defaultdict[Any, Counter[str]](Counter)
        self._decimal: set[Any] = set()

    def label(self, cell: str, place: str) -> str:
        if not (label := cell.strip()):
            raise DataError(f"{place} has no label")
        # Single letters may well be classes in both cases.
        if len(label) > 1 and (first := self.spellings.setdefault(tidy(label), label)) != label:
            raise DataError(f"{place} has the label {label!r}, which is {first!r} further up")
        return label

    def typed_labels(self, labels: list[Any]) -> list[Label]:
        matches = {label: _INTEGER.fullmatch(label) for label in set(labels)}
        if self.schema.has_integers is None:
            self.schema.has_integers = all(matches.values())
        if not self.schema.has_integers:
            return labels
        return [int(re.split("[.,]", y)[0]) if matches[y] else y for y in labels]

    def typed_lists(self, lists: list[tuple[Label, ...]]) -> list[tuple[Label, ...]]:
        typed = iter(self.typed_labels([label for labels in lists for label in labels]))
        return [tuple(islice(typed, len(labels))) for labels in lists]

    def survey(self, row: Row, place: str) -> Row:
        present = {}
        for name, raw in row.items():
            if name in self._decimal and _DECIMAL.fullmatch(raw or ""):
                present[name] = raw
                self.columns[name].others += 1
            elif (cell := _tidied(raw or "")) not in MISSING:
                present[name], written = raw.strip(), self._written[name]
                self.columns[name].see(cell, (raw, place))
                is_short = len(cell) <= MAX_SPELLED_LENGTH and not readings(cell)
                if is_short and (len(written) < MAX_SPELLED or present[name] in written):
                    written[present[name]] += 1
                if self.columns[name].is_decimal:
                    self._decimal.add(name)
        return present

    def converter(self) -> Callable[[Row], Row]:
        schema = self.schema
        for name, column in self.columns.items():
            if way := schema.conventions.get(name, True):
                schema.conventions[name] = column.convention(name, None if way is True else way)
        return self.spelling(_tidied)

    def spelling(self, form: Callable[[str], str]) -> Callable[[Row], Row]:
        """The converter, under which categories of one `form` are all spelled alike."""
        for name, counts in self._written.items():
            spellings = self.schema.spellings.setdefault(name, {})
            for written, _ in counts.most_common():
                spellings.setdefault(form(written), written)
        return partial(_converted, self.schema, form)


class TypedCells:
    """A column of strings holds categories or dates. The learner reads the numbers among those."""

    def __init__(self, schema: Schema) -> None:
        self.schema, self.strings = schema, TextCells(schema)
        self.numeric: set[object] = set()
        #: For each column, its first string that spells no number.
        self.first: dict[object, tuple[str, str]] = {}
        self.dated: set[object] = set()

    def survey(self, features: dict[Any, Any], place: str) -> dict[Any, Any]:
        # pandas writes the codes 10 and 20 as numbers, where a split happens to lack AB.
        coded = {name for name in features if self.schema.conventions.get(name, True) is None}
        strings = {n: as_text(c) for n, c in features.items() if isinstance(c, str) or n in coded}
        strings = {n: cell for n, cell in strings.items() if not isinstance(features[n], tuple)}
        self.numeric |= {n for n, c in features.items() if isinstance(c, float)} - strings.keys()
        for name, written in (present := self.strings.survey(strings, place)).items():
            if spelled(written) is None:
                self.first.setdefault(name, (written, place))
            if "day first" in readings(cell := _tidied(written)) or looks_like_a_date(cell):
                self.dated.add(name)
        return {name: cell for name, cell in features.items() if name not in strings} | present

    def converter(self) -> Callable[[Any], Any]:
        columns, settled = self.strings.columns, self.schema.conventions
        numeric = self.numeric | {name for name in settled if settled[name]} - self.dated
        for name in filter(numeric.__contains__, self.first):
            cell, place = self.first[name]
            raise DataError(
                f"{place} has the string {cell!r:.40} in {name!r}, which holds numbers; mend it, "
                "or leave the column out of --columns"
            )
        for name in self.dated:
            if settled.get(name, True):
                settled[name] = columns[name].convention(name, settled.get(name))
        settled |= dict.fromkeys(columns) | dict.fromkeys(self.numeric, "point") | settled
        return self.strings.spelling(_spaced)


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


def _converted(schema: Schema, form: Callable[[str], str], row: Any) -> Any:
    def value(name: Any, cell: Any) -> Any:
        if not (isinstance(cell, str) and name in schema.conventions):
            return cell
        if (way := schema.conventions[name]) == "point" and _DECIMAL.fullmatch(cell):
            return float(cell)
        if way:
            return readings(_tidied(cell)).get(way, cell)
        return form(cell) if schema.folds else schema.spellings.get(name, {}).get(form(cell), cell)

    if not isinstance(row, dict):
        return row
    return {schema.names.get(name, name): value(name, cell) for name, cell in row.items()}
