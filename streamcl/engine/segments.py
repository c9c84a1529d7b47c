"""Boundaries for the methods that need them, on streams that may have none."""

import hashlib
from typing import ClassVar

import numpy as np

from streamcl.core.state import Part
from streamcl.samples.labels import Label

#: Two new classes within this many samples are a burst.
BURST_SAMPLES = 50


class Segments(Part):
    """A segment ends when the task id changes or, while none is given, after `length` samples."""

    arrays: ClassVar[tuple[str, ...]] = ("samples", "task_hash", "closed")
    class_arrays = ("arriving",)
    #: The value of the setting `segments`.
    source: ClassVar[str] = "length"

    def __init__(self, length: int) -> None:
        self.length = length
        self.samples = np.zeros((), np.int64)
        self.task_hash = np.zeros((), np.int64)
        self.closed = np.zeros((), np.int64)
        #: The classes that have had a sample in this segment.
        self.arriving = np.zeros(0, np.bool_)

    def opens_with(self, label: int, task: Label | None) -> bool:
        """Count a sample, and say whether a boundary comes before it."""
        task_hash = _hash(task)
        due = self._sign_of_change(label) and self.samples >= self.length
        ended = task_hash != self.task_hash or (task is None and due)
        boundary = bool(self.samples and ended)
        if boundary:
            self.closed += 1
            self.samples[...] = 0
            self.arriving[:] = False
        self.samples += 1
        self.task_hash[...] = task_hash
        self.arriving[label] = True
        return boundary

    def drop_class(self, index: int, into: int | None) -> None:
        if into is not None:
            self.arriving[into] |= self.arriving[index]
        super().drop_class(index, into)

    def _sign_of_change(self, label: int) -> bool:
        return True


class BurstSegments(Segments):
    """After `length` samples, a segment ends with the next burst of new classes."""

    arrays = (*Segments.arrays, "classes", "since_new_class")
    source = "new-classes"

    def __init__(self, length: int) -> None:
        super().__init__(length)
        self.classes = np.zeros((), np.int64)
        self.since_new_class = np.zeros((), np.int64)

    def drop_class(self, index: int, into: int | None) -> None:
        super().drop_class(index, into)
        self.classes -= index < self.classes

    def _sign_of_change(self, label: int) -> bool:
        self.since_new_class += 1
        if label < self.classes:
            return False
        burst = bool(self.since_new_class <= BURST_SAMPLES)
        self.classes += 1
        self.since_new_class[...] = 0
        return burst


SEGMENTS = {kind.source: kind for kind in (Segments, BurstSegments)}


def _hash(task: Label | None) -> int:
    """Takes 8 bytes, however long the id. As with labels, 1 and True are one id."""
    text = ascii(int(task) if isinstance(task, bool) else task)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())
