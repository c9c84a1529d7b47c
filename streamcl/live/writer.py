"""The one thread that changes a live learner."""

import logging
import threading
import time
from collections.abc import Callable, Mapping

from streamcl.core.state import State
from streamcl.learner.public import Learner, session_of
from streamcl.learner.session import Checked
from streamcl.live.folder import StateFolder
from streamcl.live.inbox import Inbox
from streamcl.live.monitor import Monitor
from streamcl.live.pending import Pending
from streamcl.live.records import Record, columns_of
from streamcl.live.timing import TimeBank, TurnLock

#: The most of the time that predicting for the rolling accuracy takes: while records wait, or not.
BUSY_SCORING_SHARE, IDLE_SCORING_SHARE = 0.02, 0.1
Positions = Mapping[str, int | str]
log = logging.getLogger("streamcl")


class Writer(threading.Thread):
    def __init__(
        self,
        learner: Learner,
        inbox: Inbox,
        pending: Pending,
        folder: StateFolder | None,
        checkpoint_seconds: float,
        seconds_per_sample: float | None,
    ) -> None:
        super().__init__(name="streamcl-writer", daemon=True)
        self.learner, self.session = learner, session_of(learner)
        self.inbox = inbox
        self.pending = pending
        self.folder = folder
        self.checkpoint_seconds = checkpoint_seconds
        self.seconds_per_sample = seconds_per_sample
        #: Held for every use of the learner.
        self.turn = TurnLock()
        self.monitor = Monitor()
        self.records = 0
        self.positions: dict[str, int | str] = {}
        #: Told the positions of each checkpoint, once it is durable.
        self.commit: Callable[[Positions], None] = lambda positions: None
        self.failure: BaseException | None = None
        self._learning, self._scoring = TimeBank(most_saved=1), TimeBank(most_saved=0.05, seconds=1)
        self._scoring_credited_at = time.perf_counter()
        self._saved_records = 0

    def run(self) -> None:
        try:
            self._work()
        except BaseException as error:  # The learner may be half changed, so nothing is saved.
            log.exception("learning has stopped")
            self.failure = error
        finally:
            self.inbox.close(discard=True)

    def load_state_dict(self, state: State) -> None:
        self.records = self._saved_records = state["records"]
        self.positions = dict(state["positions"])
        self.pending.load_state_dict(state["pending"])

    def _work(self) -> None:
        inbox, due = self.inbox, time.monotonic() + self.checkpoint_seconds
        while not inbox.closed or len(inbox):
            if record := inbox.peek(due - time.monotonic()):
                with self.turn:
                    self._take(record)
                inbox.done()
            if time.monotonic() >= due:
                try:
                    self._save()
                except OSError as error:  # The last checkpoint stands, and so does its position.
                    log.error("the checkpoint failed, and will be tried again: %s", error)
                    self.monitor.checkpoint_failures += 1
                due = time.monotonic() + self.checkpoint_seconds
        self._save()

    def _take(self, record: Record) -> None:
        if record.refusal:
            self._reject(record, record.refusal)
        elif whole := self._joined(record):
            self._learn(whole)
        self.records += 1
        if record.position:
            self.positions[record.position[0]] = record.position[1]

    def _joined(self, record: Record) -> Record | None:
        if record.id is None:
            return record
        if record.y is None and not self._checked(record):
            return None
        whole = self.pending.join(record)
        for half in self.pending.overflow():
            if half.y is None:
                self.monitor.unlabelled += 1
            else:
                self._reject(half, "no sample came with this label's id", "unmatched")
        return whole

    def _checked(self, record: Record) -> Checked | None:
        try:
            checked = self.session.check(*columns_of([record], self.session))
        except (TypeError, ValueError) as error:
            self._reject(record, str(error))
            return None
        self.session.settle(checked)
        return checked

    def _learn(self, record: Record) -> None:
        if not (checked := self._checked(record)):
            return
        self._score(record)
        earns = self.seconds_per_sample is None or self._learning.seconds >= 0
        started = time.perf_counter()
        self.session.commit(checked, earns)
        seconds = time.perf_counter() - started
        self._learning.add((self.seconds_per_sample or 0) - seconds)
        self.monitor.unfunded += not earns
        self.monitor.latency["learn"].observe(seconds)

    def _score(self, record: Record) -> None:
        share = BUSY_SCORING_SHARE if len(self.inbox) > 1 else IDLE_SCORING_SHARE
        now = time.perf_counter()
        self._scoring.add(share * (now - self._scoring_credited_at))
        self._scoring_credited_at = now
        if self._scoring.seconds >= 0:
            assert record.y is not None
            answer = self.learner.predict_one(record.x, task=record.task)
            self.monitor.score(self.session.built.target.score(answer, record.y))
            self._scoring.add(now - time.perf_counter())

    def _reject(self, record: Record, cause: str, reason: str = "invalid") -> None:
        self.monitor.rejected[reason] += 1
        if self.folder:
            self.folder.add_letter(record, cause)
        else:
            log.warning("a record was refused: %s", cause)

    def _save(self) -> None:
        if self.folder and self.records != self._saved_records:
            live = {
                "records": self.records,
                "positions": dict(self.positions),
                "pending": self.pending.state_dict(),
            }
            with self.turn:
                learner = self.session.snapshot()
            # Predictions go on meanwhile: they change nothing, and no other thread does.
            with self.monitor.latency["checkpoint"].time():
                self.folder.write({"learner": learner, "live": live})
            self._saved_records = self.records
            try:
                self.commit(dict(self.positions))
            except Exception as error:  # Each client has its own. The next commit covers this one.
                log.warning("the source was not told of the checkpoint: %s", error)
        self.monitor.saved_at = time.monotonic()
