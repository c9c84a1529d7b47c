"""Anytime evaluation of lists of labels, by F1 over the labels seen so far."""

from collections import Counter
from typing import Any

import numpy as np

from streamcl.core.state import State
from streamcl.data.dataset import Dataset
from streamcl.data.streams import Stream
from streamcl.experiment.evaluation.anytime import AnytimeEvaluator, curve_point
from streamcl.experiment.evaluation.examiner import Entrant
from streamcl.learner.public import Learner, session_of
from streamcl.samples.labels import Label


class LabelListEvaluator(AnytimeEvaluator):
    def __init__(
        self, test: Dataset, stream: Stream, every: int, state: State | None = None
    ) -> None:
        super().__init__(test, stream, every, state)
        self.points, self.tasks = self.curve_points, []

    def evaluate(self, learner: Entrant, position: int) -> None:
        assert isinstance(learner, Learner)
        engine, record, answers = session_of(learner).state.engine, self.record, []
        if (seen := set(learner.classes)) and engine:
            for rows in self.examiner.probabilities(learner, np.arange(len(self.test))):
                answers += engine.target.answers(rows, engine.labels)
        truths = (seen.intersection(self.test.target(n)) for n in range(len(answers)))
        micro, by_label = f1_scores(answers, list(truths))
        record.position = position
        record.predictions += len(answers)
        record.written = {"labels": [[label, *figures] for label, figures in by_label.items()]}
        macro = float(np.mean([f1 for f1, _ in by_label.values()] or [0]))
        record.curve.append(
            curve_point(learner, position, micro, len(learner.classes)) | {"macro_f1": macro}
        )

    def summary(self) -> dict[str, Any]:
        self.record.last_correct = [0]  # All samples are of one group.
        summary, last = super().summary(), self.record.curve[-1]
        keys = "label", "accuracy", "test_samples"
        rows = [dict(zip(keys, row, strict=True)) for row in self.record.written["labels"]]
        return summary | {
            "score": "micro_f1",
            "micro_f1": last["accuracy"],
            "macro_f1": last["macro_f1"],
            "per_class_accuracy": rows,
            "knowledge": None,
        }


def f1_scores(
    answers: list[list[Label]], truths: list[set[Label]]
) -> tuple[float, dict[Label, tuple[float, int]]]:
    """Micro-F1; and for each label that is given or wanted, its F1 and its samples."""
    right, given, wanted = Counter[Label](), Counter[Label](), Counter[Label]()
    for answer, truth in zip(answers, truths, strict=True):
        right.update(truth.intersection(answer))
        given.update(answer)
        wanted.update(truth)
    both = given + wanted
    by_label = {
        label: (2 * right[label] / both[label], wanted[label]) for label in sorted(both, key=str)
    }
    return 2 * right.total() / max(1, both.total()), by_label
