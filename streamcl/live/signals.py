"""Turning SIGTERM and Ctrl-C into a clean stop. Outside the main thread, both do nothing."""

import signal
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self

from streamcl.core.interrupts import STOP_SIGNALS, handling

#: How long an iterator has to yield after a signal, before it is interrupted.
GRACE_SECONDS = 1.0
_END = object()


class _Interrupted(BaseException):
    """Raised inside an iterator that is waiting for a record which may never come."""


@contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """So that `with` blocks end. A program's own handler is left alone."""
    unhandled = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    with handling([signal.SIGTERM] * unhandled, lambda number, _: sys.exit(128 + number)):
        yield


class Closing(ABC):
    """It is closed when its `with` block ends, on SIGTERM too."""

    def __init__(self) -> None:
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        self._exits.enter_context(exiting_on_sigterm())
        return self

    def __exit__(self, *_: object) -> None:
        with self._exits:
            self.close()

    @abstractmethod
    def close(self) -> None: ...


class Stopper:
    """Ends an iteration between two items, so that none is taken and then dropped."""

    def __init__(self) -> None:
        self.requested = False
        self._waiting = False
        self._timer: threading.Timer | None = None

    def items(self, iterable: Iterable[Any]) -> Iterator[Any]:
        iterator = iter(iterable)
        while not self.requested:
            try:
                self._waiting = True
                item = next(iterator, _END)
                self._waiting = False
            except _Interrupted:
                return
            finally:
                self._waiting = False
            if item is _END:
                return
            yield item

    @contextmanager
    def listening(self) -> Iterator[None]:
        with handling(STOP_SIGNALS, self._on_signal):
            try:
                yield
            finally:
                if self._timer:
                    self._timer.cancel()
                    self._timer.join()

    def _on_signal(self, number: int, _: object) -> None:
        self.requested = True
        if self._timer is None:
            again = partial(signal.raise_signal, number)  # Windows can aim at no one thread.
            if hasattr(signal, "pthread_kill"):
                again = partial(signal.pthread_kill, threading.get_ident(), number)
            self._timer = threading.Timer(GRACE_SECONDS, again)
            self._timer.start()
        elif self._waiting:
            self._waiting = False
            raise _Interrupted
