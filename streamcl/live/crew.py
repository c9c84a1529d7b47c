"""A few threads that do the work of any number of writers, a short turn at a time."""

import math
import threading
import time
from typing import Protocol


class Member(Protocol):
    def take_turn(self) -> float | None:
        """Returns the seconds until it has work again, or None once it has ended."""


class Crew:
    """A member is with one thread at a time. The one that has been due the longest goes next."""

    def __init__(self, threads: int) -> None:
        self.most_threads, self._threads = threads, 0
        self._changed = threading.Condition()
        self._due: dict[Member, float] = {}
        #: Those that have a turn, and whether more work has come for them meanwhile.
        self._working: dict[Member, bool] = {}
        self._started: list[threading.Thread] = []

    def add(self, member: Member) -> None:
        with self._changed:
            self._due[member] = time.monotonic()
            self._changed.notify()
            if self._threads < min(self.most_threads, len(self._due) + len(self._working)):
                self._threads += 1
                thread = threading.Thread(target=self._work, name="streamcl-writer", daemon=True)
                thread.start()
                self._started = [*filter(threading.Thread.is_alive, self._started), thread]

    def join(self) -> None:
        """Once all members have ended. An exit would abort while a thread frees their tensors."""
        for thread in self._started:
            thread.join()

    def wake(self, member: Member) -> None:
        with self._changed:
            if member in self._working:
                self._working[member] = True
            elif member in self._due:
                self._due[member] = min(self._due[member], time.monotonic())
                self._changed.notify()

    def _work(self) -> None:
        while member := self._next():
            seconds = member.take_turn()
            with self._changed:
                is_woken = self._working.pop(member)
                if seconds is not None:
                    self._due[member] = time.monotonic() + (0 if is_woken else max(0, seconds))
                if self._threads > 1:
                    self._changed.notify_all()
            del member  # It may have ended, and must not be kept while this thread waits.

    def _next(self) -> Member | None:
        """None for a thread that is not needed any more."""
        with self._changed:
            while self._threads <= len(self._due) + len(self._working):
                soonest = min(self._due.values(), default=math.inf)
                if (seconds := soonest - time.monotonic()) <= 0:
                    member = min(self._due, key=self._due.__getitem__)
                    del self._due[member]
                    self._working[member] = False
                    return member
                self._changed.wait(min(seconds, 60))
            self._threads -= 1
            return None
