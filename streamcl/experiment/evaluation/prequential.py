"""Test-then-train accuracy, beside the baseline that repeats the last label."""

from collections.abc import Sequence
from dataclasses import dataclass

from streamcl.samples.kind import TargetKind
from streamcl.samples.labels import Label


@dataclass
class Prequential:
    """Having no answer yet counts as a wrong one."""

    samples: int = 0
    correct: float = 0
    last_label_correct: float = 0
    last_label: Label | None = None

    def score(
        self, predictions: Sequence[Label | None], labels: Sequence[Label], target: TargetKind
    ) -> None:
        for predictor, label in zip(predictions, labels, strict=True):
            self.samples += 1
            self.correct += target.score(predictor, label)
            self.last_label_correct += target.score(self.last_label, label)
            self.last_label = label

    def summary(self) -> dict[str, float]:
        return {
            "accuracy": self.correct / self.samples,
            "last_label_accuracy": self.last_label_correct / self.samples,
        }
