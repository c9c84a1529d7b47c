"""Sharing time: between threads, and between the stream and the work done on it."""

import threading


class TurnLock:
    """A thread that releases it cannot take it again ahead of one that waits."""

    def __init__(self) -> None:
        self._turnstile, self._lock = threading.Lock(), threading.Lock()

    def __enter__(self) -> None:
        with self._turnstile:
            self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


class TimeBank:
    """Work starts while the balance is positive, and its cost is known only afterwards."""

    def __init__(self, most_saved: float, seconds: float = 0.0) -> None:
        #: What a quiet spell can save up for a burst. The first balance may be more.
        self.most_saved = most_saved
        self.seconds = seconds

    def add(self, seconds: float) -> None:
        self.seconds = min(self.seconds + seconds, max(self.seconds, self.most_saved))
