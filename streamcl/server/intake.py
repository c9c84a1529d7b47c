"""Acknowledging records: only those that the learner will take, and only once they are on disk."""

import json
import queue
import threading
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from streamcl.core.images import Shape
from streamcl.core.labels import Label
from streamcl.learner import Learner, become, checked, is_settled, settled
from streamcl.live.records import Record, kind_of
from streamcl.live.runner import Runner
from streamcl.live.wire import TooLargeError
from streamcl.server.journal import Journal


class StoppedError(Exception):
    """The writer takes no more records."""


def json_key(label: Label) -> str:
    return label if isinstance(label, str) else json.dumps(label)


class Intake:
    """The learner lags behind the queue, so this keeps what has been promised to clients."""

    def __init__(self, runner: Runner, journal: Journal, max_classes: int) -> None:
        self.writer = writer = runner._writer
        self.journal = journal
        self.max_classes = max_classes
        self._lock = threading.Lock()
        writer.commit = journal.trim
        for record in journal.replay(dict(writer.positions)):
            runner._put(record)
        runner.flush()
        waiting = list(writer.pending.halves.values())
        labels = [*runner.learner.classes, *(half.y for half in waiting if half.y is not None)]
        self.labels = {json_key(label): label for label in labels}
        self._shape = Shape(1, 1, 1)
        for half in waiting:
            if isinstance(half.x, np.ndarray) and half.x.ndim == 3:
                self._shape = self._shape.covering(Shape(*half.x.shape))

    def check_open(self) -> None:
        if self.writer.inbox.closed:
            raise StoppedError("learning has stopped; see the server's log")
        if self.writer.inbox.is_full:
            raise queue.Full("the queue is full; try again")

    def accept(self, records: Sequence[Record]) -> int:
        """All or none. Returns how many were new, and not retries."""
        with self._lock:
            if not (records := self.journal.unseen(records)):
                return 0
            self.check_open()
            labels = self._with_labels(records)
            learner, shape = self._check_fit(records, labels)
            records = self.journal.append([self._reduced(record) for record in records])
            if learner is not self.writer.learner:
                with self.writer.turn:
                    become(self.writer.learner, learner)
            self.labels, self._shape = labels, shape
            self.writer.inbox.put(records)  # Should it have closed, the next start replays them.
            return len(records)

    def _with_labels(self, records: Sequence[Record]) -> dict[str, Label]:
        labels = self.labels
        for label in (record.y for record in records if record.y is not None):
            if (key := json_key(label)) not in labels:
                labels = labels | {key: label}
            elif labels[key] != label:
                raise ValueError(f"label {label!r} would be confused with {labels[key]!r}")
        if len(labels) > max(self.max_classes, len(self.labels)):
            raise TooLargeError(f"this server takes at most {self.max_classes:,} classes")
        return labels

    def _check_fit(
        self, records: Sequence[Record], labels: dict[str, Label]
    ) -> tuple[Learner, Shape]:
        """The learner that would take these, and the slots that it would then need."""
        learner, shape = self.writer.learner, self._shape
        samples = [record.x for record in records if record.x is not None]
        if not (samples or is_settled(learner)):
            return learner, shape
        first = samples[0] if samples else None
        learner, state = settled(
            learner if first is None else self.writer.learner_for(first), first
        )
        for x in samples:
            shape = shape.covering(state.shape_of(checked(learner, x)))
        if labels is not self.labels or shape != self._shape:
            with self.writer.turn:
                state.check_room(state.demand([shape], list(labels.values())))
        return learner, shape

    def _reduced(self, record: Record) -> Record:
        """The journal need not hold more pixels than the network takes."""
        learner, x = self.writer.learner, record.x
        if not (isinstance(x, np.ndarray) and kind_of(x) == "images" and is_settled(learner)):
            return record
        return replace(record, x=settled(learner, x)[1].network.reduced(x))
