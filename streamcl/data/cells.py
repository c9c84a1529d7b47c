"""What the cells of a table mean. A column is numbers or categories, and never a guess."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from typing import Any

from streamcl.core.errors import DataError
from streamcl.data.columns import Row, cell_time, iso_time, tidy
from streamcl.samples.features import MAX_MAGNITUDE
from streamcl.samples.labels import Label

MISSING = frozenset(("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-"))
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?")
#: 1,234 is a little over one to some, and over a thousand to others.
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
#: Amounts with units or grouped digits, and dates in a local order, would pass for categories.
_DRESSED = re.compile(
    r"[+-]?inf(inity)?|[(+-]*[$€£¥][\d.,()+ -]+|[+-]?[\d., ]+[$€£¥%]|\([\d.,]+\)"
    r"|[+-]?\d{1,3}([,.' ]\d{3})+([.,]\d+)?|\d{1,4}[/.-]\d{1,2}[/.-]\d{2,4}([ t].*)?"
    r"|([a-z]+,? )?(\d\d?[a-z]{0,2}[ .-]+)?(jan|feb|mar|apr|may|ju[nl]|aug|sep|oct|nov|dec)[a-z]*"
    r"[ .,-]+(\d\d?[a-z]{0,2},? )?\d{2,4}([ ,].*)?"
)
_INTEGER = re.compile(r"-?(0|[1-9]\d{0,17})(?:[.,]0+)?")


class TextCells:
    """Surveys every row, since any one of them can show that a column is not what it seemed."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()
        #: For each column and form of cell, the first one and its place.
        self.examples: dict[tuple[str, str], tuple[str, str]] = {}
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

    def survey(self, row: Row, place: str) -> Row:
        present = {}
        for name, raw in row.items():
            cell = tidy(unicodedata.normalize("NFKC", raw or "")).replace("−", "-")
            if cell not in MISSING:
                present[name], form = cell, _form(cell)
                self.counts[name, form] += 1
                self.examples.setdefault((name, form), (raw, place))
        return present

    def converter(self) -> Callable[[Row], Row]:
        numeric = {name for name in {name for name, _ in self.counts} if self._is_numeric(name)}
        return lambda row: {n: _number(cell) if n in numeric else cell for n, cell in row.items()}

    def _is_numeric(self, name: str) -> bool:
        forms = ("plain", "point", "comma", "either", "dressed", "word")
        count = {form: self.counts[name, form] for form in forms}
        if 2 * count["word"] >= sum(count.values()):
            return False
        problems = {
            "word": "among numbers",
            "dressed": "which is no plain number or ISO date",
            "either": "" if count["comma"] else "whose comma may mark decimals or thousands",
            "comma": "among numbers with a decimal point" if count["point"] else "",
        }
        for form, problem in problems.items():
            if count[form] and problem:
                cell, place = self.examples[name, form]
                raise DataError(
                    f"{place} has {cell!r:.40} in column {name!r}, {problem}; mend it, or leave "
                    "the column out of --columns"
                )
        return True


class TypedCells:
    """In JSON a string is a category, so a number in quotes would pass for one."""

    def __init__(self) -> None:
        #: For each column and form of cell, the first one and its place.
        self.examples: dict[tuple[object, str], tuple[object, str]] = {}

    def survey(self, features: dict[Any, float | str], place: str) -> dict[Any, float | str]:
        present = {}
        for name, cell in features.items():
            form = "number"
            if isinstance(cell, str):
                cell, tidied = cell.strip(), tidy(cell)
                form = "missing" if tidied in MISSING else _form(tidied)
            if form != "missing":
                present[name] = cell
                self.examples.setdefault((name, form), (cell, place))
        return present

    def check(self) -> None:
        for (name, form), (cell, place) in self.examples.items():
            among = form != "number" and (name, "number") in self.examples
            if among or (form == "point" and (name, "word") not in self.examples):
                raise DataError(
                    f"{place} has the string {cell!r:.40} in {name!r}, which holds numbers; write "
                    "numbers without quotes, or leave it out of --columns"
                )


def _form(cell: str) -> str:
    if _NUMBER.fullmatch(cell):
        if abs(_number(cell)) > MAX_MAGNITUDE:
            return "dressed"
        if "," in cell:
            return "either" if _EITHER.fullmatch(cell) else "comma"
        return "point" if "." in cell else "plain"
    if iso_time(cell.upper()):
        return "plain"
    return "dressed" if _DRESSED.fullmatch(cell) else "word"


def _number(cell: str) -> float:
    return float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else cell_time(cell.upper(), "")
