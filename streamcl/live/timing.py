"""Sharing time: between threads, and between the stream and the work done on it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class FairLock:
    """A thread that releases it cannot take it again ahead of one that waits."""

    def __init__(self) -> None:
        self._turnstile, self._lock = threading.Lock(), threading.Lock()

    def __enter__(self) -> None:
        with self._turnstile:
            self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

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
