"""A runner's scores over time, and what has happened to it. Both are bounded."""

import time
from collections import deque
from typing import Any

#: A point ends after this many samples or seconds. Past the most, the older half is thinned.
POINT_SAMPLES, POINT_SECONDS, MAX_POINTS = 100, 300, 240
MAX_EVENTS = 100


class History:
    def __init__(self) -> None:
        self.samples = 0
        #: Its start, the samples at its start and end, and two weighted sums with their weights.
        self._points: list[list[float]] = []
        self._events = deque[dict[str, Any]](maxlen=MAX_EVENTS)
        self._is_open = False

    def note(self, score: float, loss: float | None, weight: float) -> None:
        points, now = self._points, time.time()
        if not self._is_open or now - points[-1][0] > POINT_SECONDS:
            if len(points) == MAX_POINTS:
                self._thin()
            self._points.append([now, self.samples, 0, 0, 0, 0, 0])
        point, self.samples = self._points[-1], self.samples + 1
        point[2], self._is_open = self.samples, self.samples - point[1] < POINT_SAMPLES
        for place, value in ((3, score), (5, loss)):
            if value is not None and value == value:
                point[place] += weight * value
                point[place + 1] += weight

    def mark(self, kind: str, detail: str = "") -> None:
        self._events.append(
            {"time": time.time(), "at": self.samples, "kind": kind, "detail": detail}
        )
        self._is_open = False

    def as_data(self) -> dict[str, Any]:
        points = [
            {"time": start, "at": end, "score": score / scored, "log_loss": loss / n if n else None}
            for start, _, end, score, scored, loss, n in list(self._points)
            if scored
        ]
        return {"points": points, "events": list(self._events.copy())}

    def _thin(self) -> None:
        older, newer = self._points[: MAX_POINTS // 2], self._points[MAX_POINTS // 2 :]
        self._points = [
            [*a[:2], b[2], *map(sum, zip(a[3:], b[3:], strict=True))]
            for a, b in zip(older[::2], older[1::2], strict=True)
        ] + newer
