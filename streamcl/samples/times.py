"""A point in time is its seconds, and its place in the day, the week and the year."""

import datetime as dt
from contextlib import suppress
from typing import Self

CYCLES = "hour", "weekday", "day of the year"
_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)


class Moment(float):
    """Seconds since 1970. A time with no zone is in UTC."""

    time: dt.datetime

    def __new__(cls, time: dt.date) -> Self:
        if not isinstance(time, dt.datetime):
            time = dt.datetime.combine(time, dt.time())
        time = time.replace(tzinfo=time.tzinfo or dt.UTC) if time.utcoffset() is None else time
        moment = super().__new__(cls, (time - _EPOCH).total_seconds())
        moment.time = time
        return moment

    def __reduce__(self) -> tuple[type, tuple[dt.datetime]]:
        return Moment, (self.time,)

    def cycles(self) -> dict[str, float]:
        """By the clock of its own zone, which is the one that people go by."""
        time = self.time
        hour = time.hour + time.minute / 60 + time.second / 3600
        return dict(zip(CYCLES, (hour, time.weekday(), time.timetuple().tm_yday), strict=True))


def iso_time(text: str) -> Moment | None:
    with suppress(ValueError):
        if text.strip()[4:5] == "-":  # 20240131 stays a number
            return Moment(dt.datetime.fromisoformat(text.strip()))
    return None
