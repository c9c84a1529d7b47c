"""The numbers, amounts of money and times that strings spell."""

import re
from functools import lru_cache

from streamcl.samples.times import iso_time

#: Sums of these, and their differences, stay finite in float32.
MAX_MAGNITUDE = 1e30
#: By decimal mark: a number, with its digits grouped by another mark or not at all.
NUMBERS = {
    name: re.compile(
        rf"[+-]?(\d+[{mark}]?\d*|[{mark}]\d+)(e[+-]?\d+)?"
        rf"|[+-]?[1-9]\d{{0,2}}(?P<by>[{other}' ])(\d{{2,3}}(?P=by))*\d{{3}}([{mark}]\d+)?"
    )
    for name, mark, other in (("point", ".", ","), ("comma", ",", "."))
}
_CURRENCY = r"[$€£¥₹]|usd|eur|gbp|jpy|chf|cad|aud|inr|cny"
MONEY = re.compile(rf"([+-]?)(?:{_CURRENCY}) ?(.+)|(.+?) ?(?:{_CURRENCY})")
#: Leading zeros, or ten digits with no decimals: a postcode, a phone number or an id.
CODE = re.compile(r"[+-]?(0\d.*|\d{10,}|\d{1,3}([ .]\d{2,3}){3,})")
#: A longer string spells nothing.
MAX_SPELLED = 40
_DIGIT = re.compile(r"\d")


def numbers_in(cell: str) -> dict[str, float]:
    """Its value under each decimal mark that it fits. The cell is in lower case."""
    found = {}
    for name, pattern in NUMBERS.items():
        if match := pattern.fullmatch(cell):
            plain = cell.replace(match["by"], "") if match["by"] else cell
            found[name] = float(plain.replace(",", "."))
    return {name: value for name, value in found.items() if abs(value) <= MAX_MAGNITUDE}


def spelled(text: str) -> float | None:
    """For a string on its own, with no column to settle a doubt."""
    return _spelled(text) if len(text) <= MAX_SPELLED and _DIGIT.search(text) else None


@lru_cache(4096)
def _spelled(text: str) -> float | None:
    cell = " ".join(text.split()).lower().replace("−", "-")
    if money := MONEY.fullmatch(cell):
        found = numbers_in(money[3] or money[1] + money[2])
        has_a_point = not {*"$£¥₹"}.isdisjoint(cell)
    else:
        found, has_a_point = {} if CODE.fullmatch(cell) else numbers_in(cell), "," not in cell
    if len(values := {*found.values()}) > 1:
        return found["point"] if has_a_point else None
    return values.pop() if values else iso_time(cell.upper())
