"""Acknowledging records: only those that the learner will take, and only once they are on disk."""

import json
import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from streamcl.core.errors import InvalidValueError
from streamcl.live import trying
from streamcl.live.pending import Pending
from streamcl.live.records import Record, rows_of, target_of
from streamcl.live.snapshots import REQUESTED
from streamcl.live.wire import TooLargeError
from streamcl.live.writer import Writer
from streamcl.samples.labels import Label, as_label


class StoppedError(Exception):
    """The writer takes no more records."""


def json_key(label: Label) -> str:
    return label if isinstance(label, str) else json.dumps(label)


class Intake:
    """The learner lags behind the queue, so this keeps what has been acknowledged."""

    def __init__(self, writer: Writer, max_classes: int) -> None:
        assert writer.keeper
        self.writer, self.keeper, self.max_classes = writer, writer.keeper, max_classes
        self.journal = journal = writer.keeper.folder.journal
        self._lock = threading.Lock()
        #: The unjoined records that will be waiting once the queue is empty.
        self._pending, positions = writer.pending.copy(), dict(writer.progress.positions)
        # All is reserved before any is learned, as it was when the records were acknowledged.
        self._reserve(writer.pending.unjoined.values())
        for record in journal.replay(positions):
            if not record.refusal:
                self._reserve([record])
                self._follow([record])
        writer.catch_up(journal)
        #: By their spelling in JSON: those that are known or on their way, and perhaps some others.
        self.labels: dict[str, Label] = {}
        self._recount()
        if writer.defaults:
            writer.defaults.offer = self._offer

    def check_open(self) -> None:
        self._check_running()
        self.check_room()

    def check_room(self) -> None:
        if self.writer.inbox.is_full:
            raise queue.Full("the queue is full; try again")

    def accept(self, records: Sequence[Record]) -> int:
        """All or none. Returns how many were new, and not retries."""
        with self._lock:
            if not (records := self.journal.unseen(records)):
                return 0
            self.check_open()
            self._queue(records)
            return len(records)

    def correct(self, record: Record) -> int:
        """Journalled and queued as any record is. It waits for the outcome."""
        correction = record.correction
        assert correction
        correction.check_method(self.writer.session.state)
        self.accept([replace(record, outcome=(outcome := Future[int]()))])
        return self.writer.outcome(outcome)

    def snapshot(self) -> str:
        self._check_running()
        return self.writer.command(partial(self.keeper.snapshot, REQUESTED))

    def rollback(self, name: str) -> str:
        self.keeper.folder.snapshots.require(name)
        return self._exchange(partial(self.keeper.rollback, name))

    def promote(self) -> str:
        trying.wait_for_stored(self.writer)
        return self._exchange(partial(trying.promote, self.writer))

    def _exchange(self, command: Callable[[], Any]) -> str:
        """Records wait meanwhile, since they would be checked against the wrong learner."""
        with self._lock:
            self._check_running()
            before = self.writer.command(command)
            self.writer.session.reserved = None
            self._reserve(self._pending.unjoined.values())
            self._recount()
        return before

    def _check_running(self) -> None:
        if self.writer.inbox.closed:
            raise StoppedError("learning has stopped; see the server's log")

    def _queue(self, records: Sequence[Record]) -> None:
        try:
            labels, records = self._journalled(records)
        except ValueError:  # Labels that came to nothing may be taking its room.
            self._recount()
            labels, records = self._journalled(records)
        self.labels = labels
        self._follow(records)
        self.writer.inbox.put(records)  # Should it have closed, the next start replays them.

    def _offer(self, records: list[Record]) -> bool:
        """For the writer, which must wait for nobody."""
        if self.writer.inbox.closed or not self._lock.acquire(blocking=False):
            return False
        try:
            self._queue(records)
        finally:
            self._lock.release()
        return True

    def _journalled(self, records: Sequence[Record]) -> tuple[dict[str, Label], list[Record]]:
        return self._with_labels(records), self.writer.journalled(records, self._reserving(records))

    def _recount(self) -> None:
        """Just the labels that the learner has, or that a record still on its way may bring."""
        writer, session = self.writer, self.writer.session
        with writer.lock:
            target = session.state.target
            coming = (
                target_of(r, target)
                for r in (*writer.inbox.records(), *writer.pending.unjoined.values())
            )
            labels = [*session.classes, *target.classes(y for y in coming if y is not None)]
            self.labels = {json_key(label): label for label in labels}
            if reserved := session.reserved:
                gone = set(target.classes(reserved.labels)).difference(labels)
                session.reserved = replace(reserved, labels=reserved.labels - gone)

    def _reserve(self, records: Iterable[Record]) -> None:
        for record in records:
            with suppress(TypeError, ValueError), self._reserving([record]):
                pass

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
        for earlier in filter(
            None, map(waiting.get, {str(r.id) for r in records if r.id is not None})
        ):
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
