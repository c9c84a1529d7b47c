"""Test-then-train scores, beside the baseline that repeats the last label to have come."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np

from streamcl.core.ranking import NO_RANKING, ranking_scores
from streamcl.data.dataset import Dataset, Sample
from streamcl.experiment.evaluation.examiner import Entrant
from streamcl.samples.target_kind import TargetKind

#: No label counts as less likely than this, not even that of a class which has yet to come.
MIN_PROBABILITY = 1e-6


@dataclass
class Prequential:
    """Having no answer yet counts as a wrong label, or as the number 0. It has no log loss."""

    samples: int = 0
    #: Sums of scores or, for numbers, of absolute errors.
    correct: float = 0
    last_label_correct: float = 0
    #: The samples that had probabilities, and the sum of their log losses.
    with_chances: int = 0
    log_loss: float = 0
    #: For each class of the data, its samples and its right answers.
    class_sizes: list[float] = field(default_factory=list)
    class_correct: list[float] = field(default_factory=list)
    #: For each sample whose label is still to come: its score and its log loss, if it has them.
    waiting: list[list[float]] = field(default_factory=list)
    #: The places in the stream of the last labels, as many as the horizon.
    revealed: list[int] = field(default_factory=list)
    #: For each of two classes: how often its samples gave it each log-odds. None for more classes.
    ranked: list[dict[str, int]] | None = field(
        default_factory=lambda: [dict[str, int](), dict[str, int]()]
    )

    def ask(
        self,
        learner: Entrant,
        inputs: Sequence[Sample | None],
        truths: Sequence[Any],
        target: type[TargetKind],
    ) -> None:
        """An input is None if it cannot be read."""
        readable = [x for x in inputs if x is not None]
        answers, chances = target.asked(learner, readable)
        found = zip_longest(answers, chances or ())
        for x, truth in zip(inputs, truths, strict=True):
            answer, shares = (None, None) if x is None else next(found)
            self.note(answer, shares, truth, target)

    def note(self, answer: Any, shares: Any, truth: Any, target: type[TargetKind]) -> None:
        self.waiting.append([target.stream_score(answer, truth)])
        if shares:
            self.waiting[-1].append(-math.log(max(shares.get(truth, 0), MIN_PROBABILITY)))

    def reveal(self, stream: Dataset, index: int, horizon: int, target: type[TargetKind]) -> None:
        """The label of the oldest waiting sample has come."""
        (score, *loss), group = self.waiting.pop(0), int(stream.classes[index])
        last = stream.target(self.revealed.pop(0)) if len(self.revealed) == horizon else None
        self.revealed.append(index)
        self.samples += 1
        self.correct += score
        self.last_label_correct += target.stream_score(last, stream.target(index))
        self.with_chances += len(loss)
        self.log_loss += sum(loss)
        self.ranked = self.ranked if group < 2 else None
        if self.ranked and loss:
            odds = f"{-math.log(max(math.expm1(loss[0]), MIN_PROBABILITY)):.2f}"
            self.ranked[group][odds] = self.ranked[group].get(odds, 0) + 1
        for table, amount in ((self.class_sizes, 1), (self.class_correct, score)):
            table += [0] * (group + 1 - len(table))
            table[group] += amount

    def summary(self, horizon: int, target: type[TargetKind]) -> dict[str, Any]:
        own, last = self.correct / self.samples, self.last_label_correct / self.samples
        if names := target.score_names:
            return {"horizon": horizon, names[0]: own, names[1]: last}
        pairs = zip(self.class_correct, self.class_sizes, strict=True)
        recalls = [right / size for right, size in pairs if size]
        return {
            "horizon": horizon,
            "accuracy": own,
            "last_label_accuracy": last,
            "commonest_class_accuracy": max(self.class_sizes, default=0) / self.samples or None,
            "balanced_accuracy": sum(recalls) / len(recalls) if recalls else None,
            "kappa": (own - last) / (1 - last) if last < 1 else None,
            "log_loss": self.log_loss / self.with_chances if self.with_chances else None,
            **self.ranking(),
        }

    def ranking(self) -> dict[str, float | None]:
        rows = [
            (float(odds) * (2 * group - 1), group, count)
            for group, counts in enumerate(self.ranked or ())
            for odds, count in counts.items()
        ]
        if not rows:
            return dict(NO_RANKING)
        scores, groups, counts = np.array(rows).T
        return ranking_scores(scores, groups > 0, counts)
