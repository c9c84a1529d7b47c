"""The ways that a cell can be read as a number or a date. A column takes the one that all fit."""

import datetime as dt
import re
from contextlib import suppress
from functools import lru_cache

from streamcl.samples.spelled import NUMBERS, numbers_in
from streamcl.samples.times import Moment, iso_time

_MONTHS = "jan|feb|mar|apr|may|ju[nl]|aug|sep|oct|nov|dec"
_DATE = re.compile(
    r"\d{1,4}[/.-]\d{1,2}[/.-]\d{2,4}([ t].*)?"
    rf"|([a-z]+,? )?(\d\d?[a-z]{{0,2}}[ .-]+)?({_MONTHS})[a-z]*"
    r"[ .,-]+(\d\d?[a-z]{0,2},? )?\d{2,4}([ ,].*)?"
)
_ORDERS = {"day first": True, "month first": False}
#: For the parts that a date leaves out. dateutil's own would be today's.
_START = dt.datetime(2000, 1, 1)
Readings = dict[str, float]


def looks_like_a_date(cell: str) -> bool:
    return bool(_DATE.fullmatch(cell))


@lru_cache(4096)
def readings(cell: str) -> Readings:
    """Its value under each convention that it fits. The cell is tidied, and so in lower case."""
    if found := numbers_in(cell):
        return found
    if (time := iso_time(cell.upper())) is not None:
        return dict.fromkeys([*NUMBERS, *_ORDERS], time)
    return _dates(cell) if looks_like_a_date(cell) else {}


def _dates(cell: str) -> Readings:
    from dateutil import parser

    found, numbers = Readings(), list(map(int, re.findall(r"\d+", cell)))
    by_name, year_first = re.search(_MONTHS, cell), re.match(r"\d{4}", cell)
    if not re.search(r"\d{4}", cell):  # Any of its parts might be the year.
        return {}
    for name, day_first in _ORDERS.items():
        with suppress(ValueError, OverflowError):
            swaps = day_first and not year_first
            date = parser.parse(cell.upper(), dayfirst=swaps, default=_START, tzinfos=_zone)
            # dateutil takes the other order where this one gives no date.
            if by_name or year_first or numbers[0] == (date.day if day_first else date.month):
                found[name] = Moment(date)
    return found


def _zone(name: str | None, offset: int | None) -> dt.tzinfo | None:
    """A name alone would be read by this machine's own zone, or not at all."""
    if name and offset is None:
        raise ValueError(name)
    return None if offset is None else dt.timezone(dt.timedelta(seconds=offset))
