"""The one thread that changes a live learner."""

import heapq
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

from streamcl.core.errors import DivergedError
from streamcl.core.host import default_torch_modes
from streamcl.learner.corrections import Correction
from streamcl.learner.public import Learner
from streamcl.learner.session import FORESEEN, Checked
from streamcl.live.answerer import Answerer
from streamcl.live.crew import Crew
from streamcl.live.defaults import Defaults, correction_for, receipt_for
from streamcl.live.inbox import Inbox
from streamcl.live.journal import Journal
from streamcl.live.keeper import Keeper, Progress
from streamcl.live.records import Record, rows_of, shrunk
from streamcl.live.snapshots import Erasure
from streamcl.live.source import log
from streamcl.live.timing import SparseLog, TimeBank
from streamcl.samples.keys import unpacked_key

#: A sample that waits keeps the probabilities of this many labels. The others share what is left.
KEPT_PROBABILITIES = 5
MIN_PROBABILITY = 1e-6
#: After this long, the other writers of its crew get a turn.
TURN_SECONDS = 0.02
#: It warns once so many samples, and this share of them, were given up with no label.
MIN_UNLABELLED, UNLABELLED_SHARE = 10, 0.1


class Writer(Answerer):
    def __init__(
        self,
        learner: Learner,
        inbox: Inbox,
        progress: Progress,
        seconds_per_sample: float | None,
        name: str,
    ) -> None:
        super().__init__(learner, name)
        self.ended = threading.Event()
        self.inbox, self.progress, self.pending = inbox, progress, progress.pending
        self.seconds_per_sample = seconds_per_sample
        #: None without a state folder.
        self.keeper: Keeper | None = None
        self.defaults: Defaults | None = None
        self.failure: BaseException | None = None
        self.on_end: Callable[[], None] = lambda: None
        #: Set where all that it holds is about to be erased.
        self.is_abandoned = False
        #: How many of the queue's first records have been encoded ahead.
        self._foreseen = 0
        self._learning = TimeBank(max_saved=1)
        self._refusals = SparseLog(logging.WARNING, "a record was refused")
        self._losses = SparseLog(logging.ERROR, "a dead letter is lost")

    def give_defaults(self, label: Any, seconds: float | None) -> None:
        self.defaults = Defaults(label, seconds, self.pending, self._refusals)

    def start(self, crew: Crew) -> None:
        self.session.share(self.lock)
        self.inbox.wake = partial(crew.wake, self)
        crew.add(self)

    def take_turn(self) -> float | None:
        try:
            if (seconds := self._work()) is not None:
                return seconds
        except BaseException as error:  # The learner may be half changed, so nothing is saved.
            log.exception("learning has stopped")
            self.failure = error
        self.inbox.close(discard=True)
        self.inbox.wake = lambda: None
        self._refusals.flush()
        self._losses.flush()
        with self.lock:
            self.session.share(None)
        self.ended.set()
        self.on_end()
        return None

    def command(self, command: Callable[[], Any]) -> Any:
        """Have the writer do it, after all that is queued."""
        if not self.inbox.put([Record(command=command, outcome=(outcome := Future[Any]()))]):
            self.raise_closed()
        return self.outcome(outcome)

    def put(self, record: Record) -> None:
        """It waits while the queue is full."""
        self.inbox.wait_for_room(None)
        if not self.inbox.put([record]):
            self.raise_closed()

    def journalled(
        self, records: Sequence[Record], checked: AbstractContextManager[None] | None = None
    ) -> list[Record]:
        """As they are to be queued.

        Records that are `checked` while they are written will be acknowledged, and so are on the
        disk when it returns. Others are refused only once their turn comes, and synced later.
        """
        assert self.keeper
        journal, kept = self.keeper.folder.journal, [shrunk(r, self.session) for r in records]
        if not checked:
            return list(map(journal.append_quickly, kept))
        with checked:
            return journal.append(kept)

    def catch_up(self, journal: Journal) -> None:
        """Learn all that was journalled after the checkpoint."""
        for record in journal.replay(dict(self.progress.positions)):
            self.put(record)
        self.flush()

    def flush(self) -> None:
        self.inbox.wait_until_empty()
        self.raise_failure()

    def raise_failure(self) -> None:
        if failure := self.failure:
            kind = OSError if isinstance(failure, OSError) else RuntimeError
            raise kind(f"learning has stopped: {failure}") from failure

    def raise_closed(self) -> None:
        self.raise_failure()
        raise RuntimeError("the runner is closed")

    def outcome(self, future: "Future[Any]") -> Any:
        """Wait for a correction or a command that was queued."""
        while not wait([future], timeout=0.1).done:
            if self.ended.is_set() and not future.done():
                raise RuntimeError(f"learning has stopped: {self.failure}")
        return future.result()

    def status(self) -> dict[str, Any]:
        stats, source = self.stats, self.stats.source
        queued = len(self.inbox)  # First, so that with none queued all the rest is current.
        status = super().status()
        snapshots = self.keeper.folder.snapshots.listed() if self.keeper else []
        return status | {
            "warnings": [*status["warnings"], *self._warnings()],
            "running": not (self.ended.is_set() or self.failure),
            "has_candidate": bool(self.progress.candidate),
            "records": self.progress.records,
            "queued": queued,
            "queue_size": self.inbox.capacity,
            "pending": len(self.pending),
            "horizon": stats.horizon or self.learner.horizon,
            "unlabelled": stats.unlabelled,
            "defaulted": stats.defaulted,
            "unfunded": stats.unfunded,
            **dict.fromkeys(("accuracy", "mean_error")),
            self.session.state.target.metric: None if self.knows_one_class else stats.mean_score,
            **stats.ranking.scores(status["classes"]),
            "scored": stats.scored,
            "alarm": stats.alarm.status(status["samples"], self.session.classes, snapshots),
            "drift_alarms": stats.drift_alarms,
            "lost_letters": stats.lost_letters,
            "missed": source.missed if source else 0,
            "connected": source and source.is_connected,
            "gaps": source.gaps if source else 0,
            "checkpoint_age": time.monotonic() - stats.saved_at if self.keeper else None,
            "checkpoint_failures": stats.checkpoint_failures,
        }

    def problem(self) -> str | None:
        """What most needs a look, for a list of learners."""
        if self.failure:
            return f"learning has stopped: {self.failure}"
        if self.stats.alarm.status(self.session.samples, [], []):
            return "its errors have suddenly risen"
        return "it knows only one class" if self.knows_one_class else None

    def _warnings(self) -> list[str]:
        lost = self.stats.unlabelled
        if lost < max(MIN_UNLABELLED, UNLABELLED_SHARE * (lost + self.stats.history.samples)):
            return []
        return [
            f"{lost:,} samples were given up with no label, so the rest may not stand for the "
            "stream; set default_label, or raise max_pending"
        ]

    def _work(self) -> float | None:
        """As `take_turn`."""
        inbox, keeper, defaults = self.inbox, self.keeper, self.defaults
        end = time.monotonic() + TURN_SECONDS
        while not self.is_abandoned and (not inbox.closed or len(inbox)):
            if defaults:
                defaults.queue_those_due()
            if record := inbox.peek():
                with self.steady:
                    self._foresee()
                    (self._obey if record.command or record.correction else self._take)(record)
                inbox.done()
            if keeper and keeper.seconds_until_due() <= 0:
                with self.steady:
                    keeper.do_what_is_due()
            if not record or time.monotonic() > end:
                return self._between_turns()
        if keeper and not self.is_abandoned:
            with self.steady:
                keeper.save()
        return None

    def _between_turns(self) -> float:
        if (candidate := self.progress.candidate) and candidate.is_behind:
            with self.steady:
                candidate.catch_up(self.session.state)
            return 0
        if len(self.inbox) or self.inbox.closed:
            return 0
        return min(
            (own.seconds_until_due() for own in (self.keeper, self.defaults) if own), default=60
        )

    def _foresee(self) -> None:
        """Have the samples that wait in the queue encoded together."""
        self._foreseen, engine = max(0, self._foreseen - 1), self.session.state.engine
        if self._foreseen or len(self.inbox) < 2 or self.seconds_per_sample is not None:
            return
        if not (engine and engine.schedule.foresees):
            return
        inputs = []
        for record in self.inbox.records(FORESEEN):
            if record.command or record.correction:  # It may change the encoder.
                break
            self._foreseen += 1
            with suppress(TypeError, ValueError):  # Its own turn refuses it.
                if record.x is not None and record.weight != 0:
                    inputs.append(self.session.read(record.x, asked=False))
        with self.lock, default_torch_modes():
            engine.schedule.foresee(inputs)

    def _take(self, record: Record) -> None:
        with self.lock:
            if record.refusal:
                self._reject(record, record.refusal)
            elif (receipt := self.pending.receipt(record)) is not None:
                self._replace_default(record, receipt)
            elif whole := self._joined(record):
                self._learn(whole)
            if record.is_default and self.defaults:
                self.defaults.queued = max(0, self.defaults.queued - 1)
            self._pass(record)

    def _replace_default(self, late: Record, receipt: int) -> None:
        correction = correction_for(late, receipt, self.session.state)
        try:
            rows_of([late], self.session)
            if not (correction and self._apply_to_both(correction)):
                cause = "its sample had the default label, and is no longer stored"
                self._reject(late, cause, "unmatched")
        except (TypeError, ValueError) as error:
            self._reject(late, str(error))

    def _pass(self, record: Record) -> None:
        self.progress.records += 1
        self.progress.positions.update(filter(None, (record.position, record.origin)))

    def _obey(self, record: Record) -> None:
        outcome = record.outcome or Future()
        try:
            outcome.set_result(record.command() if record.command else self._correct(record))
        except (TypeError, ValueError, OSError) as error:
            if not record.outcome:
                self._reject(record, str(error))
            outcome.set_exception(error)

    def _correct(self, record: Record) -> int:
        correction, keeper = record.correction, self.keeper
        assert correction
        with self.lock:
            self._pass(record)
            count = (self._forget if correction.action == "forget" else self._apply)(correction)
        # A broker would bring its records again after the journal's, and so undo a direct call.
        if keeper and record.outcome and self.stats.source:
            keeper.save()
        elif keeper and keeper.seconds_until_due() <= 0:
            keeper.do_what_is_due()
        return count

    def _apply(self, correction: Correction) -> int:
        rows_of([Record(correction=correction)], self.session)
        count = self._apply_to_both(correction)
        return count + sum(map(self._learn, self.pending.correct(correction)))

    def _apply_to_both(self, correction: Correction) -> int:
        count = self.book.apply(correction, self.session.state)
        if candidate := self.progress.candidate:
            with self.lock.lent():
                candidate.correct(correction, self.session.state)
        return count

    def _forget(self, correction: Correction) -> int:
        """In a snapshot, a class's samples may still have the labels that they were first given."""
        engine, label, keys = self.session.state.engine, correction.old, correction.keys
        lineage = frozenset(() if label is None else self.book.lineages.of(label))
        before = engine.memory.keys() if engine and lineage else set()
        count = self._apply(correction)
        gone = map(unpacked_key, before - engine.memory.keys() if engine and before else ())
        if self.keeper:
            keys += tuple(key for key in gone if key is not None)
            living = frozenset().union(*map(self.book.lineages.of, self.session.classes))
            self.keeper.note_forgotten(correction, Erasure(keys, label, lineage, living))
        return count

    def _joined(self, record: Record) -> Record | None:
        if record.id is None:
            return record
        if record.y is None:
            if not self._checked(record):
                return None
            earlier = self.pending.unjoined.get(str(record.id))
            if not (earlier and earlier.answer):  # A retry keeps the first.
                self.batcher.watch.note(record.x)
                asked_at = None if earlier else self.session.samples
                record = replace(
                    record, answer=self._answer(record, KEPT_PROBABILITIES), asked_at=asked_at
                )
            record = replace(record, since=self.defaults.now if self.defaults else None)
        whole = self.pending.join(record)
        for held in self.pending.overflow():
            if held.y is None and self.defaults:  # It would be lost before its time.
                self._learn(replace(held, y=self.defaults.label, is_default=True))
            elif held.y is None:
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

    def _learn(self, record: Record) -> bool:
        if not ((checked := self._checked(record)) and (engine := checked.state.engine)):
            return False
        if record.weight == 0:
            return False
        self._score(record, len(self.inbox) > 1 and not engine.schedule.reuses_predictions)
        self._follow_horizon(record)
        if candidate := self.progress.candidate:
            answer = self._answer(record, 1)[0]
            with self.lock.lent():
                if self.stats.horizon:
                    candidate.session.follow(self.stats.horizon)
                candidate.compare(record, answer)
                candidate.learn(record)
        earns = self.seconds_per_sample is None or self._learning.seconds >= 0
        started, changes = time.perf_counter(), engine.ledger.counts["rule_changes"]
        self.session.commit(checked, earns)
        seconds = time.perf_counter() - started
        self._learning.add((self.seconds_per_sample or 0) - seconds)
        self.stats.unfunded += not earns
        if record.is_default:
            self.pending.note_default(record, receipt_for(record, self.session.state))
            self.stats.defaulted += 1
        self.stats.took("learn", seconds)
        self.stats.latency["learn"].observe(seconds)
        if engine.ledger.counts["rule_changes"] > changes:
            self.stats.history.mark("change of rule")
        if self.stats.alarm.follow(self.session.state):
            self.stats.history.mark("alarm")
        return True

    def _follow_horizon(self, record: Record) -> None:
        """A sample that waited for its label shows it. For any other, the learner's own holds."""
        waited = None if record.asked_at is None else self.session.samples - record.asked_at + 1
        # One that has waited through a rollback shows nothing.
        if horizon := max(0, waited or 0) or self.learner.horizon:
            self.session.follow(horizon)
            self.stats.horizon = horizon

    def _score(self, record: Record, busy: bool) -> None:
        """A label that came late is held against the answer that its sample got on arrival."""
        target, score, answer, loss = self.session.state.target, 0.0, None, None
        if weight := 1 if record.answer else self.stats.draw_weight(busy):
            answer, *shares = record.answer or self._answer(record, None)
            score, loss = target.score(answer, record.y), self._log_loss(shares, record.y)
            if loss is not None and self.stats.alarm.note(record.y, answer, self.session.samples):
                self.stats.history.mark("alarm")
            if len(shares) == 2:
                self.stats.ranking.note(self.session.classes, shares, record.y, weight)
        self.stats.note(score, weight, target.metric)
        self.stats.history.note(score, loss, weight)
        if target.has_labels():
            self.book.note(record.y, answer, weight)

    def _log_loss(self, shares: list[Any], truth: Any) -> float | None:
        if not shares or isinstance(truth, tuple):
            return None
        others = len(self.session.classes) - len(shares)
        left = (1 - sum(share for _, share in shares)) / others if others > 0 else 0
        chance = sum(share for label, share in shares if label == truth) or left
        return -math.log(min(max(chance, MIN_PROBABILITY), 1))

    def _answer(self, record: Record, most: int | None) -> tuple[Any, ...]:
        started = time.perf_counter()
        try:
            value, shares = self.session.answer_in_full(record.x, record.task, asked=False)
        except DivergedError:  # Learning says so itself, if it lasts.
            return (None,)
        finally:
            self.stats.took("score", time.perf_counter() - started)
        return value, *(
            heapq.nlargest(most, shares.items(), itemgetter(1)) if most else shares.items()
        )

    def _reject(self, record: Record, cause: str, reason: str = "invalid") -> None:
        self.stats.rejected[reason] += 1
        self._refusals.note(cause)
        if not self.keeper:
            return
        try:
            self.keeper.folder.dead_letters.add(record, cause)
        except OSError as error:
            self.stats.lost_letters += 1
            self._losses.note(f"{error}. It was refused, since {cause}")
