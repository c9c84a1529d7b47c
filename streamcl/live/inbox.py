"""The bounded queue in front of the writer."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice

from streamcl.live.records import Record

MAX_NBYTES = 256 * 2**20


class Inbox:
    """Unlike `queue.Queue`, it bounds bytes too, takes a batch whole, and can be closed."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.closed = False
        self._records: deque[tuple[Record, int]] = deque()
        self._nbytes = 0
        self._changed = threading.Condition()
        #: Told when a record comes to an empty queue, and when that is closed.
        self.wake: Callable[[], None] = lambda: None

    def __len__(self) -> int:
        """Counting the record that the writer has in hand."""
        return len(self._records)

    @property
    def is_full(self) -> bool:
        return len(self._records) >= self.capacity or self._nbytes >= MAX_NBYTES

    def wait_for_room(self, timeout: float | None) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: self.closed or not self.is_full, timeout):
                raise queue.Full(f"the queue still holds {len(self)} records")

    def records(self, most: int | None = None) -> list[Record]:
        with self._changed:
            return [record for record, _ in islice(self._records, most)]

    def put(self, records: Sequence[Record]) -> bool:
        """False once closed. It never waits, so records may take the queue past its capacity."""
        with self._changed:
            if self.closed:
                return False
            was_empty = not self._records
            for record in records:
                self._records.append((record, nbytes := record.nbytes))
                self._nbytes += nbytes
        if was_empty:
            self.wake()
        return True

    def peek(self) -> Record | None:
        with self._changed:
            return self._records[0][0] if self._records else None

    def done(self) -> None:
        with self._changed:
            self._nbytes -= self._records.popleft()[1]
            # Waking a producer for every free place would hand the interpreter back and forth.
            if len(self._records) <= self.capacity // 2:
                self._changed.notify_all()

    def wait_until_empty(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._records)

    def close(self, discard: bool = False) -> None:
        with self._changed:
            self.closed = True
            if discard:
                self._records.clear()
                self._nbytes = 0
            self._changed.notify_all()
        self.wake()
