"""Another learner beside the live one. It gets the same records, and is compared in pairs."""

import math
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np

from streamcl.budget.spec import BudgetLike
from streamcl.core.errors import InvalidValueError, StreamclError
from streamcl.core.state import State
from streamcl.learner.corrections import Correction
from streamcl.learner.public import Learner
from streamcl.learner.refit import Refit
from streamcl.learner.session import Session
from streamcl.learner.state import LearnerState, restore
from streamcl.live.classes import marks_of
from streamcl.live.records import Record, rows_of
from streamcl.live.source import log
from streamcl.samples.keys import packed_key

#: The comparison is over the newest pairs, up to so many. Its interval is one of 99%.
MAX_PAIRS, STANDARD_ERRORS = 2000, 2.576
#: It is no worse if its interval ends above this loss: in accuracy, or as a share of the error.
MARGIN = 0.02
#: One call teaches stored samples for about this long.
SLICE_SECONDS = 0.05


class NoCandidateError(InvalidValueError):
    def __str__(self) -> str:
        return "there is no candidate"


class NotReadyError(InvalidValueError):
    """The candidate cannot be promoted yet."""


class Candidate:
    """Only the writer uses it, and nobody is answered by it."""

    def __init__(self, refit: Refit, owed: np.ndarray, lacking: int) -> None:
        self.refit, self.session = refit, refit.session
        #: The marks of the live learner's stored samples that it has yet to be taught.
        self.owed = owed
        #: The live learner's samples that it has not had, with those that it is owed.
        self.lacking, self.compared = lacking, 0
        #: The live learner's score and its own, on samples that neither had learned.
        self.pairs = deque[tuple[float, float]](maxlen=MAX_PAIRS)
        self.problem: str | None = None
        self._at_once = 1

    @staticmethod
    def refit_for(
        live: LearnerState, backbone: Any, budget: BudgetLike, settings: Mapping[str, Any] | None
    ) -> Refit:
        """It may download a model, so it is made before the writer gets it."""
        if not live.engine:
            raise InvalidValueError(
                "the learner has learned nothing yet, so there is nothing to try"
            )
        if not isinstance(backbone, str | None) or not (backbone or live.config.backbone):
            raise InvalidValueError(
                "a candidate's backbone must have a name, to be kept in a checkpoint"
            )
        return Refit.of(live, backbone, budget, settings)

    @classmethod
    def beside(cls, live: Session, refit: Refit) -> Self:
        marks = np.unique(marks_of(live.state))[: None if refit.teaches else 0]
        return cls(refit, np.random.default_rng(0).permutation(marks), live.samples)

    @property
    def is_behind(self) -> bool:
        return bool(len(self.owed)) and not self.problem

    def catch_up(self, live: LearnerState) -> None:
        """From the live memory as it is now, and so with every correction since the start."""
        assert live.engine
        started, some = time.perf_counter(), self.owed[: self._at_once]
        for store, slots in live.engine.memory.places():
            for slot in slots[np.isin(store.marks()[slots], some)].tolist():
                self.lacking -= self._tried(self.refit.teach, live, store, slot)
        self.owed, is_quick = self.owed[len(some) :], time.perf_counter() - started < SLICE_SECONDS
        self._at_once = 2 * self._at_once if is_quick else max(1, self._at_once // 2)

    def compare(self, record: Record, live_answer: Any) -> None:
        """Before either learns it."""

        def note() -> bool:
            own = self.session.answer_one(record.x, record.task, None, asked=False)
            score = self.session.state.target.stream_score
            self.pairs.append((score(live_answer, record.y), score(own, record.y)))
            return True

        self.compared += bool(self.session.samples and not len(self.owed) and self._tried(note))

    def learn(self, record: Record) -> None:
        def commit() -> bool:
            self.session.commit(self.session.check(rows_of([record], self.session)))
            return True

        self.lacking += not self._tried(commit)

    def correct(self, correction: Correction, live: LearnerState) -> None:
        """Its samples have other marks, so one among several of a key cannot be told."""
        if correction.marks and live.engine:
            if _count_with_key(correction, live) > 1:
                self.lacking += 1
                return
            correction = replace(correction, marks=())
        with suppress(InvalidValueError):  # It may not have met the class to be renamed yet.
            correction.apply(self.session.state)

    def require_ready(self) -> None:
        found = self.report()
        if self.problem:
            raise NotReadyError(f"the candidate has failed: {self.problem}")
        if not found["promotable"]:
            raise NotReadyError(
                f"the candidate lacks {found['lacking']:,} of the learner's samples, whose inputs "
                f"were not kept, and {found['samples']:,} samples have yet to show it no worse"
            )

    def report(self) -> dict[str, Any]:
        """It may be asked while the writer is at work. docs/guides/many.md lists the keys."""
        pairs, state = np.array(self.pairs.copy(), float).reshape(-1, 2), self.session.state
        if not self.refit.teaches:  # Its first answers were a beginner's.
            pairs = pairs[-max(1, self.compared // 2) :]
        found = _compared(pairs, state.target.metric == "accuracy")
        is_fit = self.session.samples and (self.refit.teaches or found["no_worse"])
        return found | {
            "plan": Learner(self.session).plan,
            "samples": self.compared,
            "learned": self.session.samples,
            "lacking": max(0, self.lacking),
            "owed": len(self.owed),
            "promotable": bool(is_fit and not self.problem),
            "problem": self.problem,
        }

    def state_dict(self) -> State:
        """Beside its learner."""
        counts = {"lacking": self.lacking, "compared": self.compared, "problem": self.problem}
        arrays = {"owed": self.owed.copy(), "pairs": np.array(self.pairs, float).reshape(-1, 2)}
        return counts | arrays | {"source": self.refit.source}

    @classmethod
    def restored(cls, saved: State, like: LearnerState) -> Self:
        refit = Refit(Session(restore(saved["learner"], like.named_device)), saved["source"])
        candidate = cls(refit, saved["owed"].numpy(), saved["lacking"])
        candidate.compared, candidate.problem = saved["compared"], saved["problem"]
        candidate.pairs += map(tuple, saved["pairs"].tolist())
        return candidate

    def _tried(self, work: Any, *arguments: Any) -> bool:
        """A refusal costs it one sample. Any other fault ends it, and never the live learner."""
        if self.problem:
            return False
        try:
            return bool(work(*arguments))
        except Exception as error:
            if not (isinstance(error, StreamclError) and isinstance(error, TypeError | ValueError)):
                log.exception("the candidate has failed")
                self.problem = str(error) or type(error).__name__
            return False


def _count_with_key(correction: Correction, live: LearnerState) -> int:
    assert live.engine
    return len(live.engine.memory.store.with_keys(list(map(packed_key, correction.keys))))


def _compared(pairs: np.ndarray, is_accuracy: bool) -> dict[str, Any]:
    """A positive difference speaks for the candidate."""
    if len(pairs) < 2:
        return dict.fromkeys(("live", "candidate", "difference", "low", "high")) | {
            "no_worse": False
        }
    (live, own), gains = pairs.mean(0).tolist(), np.diff(pairs)[:, 0] * (1 if is_accuracy else -1)
    # One more disagreement is imagined, so that a few agreements prove nothing.
    unit, mean = 1 if is_accuracy else live, float(gains.mean())
    half = STANDARD_ERRORS * math.sqrt(np.square(gains - mean).sum() + unit**2) / len(pairs)
    found = {"live": live, "candidate": own, "difference": mean}
    return found | {
        "low": mean - half,
        "high": mean + half,
        "no_worse": mean - half >= -MARGIN * unit,
    }
