"""A learner that many threads ask, while one thread changes it."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from streamcl.budget.ledger import Usage
from streamcl.learner.explain import explain, importances
from streamcl.learner.neighbours import Neighbour, neighbours
from streamcl.learner.public import Learner, session_of
from streamcl.learner.state import LearnerState
from streamcl.learner.stored import Sample, samples
from streamcl.live.batcher import PredictBatcher
from streamcl.live.classes import ClassBook, stored_counts
from streamcl.live.stats import RunnerStats
from streamcl.live.timing import FairLock
from streamcl.samples.labels import Label

#: A search gives way while a prediction has been asked for within this time.
BUSY_SECONDS = 1
#: From this many samples on, one class is a sign of trouble.
MIN_ONE_CLASS = 20
_TOTALS = "samples", "steps", "flops", "flop_budget", "rule_changes", "skipped_steps"
_ONE_CLASS = (
    "every sample has had the same label, so it answers that one with certainty; if the others' "
    "labels never come, set default_label"
)


class Answerer:
    def __init__(self, learner: Learner, name: str) -> None:
        self.learner, self.session = learner, session_of(learner)
        #: Held for every use of the learner. An update lends it out for most of its time.
        self.lock = FairLock()
        #: Taken before that one, by whatever changes the learner or needs it to stay as it is.
        self.steady = FairLock()
        self.stats, self.book = RunnerStats(name), ClassBook(self.session.state)
        #: What rollbacks have taken from each total. Prometheus's counters must never fall.
        self.undone = Counter[str]()
        self.batcher = PredictBatcher(self.session, self.lock, self.stats.latency["predict"])

    def take_over(self, state: LearnerState, book: ClassBook) -> None:
        """Another state answers from now on. The caller holds `lock`."""
        before = self._totals()
        self.session.state, self.book = state, book
        for name, total in self._totals().items():
            self.undone[name] += max(0, before[name] - total)

    def go_over_to(self, state: LearnerState, book: ClassBook) -> None:
        """As `take_over`, for a state that learns, and to which the scores so far do not belong."""
        self.take_over(state, book)
        self.session.share(self.lock)
        self.stats.restart()

    def wants_label(self, x: object, share: float, task: Label | None) -> bool:
        with self.lock:
            return self.learner.wants_label(self.batcher.watch.note(x), share, task=task)

    def neighbours(self, x: object, count: int) -> list[Neighbour]:
        with self.steady, self.lock:
            return neighbours(self.session, x, count, self._give_way)

    def explain(self, x: object, label: Label | None, task: Label | None) -> dict[Any, float]:
        with self.steady, self.lock:
            return explain(self.session, x, label, task, self._lend)

    def importances(self) -> dict[Any, float]:
        with self.steady, self.lock:
            return importances(self.session, self._give_way)

    def threshold(
        self, label: Label, precision: float | None, recall: float | None
    ) -> float | None:
        with self.lock:
            return self.learner.threshold(label, precision=precision, recall=recall)

    def interval(
        self, x: object, coverage: float, task: Label | None
    ) -> tuple[float, float] | None:
        with self.lock:
            return self.learner.predict_interval_one(x, coverage, task=task)

    @property
    def knows_one_class(self) -> bool:
        """It is then always right, as far as it is told."""
        session = self.session
        is_alone = len(session.classes) == 1 and not session.state.target.threshold_state()
        return is_alone and session.samples >= MIN_ONE_CLASS

    def samples(self) -> Iterator[Sample]:
        with self.steady:
            return samples(self.session.state)

    def example(self) -> Any:
        with self.lock:
            engine = self.session.state.engine
            return engine.inputs.example() if engine and engine.labels else None

    def classes(self) -> list[dict[str, Any]]:
        with self.lock:
            book, stored = self.book, stored_counts(self.session.state)
        return book.rows(stored)

    def status(self) -> dict[str, Any]:
        """docs/guides/live.md lists the keys."""
        with self.lock:
            usage, plan, classes = self.learner.usage, self.learner.plan, len(self.learner.classes)
            undone, standing = dict(self.undone), self.session.state.standing()
            missing = self.batcher.watch.missing_columns()
        return {
            "plan": plan,
            "warnings": [_ONE_CLASS] * self.knows_one_class,
            "encoder": standing and standing.encoder,
            "budget_unused": bool(standing and standing.is_idle),
            "forgetting_owed": (standing and standing.owed_within) or 0,
            **self._totals(usage),
            "undone": undone,
            "classes": classes,
            "stored": usage.stored_samples,
            "slots": usage.memory_slots,
            "nbytes": usage.nbytes,
            "byte_budget": usage.byte_budget,
            "unknown_questions": self.batcher.watch.unknown_questions,
            "missing_columns": missing,
            "rejected": dict(self.stats.rejected),
        }

    def _totals(self, usage: Usage | None = None) -> dict[str, int]:
        usage = usage or self.learner.usage
        frozen = sum(depth * steps for depth, steps in usage.steps_by_freeze_depth.items())
        return {name: getattr(usage, name) for name in _TOTALS} | {"frozen_blocks": frozen}

    def _lend(self, _: float) -> None:
        with self.lock.lent():
            pass

    def _give_way(self, seconds: float) -> None:
        """A request needs the interpreter too, on its way to the lock and back."""
        is_busy = time.monotonic() - self.batcher.asked_at < BUSY_SECONDS
        with self.lock.lent():
            time.sleep(2 * seconds * is_busy)
