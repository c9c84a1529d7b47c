"""The one thread that changes a live learner."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from typing import Any

from streamcl.core.errors import DivergedError
from streamcl.core.state import State
from streamcl.learner.corrections import Correction
from streamcl.learner.public import Learner, session_of
from streamcl.learner.session import Checked
from streamcl.live.batcher import PredictBatcher
from streamcl.live.folder import StateFolder
from streamcl.live.inbox import Inbox
from streamcl.live.pending import Pending
from streamcl.live.records import Record, rows_of
from streamcl.live.source import Positions, log
from streamcl.live.stats import RunnerStats
from streamcl.live.timing import FairLock, TimeBank


class Writer(threading.Thread):
    def __init__(
        self,
        learner: Learner,
        inbox: Inbox,
        pending: Pending,
        folder: StateFolder | None,
        checkpoint_seconds: float,
        seconds_per_sample: float | None,
        name: str,
    ) -> None:
        super().__init__(name="streamcl-writer", daemon=True)
        self.learner, self.session = learner, session_of(learner)
        self.inbox = inbox
        self.pending = pending
        self.folder = folder
        self.checkpoint_seconds = checkpoint_seconds
        self.seconds_per_sample = seconds_per_sample
        #: Held for every use of the learner. An update lends it out for most of its time.
        self.lock = FairLock()
        self.stats = RunnerStats(name)
        self.batcher = PredictBatcher(self.session, self.lock, self.stats.latency["predict"])
        self.records = 0
        self.positions: dict[str, int | str] = {}
        #: Told the positions of each checkpoint, once it is durable.
        self.commit: Callable[[Positions], None] = lambda positions: None
        self.failure: BaseException | None = None
        self._learning = TimeBank(max_saved=1)
        self._unerased: list[Correction] = []
        self._saved_records = 0

    def start(self) -> None:
        self.session.share(self.lock)
        super().start()

    def run(self) -> None:
        try:
            self._work()
        except BaseException as error:  # The learner may be half changed, so nothing is saved.
            log.exception("learning has stopped")
            self.failure = error
        finally:
            self.inbox.close(discard=True)
            with self.lock:
                self.session.share(None)

    def put(self, record: Record, timeout: float | None = None) -> None:
        if not self.inbox.put([record], timeout):
            self.raise_failure()
            raise RuntimeError("the runner is closed")

    def flush(self) -> None:
        self.inbox.wait_until_empty()
        self.raise_failure()

    def raise_failure(self) -> None:
        if failure := self.failure:
            kind = OSError if isinstance(failure, OSError) else RuntimeError
            raise kind(f"learning has stopped: {failure}") from failure

    def outcome(self, future: "Future[int]") -> int:
        """Wait for a correction that was queued."""
        while not wait([future], timeout=0.1).done:
            if not (self.is_alive() or future.done()):
                raise RuntimeError(f"learning has stopped: {self.failure}")
        return future.result()

    def load_state_dict(self, state: State) -> None:
        self.records = self._saved_records = state["records"]
        self.positions = dict(state["positions"])
        self.pending.load_state_dict(state["pending"])

    def _work(self) -> None:
        inbox, due = self.inbox, time.monotonic() + self.checkpoint_seconds
        while not inbox.closed or len(inbox):
            if record := inbox.peek(due - time.monotonic()):
                with self.lock:
                    self._take(record)
                inbox.done()
            if time.monotonic() >= due:
                try:
                    self._save()
                except OSError as error:  # The last checkpoint stands, and so does its position.
                    log.error("the checkpoint failed, and will be tried again: %s", error)
                    self.stats.checkpoint_failures += 1
                due = time.monotonic() + self.checkpoint_seconds
        self._save()

    def _take(self, record: Record) -> None:
        if record.refusal:
            self._reject(record, record.refusal)
        elif record.correction:
            self._correct(record, record.correction)
        elif whole := self._joined(record):
            self._learn(whole)
        self.records += 1
        if record.position:
            self.positions[record.position[0]] = record.position[1]

    def _correct(self, record: Record, correction: Correction) -> None:
        outcome = record.outcome or Future()
        try:
            count = correction.apply(self.session.state)
        except (TypeError, ValueError) as error:
            if not record.outcome:
                self._reject(record, str(error))
            outcome.set_exception(error)
            return
        self.pending.correct(correction)
        if correction.action == "forget":
            self._unerased.append(correction)
            with suppress(OSError):  # The next checkpoint tries again.
                self._erase_letters()
        outcome.set_result(count)

    def _erase_letters(self) -> None:
        while self._unerased:
            if self.folder:
                self.folder.dead_letters.erase(self._unerased[0])
            del self._unerased[0]

    def _joined(self, record: Record) -> Record | None:
        if record.id is None:
            return record
        if record.y is None:
            if not self._checked(record):
                return None
            earlier = self.pending.unjoined.get(record.id)
            if not (earlier and earlier.answer):  # A retry keeps the first.
                asked_at = None if earlier else self.session.samples
                record = replace(record, answer=(self._answer(record),), asked_at=asked_at)
        whole = self.pending.join(record)
        for held in self.pending.overflow():
            if held.y is None:
                self.stats.unlabelled += 1
            else:
                self._reject(held, "no sample came with this label's id", "unmatched")
        return whole

    def _checked(self, record: Record) -> Checked | None:
        try:
            checked = self.session.check(rows_of([record], self.session))
        except (TypeError, ValueError) as error:
            self._reject(record, str(error))
            return None
        self.session.settle(checked)
        return checked

    def _learn(self, record: Record) -> None:
        if not (checked := self._checked(record)):
            return
        self._score(record)
        self._follow_horizon(record)
        earns = self.seconds_per_sample is None or self._learning.seconds >= 0
        started = time.perf_counter()
        self.session.commit(checked, earns)
        seconds = time.perf_counter() - started
        self._learning.add((self.seconds_per_sample or 0) - seconds)
        self.stats.unfunded += not earns
        self.stats.took("learn", seconds)
        self.stats.latency["learn"].observe(seconds)

    def _follow_horizon(self, record: Record) -> None:
        """A sample that waited for its label shows it. For any other, the learner's own holds."""
        waited = None if record.asked_at is None else self.session.samples - record.asked_at + 1
        if horizon := waited or self.learner.horizon:
            self.session.follow(horizon)
            self.stats.horizon = horizon

    def _score(self, record: Record) -> None:
        """A label that came late is held against the answer that its sample got on arrival."""
        target, score = self.session.state.target, 0.0
        if weight := 1 if record.answer else self.stats.draw_weight(len(self.inbox) > 1):
            (answer,) = record.answer or (self._answer(record),)
            score = target.score(answer, record.y)
        self.stats.note(score, weight, target.metric)

    def _answer(self, record: Record) -> Any:
        started = time.perf_counter()
        try:
            return self.learner.predict_one(record.x, task=record.task)
        except DivergedError:  # Learning says so itself, if it lasts.
            return None
        finally:
            self.stats.took("score", time.perf_counter() - started)

    def _reject(self, record: Record, cause: str, reason: str = "invalid") -> None:
        self.stats.rejected[reason] += 1
        if not self.folder:
            log.warning("a record was refused: %s", cause)
            return
        try:
            self.folder.dead_letters.add(record, cause)
        except OSError as error:
            self.stats.lost_letters += 1
            log.error("a record was refused (%s), and its dead letter is lost: %s", cause, error)

    def _save(self) -> None:
        self._erase_letters()
        if self.folder and self.records != self._saved_records:
            live = {
                "records": self.records,
                "positions": dict(self.positions),
                "pending": self.pending.state_dict(),
            }
            with self.lock:
                learner = self.session.state.snapshot()
            # Predictions go on meanwhile: they change nothing, and no other thread does.
            with self.stats.latency["checkpoint"].time():
                self.folder.write({"learner": learner, "live": live})
            self._saved_records = self.records
            try:
                self.commit(dict(self.positions))
            except Exception as error:  # Each client has its own. The next commit covers this one.
                log.warning("the source was not told of the checkpoint: %s", error)
        self.stats.saved_at = time.monotonic()
