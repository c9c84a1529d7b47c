"""The label that a sample gets when its own does not come, and the way back if it still does."""

import math
import time
from collections.abc import Callable
from itertools import islice, takewhile
from typing import Any

import numpy as np

from streamcl.core.errors import InvalidValueError, check_positive
from streamcl.learner.corrections import Correction
from streamcl.learner.state import LearnerState
from streamcl.live.pending import Pending
from streamcl.live.records import Record, checked_target
from streamcl.live.timing import SparseLog
from streamcl.memory.store import ARRIVED
from streamcl.samples.keys import key_hash, packed_key, unpacked_key

AT_ONCE = 256
#: How long it waits while a producer holds the journal, and after the journal has failed.
BUSY_SECONDS, FAILED_SECONDS = 0.01, 5
_KEY_BITS = 24


class Defaults:
    """Its clock runs only while a runner does."""

    def __init__(self, label: Any, seconds: float | None, pending: Pending, log: SparseLog) -> None:
        if label is None or seconds is None:
            raise InvalidValueError("default_label and default_after go together")
        check_positive("default_after", seconds)
        self.label, self.seconds, self.pending = checked_target(label), seconds, pending
        #: Journals and queues records, unless that would mean waiting. None during a replay.
        self.offer: Callable[[list[Record]], bool] | None = None
        self.queued, self._log = 0, log
        self._origin, self._next_try = time.monotonic(), 0.0

    @property
    def now(self) -> float:
        return time.monotonic() - self._origin

    def resume(self, clock: float | None) -> None:
        latest = max((record.since or 0 for record in self.pending.samples()), default=0)
        self._origin = time.monotonic() - max(clock or 0, latest)

    def advance(self, seconds: float) -> None:
        """For the time that it spent closed in a pool that was at work."""
        self._origin -= seconds

    def check(self, state: LearnerState) -> None:
        try:
            state.target.read(self.label, None, "")
        except (TypeError, ValueError) as error:
            raise InvalidValueError(f"default_label does not suit this learner: {error}") from error

    def seconds_until_due(self) -> float:
        oldest = next(self.pending.samples(), None)
        if self.queued or not oldest:
            return math.inf
        due = max((oldest.since or 0) + self.seconds, self._next_try) - self.now
        return due if self.offer else max(due, BUSY_SECONDS)

    def queue_those_due(self) -> None:
        if self.seconds_until_due() > 0 or not self.offer:
            return
        latest, wait = self.now - self.seconds, BUSY_SECONDS
        due = takewhile(lambda record: (record.since or 0) <= latest, self.pending.samples())
        records = [Record(y=self.label, id=one.id, is_default=True) for one in islice(due, AT_ONCE)]
        try:
            self.queued = len(records) * self.offer(records)
        except (OSError, TypeError, ValueError) as error:
            self._log.note(f"default labels must wait: {error}")
            wait = FAILED_SECONDS
        self._next_try = self.now + wait * (not self.queued)


def receipt_for(record: Record, state: LearnerState) -> int:
    """Of the sample that was just learned. Several may share its key, so it holds the arrival."""
    assert state.engine
    assert record.own_key is not None
    return _receipt(state.engine.ledger.samples % 2**32, packed_key(record.own_key))


def correction_for(late: Record, receipt: int, state: LearnerState) -> Correction | None:
    """None if that sample has left the memory. Failing its arrival, it goes by the id as a key."""
    if not (engine := state.engine) or late.id is None:
        return None
    memory, arrival = engine.memory, receipt >> _KEY_BITS
    for store in memory.tables().values() if ARRIVED in memory.store.columns else ():
        for slot in np.flatnonzero(store.column(ARRIVED) == arrival).tolist():
            packed = memory.key_of(store, slot)
            if _receipt(arrival, packed) == receipt and (key := unpacked_key(packed)) is not None:
                return Correction("relabel", (key,), new=late.y, marks=(arrival,))
    is_its_key = _receipt(arrival, packed_key(late.id)) == receipt
    return Correction("relabel", (late.id,), new=late.y) if is_its_key else None


def _receipt(arrival: int, key: bytes) -> int:
    """After a rollback another sample may have that arrival."""
    return arrival << _KEY_BITS | key_hash(key) % 2**_KEY_BITS
