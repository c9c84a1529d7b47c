"""A learner that many threads ask, while one thread changes it."""

import time
from typing import Any

from streamcl.learner.neighbours import Neighbour, neighbours
from streamcl.learner.public import Learner, session_of
from streamcl.live.batcher import PredictBatcher
from streamcl.live.classes import ClassBook, stored_counts
from streamcl.live.stats import RunnerStats
from streamcl.live.timing import FairLock
from streamcl.samples.labels import Label

#: A search gives way while a prediction has been asked for within this time.
BUSY_SECONDS = 1


class Answerer:
    def __init__(self, learner: Learner, name: str) -> None:
        self.learner, self.session = learner, session_of(learner)
        #: Held for every use of the learner. An update lends it out for most of its time.
        self.lock = FairLock()
        #: Taken before that one, by whatever changes the learner or needs it to stay as it is.
        self.steady = FairLock()
        self.stats, self.book = RunnerStats(name), ClassBook(self.session.state)
        self.batcher = PredictBatcher(self.session, self.lock, self.stats.latency["predict"])

    def wants_label(self, x: object, share: float, task: Label | None) -> bool:
        with self.lock:
            return self.learner.wants_label(x, share, task=task)

    def neighbours(self, x: object, count: int) -> list[Neighbour]:
        with self.steady, self.lock:
            return neighbours(self.session, x, count, self._give_way)

    def classes(self) -> list[dict[str, Any]]:
        with self.lock:
            book, stored = self.book, stored_counts(self.session.state)
        return book.rows(stored)

    def status(self) -> dict[str, Any]:
        """docs/guides/live.md lists the keys."""
        with self.lock:
            usage, plan, classes = self.learner.usage, self.learner.plan, len(self.learner.classes)
        return {
            "plan": plan,
            "samples": usage.samples,
            "steps": usage.steps,
            "frozen_blocks": sum(d * n for d, n in usage.steps_by_freeze_depth.items()),
            "classes": classes,
            "flops": usage.flops,
            "flop_budget": usage.flop_budget,
            "nbytes": usage.nbytes,
            "byte_budget": usage.byte_budget,
            "rule_changes": usage.rule_changes,
            "skipped_steps": usage.skipped_steps,
            "rejected": dict(self.stats.rejected),
        }

    def _give_way(self, seconds: float) -> None:
        """A request needs the interpreter too, on its way to the lock and back."""
        is_busy = time.monotonic() - self.batcher.asked_at < BUSY_SECONDS
        with self.lock.lent():
            time.sleep(2 * seconds * is_busy)
