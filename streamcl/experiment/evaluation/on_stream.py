"""Evaluation with no test samples: the curve is the prequential score, stretch by stretch."""

from dataclasses import asdict, dataclass, field
from typing import Any

from streamcl.core.state import State
from streamcl.experiment.evaluation.anytime import curve_point
from streamcl.experiment.evaluation.examiner import Entrant
from streamcl.experiment.evaluation.prequential import Prequential


@dataclass
class _Record:
    position: int = 0
    predictions: int = 0
    curve: list[dict[str, Any]] = field(default_factory=list)
    #: At the last point: the samples scored, and the sums of both scores.
    totals: list[float] = field(default_factory=lambda: [0, 0, 0])


class StreamEvaluator:
    def __init__(
        self, prequential: Prequential, score: str, length: int, every: int, state: State | None
    ) -> None:
        self.prequential, self.score, self.length, self.every = prequential, score, length, every
        self.record = _Record(**state or {})

    def next_point(self) -> int | None:
        position = self.record.position
        return min(position + self.every, self.length) if position < self.length else None

    def evaluate(self, learner: Entrant, position: int) -> None:
        record, scored = self.record, self.prequential
        totals = [scored.samples, scored.correct, scored.last_label_correct]
        samples, own, last = (now - then for now, then in zip(totals, record.totals, strict=True))
        record.position, record.totals = position, totals
        if samples:
            point = curve_point(learner, position, own / samples, len(learner.classes))
            point[self.score] = point.pop("accuracy")
            record.curve.append(point | {"last_label": last / samples})

    def summary(self) -> dict[str, Any]:
        curve, scored = self.record.curve, self.prequential
        return {
            "score": self.score,
            "a_auc": scored.correct / scored.samples,
            "a_last": curve[-1][self.score],
            **scored.ranking(),
            "curve": curve,
            "per_class_accuracy": [],
            "tasks": None,
            "knowledge": None,
        }

    def state_dict(self) -> State:
        return asdict(self.record)
