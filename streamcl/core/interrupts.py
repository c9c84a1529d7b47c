"""Signal handlers for the length of a block. Outside the main thread, they do nothing."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[..., None]) -> Iterator[None]:
    in_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if in_main}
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


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C waits for the block's end. A second one does not."""
    before, pending = signal.getsignal(signal.SIGINT), []

    def hold(*arguments: Any) -> None:
        pending.append(arguments)
        if len(pending) > 1:
            before(*pending.pop())  # type: ignore[misc, operator]

    with handling([signal.SIGINT] * callable(before), hold):
        yield
    if pending:
        before(*pending[0])  # type: ignore[misc, operator]
