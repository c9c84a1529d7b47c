"""Sharing time: between threads, and between the stream and the work done on it."""

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

LOG_SECONDS = 60


class FairLock:
    """A thread that releases it cannot take it again ahead of one that waits."""

    def __init__(self) -> None:
        self._turnstile, self._lock = threading.Lock(), threading.Lock()

    def __enter__(self) -> None:
        with self._turnstile:
            self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    @property
    def is_free(self) -> bool:
        return not self._lock.locked()

    @contextmanager
    def lent(self) -> Iterator[None]:
        """For its holder: let others have it during the block."""
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()


class TimeBank:
    """Work starts while the balance is positive, and its cost is known only afterwards."""

    def __init__(self, max_saved: float) -> None:
        #: What a quiet spell can save up for a burst.
        self.max_saved = max_saved
        self.seconds = 0.0

    def add(self, seconds: float) -> None:
        self.seconds = min(self.seconds + seconds, self.max_saved)


class SparseLog:
    """A line for the first event, and then at most one a minute for those since."""

    def __init__(self, level: int, event: str) -> None:
        self.level, self.event = level, event
        self._unsaid, self._cause, self._said_at = 0, "", -math.inf

    def note(self, cause: str) -> None:
        self._unsaid, self._cause = self._unsaid + 1, cause
        if time.monotonic() - self._said_at >= LOG_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self._unsaid:
            more = f" ({self._unsaid:,} since the last such line)" * (self._unsaid > 1)
            logging.getLogger("streamcl").log(self.level, "%s%s: %s", self.event, more, self._cause)
            self._unsaid, self._said_at = 0, time.monotonic()
