"""Samples that wait for their labels, and labels that wait for their samples."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from streamcl.core.state import State
from streamcl.learner.corrections import Correction
from streamcl.live.records import Record
from streamcl.samples.label_lists import as_labels

MAX_NBYTES = 256 * 2**20


class Pending:
    """Bounded by count and bytes, never by time, so that a replay gives the same result."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.unjoined: OrderedDict[str | None, Record] = OrderedDict()
        self._nbytes = 0

    def join(self, record: Record) -> Record | None:
        """The whole record, once it has an input and a target. A repeat replaces the earlier."""
        if earlier := self.unjoined.pop(record.id, None):
            self._nbytes -= earlier.nbytes
            missing = [
                name
                for name in ("x", "y", "task", "key", "answer", "asked_at")
                if getattr(record, name) is None
            ]
            record = replace(record, **{name: getattr(earlier, name) for name in missing})
        if record.x is not None and record.y is not None:
            return record
        self.unjoined[record.id] = record
        self._nbytes += record.nbytes
        return None

    def correct(self, correction: Correction) -> None:
        """Unjoined records are forgotten, relabelled and renamed as stored samples are."""
        for id, held in list(self.unjoined.items()):
            if held.is_erased_by(correction):
                self._nbytes -= self.unjoined.pop(id).nbytes
            elif held.y is not None and (y := _corrected(held, correction)) != held.y:
                self.unjoined[id] = replace(held, y=y)
                self._nbytes += self.unjoined[id].nbytes - held.nbytes

    def overflow(self) -> Iterator[Record]:
        """Give up the oldest, until the rest fit."""
        while len(self.unjoined) > self.capacity or self._nbytes > MAX_NBYTES:
            _, oldest = self.unjoined.popitem(last=False)
            self._nbytes -= oldest.nbytes
            yield oldest

    def state_dict(self) -> State:
        packed = [record.packed() for record in self.unjoined.values()]
        return {
            "lengths": np.array([len(record) for record in packed], np.int64),
            "records": np.frombuffer(bytearray().join(packed), np.uint8),
        }

    def load_state_dict(self, state: State) -> None:
        for packed in np.split(state["records"].numpy(), state["lengths"].numpy().cumsum())[:-1]:
            self.join(Record.unpacked(packed.tobytes()))


def _corrected(held: Record, correction: Correction) -> Any:
    if held.key in correction.keys or held.y == correction.old:
        return correction.new
    if not (isinstance(held.y, tuple) and correction.old in held.y):
        return held.y
    return as_labels({*held.y, correction.new} - {correction.old, None})
