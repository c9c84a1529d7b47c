"""Kafka orders records only within a partition, so a correction could overtake its sample.

A correction therefore waits, with all that follows it, until every other partition has been read to
the end that it had when the correction came.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from streamcl.live.records import Record


class _Fetched(NamedTuple):
    record: Record
    offset: int
    time: int
    #: For a correction: each partition's end, once that is known.
    ends: dict[int, int]


class Partitions:
    def __init__(self) -> None:
        self._queues = defaultdict[int, deque[_Fetched]](deque)
        #: The offset up to which each has been fetched.
        self.reached: dict[int, int] = {}

    @property
    def held(self) -> set[int]:
        return {number for number, queue in self._queues.items() if queue}

    def add(self, number: int, offset: int, time: int, record: Record) -> None:
        self._queues[number].append(_Fetched(record, offset, time, {}))
        self.reached[number] = offset + 1

    def note_ends(self, ends: Mapping[int, int]) -> None:
        """An end falls only where a partition was made anew."""
        for one in (one for queue in self._queues.values() for one in queue):
            if one.record.correction:
                one.ends.update({n: min(end, one.ends.get(n, end)) for n, end in ends.items()})

    def released(self) -> Iterator[Record]:
        while (number := min(filter(self._may_go, self.held), default=None)) is not None:
            while self._queues[number] and self._may_go(number):
                yield self._queues[number].popleft().record

    def _may_go(self, number: int) -> bool:
        first = self._queues[number][0]
        for other in self.reached.keys() - {number} if first.record.correction else ():
            head = self._queues[other][0] if self._queues[other] else None
            if (head.offset if head else self.reached[other]) >= first.ends.get(other, math.inf):
                continue
            # Of two corrections that wait for each other, the older goes first.
            if not (head and head.record.correction and (head.time, other) > (first.time, number)):
                return False
        return True
