"""Acknowledging records: only those that the learner will take, and only once they are on disk."""

import json
import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from itertools import chain

from streamcl.core.errors import InvalidValueError
from streamcl.engine.loop import Engine
from streamcl.live.pending import Pending
from streamcl.live.records import Record, rows_of, target_of
from streamcl.live.wire import TooLargeError
from streamcl.live.writer import Writer
from streamcl.samples.labels import Label, as_label
from streamcl.server.journal import Journal


class StoppedError(Exception):
    """The writer takes no more records."""


def json_key(label: Label) -> str:
    return label if isinstance(label, str) else json.dumps(label)


class Intake:
    """The learner lags behind the queue, so this keeps what has been acknowledged."""

    def __init__(self, writer: Writer, journal: Journal, max_classes: int) -> None:
        self.writer = writer
        self.journal = journal
        self.max_classes = max_classes
        self._lock = threading.Lock()
        #: The unjoined records that will be waiting once the queue is empty.
        self._pending = Pending(writer.pending.capacity)
        writer.commit, positions = journal.trim, dict(writer.positions)
        # All is reserved before any is learned, as it was when the records were acknowledged.
        for record in chain(writer.pending.unjoined.values(), journal.replay(positions)):
            if record.refusal:
                continue
            with suppress(TypeError, ValueError), self._reserving([record]):
                pass
            self._follow([record])
        for record in journal.replay(positions):
            writer.put(record)
        writer.flush()
        waiting = (held.y for held in writer.pending.unjoined.values() if held.y is not None)
        known = (
            *writer.session.classes,
            *map(as_label, writer.session.state.target.classes(waiting)),
        )
        self.labels = {json_key(label): label for label in known}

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
            engine = self.writer.session.state.engine
            with self._reserving(records):
                # The first input stays whole, since a replay must choose the same network from it.
                kept = [_shrunk(record, engine) for record in records] if engine else records
                records = self.journal.append(kept)
            self.labels = labels
            self._follow(records)
            self.writer.inbox.put(records)  # Should it have closed, the next start replays them.
            return len(records)

    def correct(self, record: Record) -> int:
        """Journalled and queued as any record is. It waits for the outcome."""
        correction = record.correction
        assert correction
        correction.check_method(self.writer.session.state)
        self.accept([replace(record, outcome=(outcome := Future[int]()))])
        count = self.writer.outcome(outcome)
        if correction.old not in (None, correction.new):
            with self._lock:
                self.labels = {k: v for k, v in self.labels.items() if v != correction.old}
        return count

    def _with_labels(self, records: Sequence[Record]) -> dict[str, Label]:
        labels, target = self.labels, self.writer.session.state.target
        given = (target_of(record, target) for record in records)
        for label in map(as_label, target.classes(y for y in given if y is not None)):
            if (key := json_key(label)) not in labels:
                labels = labels | {key: label}
            elif labels[key] != label:
                raise InvalidValueError(f"label {label!r} would be confused with {labels[key]!r}")
        if len(labels) > max(self.max_classes, len(self.labels)):
            raise TooLargeError(f"this server takes at most {self.max_classes:,} classes")
        return labels

    def _reserving(self, records: Sequence[Record]) -> AbstractContextManager[None]:
        """The session is asked about each record as the writer will see it: whole, if it can be."""
        session, waiting = self.writer.session, self._pending.unjoined
        trial = Pending(self._pending.capacity)
        for earlier in filter(None, map(waiting.get, {record.id for record in records})):
            trial.join(earlier)
        joined = [
            record if record.id is None else trial.join(record) or record for record in records
        ]
        # Labels that came before there was a network have not been given room yet.
        early = [] if session.state.engine else list(waiting.values())
        return session.reserving(rows_of(early + joined, session), self.writer.lock)

    def _follow(self, records: Sequence[Record]) -> None:
        for record in records:
            if record.correction:
                self._pending.correct(record.correction)
            elif record.id is not None:
                self._pending.join(record)
                list(self._pending.overflow())


def _shrunk(record: Record, engine: Engine) -> Record:
    return record if record.x is None else replace(record, x=engine.inputs.shrunk(record.x))
