"""Signal handlers for the length of a block. Outside the main thread, they do nothing."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[..., None]) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in numbers if _in_main_thread()}
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, before)


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Turn Ctrl-C and SIGTERM into a flag. A second signal ends the program at once."""
    stop = threading.Event()
    previous = {number: signal.getsignal(number) for number in STOP_SIGNALS}

    def request_stop(*_: object) -> None:
        stop.set()
        for number, handler in previous.items():
            signal.signal(number, handler)

    with handling(STOP_SIGNALS, request_stop):
        yield stop


class uninterrupted:
    """Ctrl-C waits for the block's end. A second one does not."""

    def __enter__(self) -> None:
        self._before: Any = signal.getsignal(signal.SIGINT)
        self._pending: tuple[Any, ...] = ()
        self._holds = callable(self._before) and _in_main_thread()
        if self._holds:
            signal.signal(signal.SIGINT, self._hold)

    def __exit__(self, failure: object, *_: object) -> None:
        if self._holds:
            signal.signal(signal.SIGINT, self._before)
        if self._pending and not failure:
            self._before(*self._pending)

    def _hold(self, *arguments: Any) -> None:
        if self._pending:
            self._before(*arguments)
        self._pending = arguments


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
