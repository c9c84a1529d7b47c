"""Test accuracy along a stream, and the figures that follow from it."""

from bisect import bisect_left, bisect_right
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from streamcl.core.errors import DataError
from streamcl.core.ranking import NO_RANKING, ranking_scores
from streamcl.core.state import State
from streamcl.data.dataset import Dataset
from streamcl.data.streams import Stream
from streamcl.experiment.evaluation import metrics
from streamcl.experiment.evaluation.examiner import Entrant, Examiner
from streamcl.learner.public import Learner

#: KLR and KGR compare this many evenly spaced moments, as the authors do on CIFAR.
KNOWLEDGE_POINTS = 5
_OTHER = -1


@dataclass
class _Record:
    """All that has been measured, as plain data."""

    position: int = 0
    predictions: int = 0
    curve: list[dict[str, Any]] = field(default_factory=list)
    #: At each task's end, the number of right answers for each group of test samples.
    task_rows: list[list[float]] = field(default_factory=list)
    knowledge: list[dict[str, Any]] = field(default_factory=list)
    #: Predictions at the last knowledge point, and right answers at the last evaluation.
    last_predicted: list[int] = field(default_factory=list)
    last_correct: list[float] = field(default_factory=list)
    #: At the end: each task's accuracy given its id and, for a learner that routes, of its routing.
    routed: list[list[float]] = field(default_factory=list)
    #: At the end, for two classes.
    ranking: dict[str, float | None] = field(default_factory=NO_RANKING.copy)
    #: For written answers: exact matches, examples, and the untouched model's scores.
    written: dict[str, Any] = field(default_factory=dict)


class AnytimeEvaluator:
    def __init__(
        self, test: Dataset, stream: Stream, every: int, state: State | None = None
    ) -> None:
        length = len(stream.samples)
        self.test = test
        self.examiner = Examiner(test)
        self.tasks = stream.tasks
        self.gives_task_ids = stream.gives_task_ids
        self.class_indices: dict[object, int] = {name: i for i, name in enumerate(test.names)}
        self.class_sizes = np.bincount(test.classes, minlength=len(test.names))
        self.groups, self.members = self._grouped()
        self.class_first_seen = self._first_seen(stream.samples)
        self.curve_points = [*range(every, length, every), length]
        self.knowledge_points = set() if self.tasks else _spread(self.curve_points)
        self.points = sorted({*self.curve_points, *(task.end for task in self.tasks)})
        self.record = _Record(**state) if state else _Record(position=-1)
        if not (self.class_first_seen[test.classes] <= length).any():
            raise DataError("no class in the stream has a test sample")

    def next_point(self) -> int | None:
        index = bisect_right(self.points, self.record.position)
        return self.points[index] if index < len(self.points) else None

    def evaluate(self, learner: Entrant, position: int) -> None:
        """Measure at `next_point`. If a test image is unreadable, nothing is recorded."""
        record = self.record
        seen = self.class_first_seen[self.test.classes] <= position
        # KGR asks how much was already known about classes that had yet to arrive.
        asked = np.arange(len(seen)) if position in self.knowledge_points else np.flatnonzero(seen)
        predicted = np.full(len(seen), _OTHER)
        as_tested = np.array([self.class_indices.get(label, _OTHER) for label in learner.classes])
        if learner.classes:  # Else every image so far was unreadable.
            predicted[asked] = as_tested[self.examiner.answers(learner, asked)]
        right = predicted == self.test.classes
        if self.gives_task_ids and position == self.points[-1] and isinstance(learner, Learner):
            record.routed = self._routed(learner, as_tested)
        is_binary = sorted(as_tested) == [0, 1] and len(self.class_sizes) == 2
        if is_binary and position == self.points[-1] and isinstance(learner, Learner):
            chances = np.concatenate(list(self.examiner.probabilities(learner, asked)))
            record.ranking = ranking_scores(chances[:, 1], self.test.classes[asked] == as_tested[1])

        record.position = position
        record.predictions += len(asked)
        record.last_correct = np.bincount(
            self.test.classes[right], minlength=len(self.class_sizes)
        ).tolist()
        by_group = np.bincount(self.groups[right], minlength=self.members.shape[1]).tolist()
        record.task_rows += [by_group for task in self.tasks if task.end == position]
        if position in self.curve_points and seen.any():
            accuracy = float(right[seen].mean())
            record.curve.append(curve_point(learner, position, accuracy, len(learner.classes)))
        if position in self.knowledge_points:
            self._compare_knowledge(predicted, seen)

    def summary(self) -> dict[str, Any]:
        curve = self.record.curve
        accuracies = [point["accuracy"] for point in curve]
        scored = (self.class_first_seen <= self.record.position) & (self.class_sizes > 0)
        return {
            "score": "accuracy",
            "a_auc": metrics.area_under_curve([point["samples"] for point in curve], accuracies),
            "a_last": accuracies[-1],
            **self.record.ranking,
            "curve": curve,
            "per_class_accuracy": [
                {
                    "label": self.test.names[index],
                    "accuracy": self.record.last_correct[index] / int(self.class_sizes[index]),
                    "test_samples": int(self.class_sizes[index]),
                }
                for index in np.flatnonzero(scored)
            ],
            "tasks": self._task_summary() if self.tasks else None,
            "knowledge": None if self.tasks else self._knowledge_summary(),
        }

    def state_dict(self) -> State:
        return asdict(self.record)

    def _routed(self, learner: Learner, as_tested: np.ndarray) -> list[list[float]]:
        figures = []
        for task, members in enumerate(self.members):
            if not len(asked := np.flatnonzero(members[self.groups])):
                continue
            own = np.array([label in self.tasks[task].labels for label in learner.classes])
            batches = self.examiner.probabilities(learner, asked, task)
            chosen = np.concatenate([np.where(own, batch, -1).argmax(1) for batch in batches])
            figures.append([float(np.mean(as_tested[chosen] == self.test.classes[asked]))])
            if (routes := self.examiner.routes(learner, asked)) is not None:
                figures[-1].append(routes.count(task) / len(routes))
        return figures

    def _grouped(self) -> tuple[np.ndarray, np.ndarray]:
        """Each test sample's group, and tasks × groups. Tasks of a file may share classes."""
        test = self.test
        if test.tasks is not None and any(task.name is not None for task in self.tasks):
            names, groups = np.unique(test.tasks, return_inverse=True)
            if not {task.name for task in self.tasks} & set(names):
                raise DataError(f"no test task is in the stream: {', '.join(names):.200}")
            return groups, np.array([names == task.name for task in self.tasks])
        members = [[name in task.labels for name in test.names] for task in self.tasks]
        return test.classes, np.array(members, bool).reshape(len(self.tasks), len(test.names))

    def _first_seen(self, samples: Dataset) -> np.ndarray:
        """For each test class, the number of samples after which it counts as seen."""
        first_seen = np.full(len(self.test.names), np.inf)
        for index, position in zip(*np.unique(samples.classes, return_index=True), strict=True):
            if samples.names[index] in self.class_indices:
                first_seen[self.class_indices[samples.names[index]]] = position + 1
        return first_seen

    def _compare_knowledge(self, predicted: np.ndarray, seen: np.ndarray) -> None:
        record = self.record
        if record.last_predicted and seen.any():
            labels = self.test.classes[seen], np.array(record.last_predicted)[seen], predicted[seen]
            record.knowledge.append(
                {
                    "samples": record.position,
                    "klr": metrics.knowledge_loss_ratio(*labels),
                    "kgr": metrics.knowledge_gain_ratio(*labels),
                }
            )
        record.last_predicted = predicted.tolist()

    def _knowledge_summary(self) -> dict[str, Any]:
        summary: dict[str, Any] = {"intervals": self.record.knowledge, "undefined": None}
        for ratio, cause in (("klr", "nothing was known"), ("kgr", "nothing was left to learn")):
            values = [step[ratio] for step in self.record.knowledge if step[ratio] is not None]
            summary[ratio] = float(np.mean(values)) if values else None
            if not values:
                once = "the stream was evaluated only once"
                summary["undefined"] = cause if self.record.knowledge else once
        return summary

    def _task_summary(self) -> dict[str, Any]:
        members = self.members
        sizes = members @ np.bincount(self.groups, minlength=members.shape[1])
        tested = np.flatnonzero(sizes)  # a task with no test sample has no row or column
        matrix = np.array(self.record.task_rows)[tested] @ members[tested].T / sizes[tested]
        formulas = (metrics.forgetting, metrics.backward_transfer, metrics.forward_transfer)
        return {
            "ends": [self.tasks[index].end for index in tested],
            "labels": [self.tasks[index].labels for index in tested],
            "names": [self.tasks[index].name for index in tested],
            "accuracy_matrix": matrix.tolist(),
            "average_accuracy": float(matrix[-1].mean()),
            "accuracy_given_id": [figures[0] for figures in self.record.routed] or None,
            "routing_accuracy": [share for _, *rest in self.record.routed for share in rest]
            or None,
            **{f.__name__: f(matrix) if len(matrix) > 1 else None for f in formulas},
            "undefined": None if len(matrix) > 1 else "there is only one task",
        }


def curve_point(learner: Entrant, position: int, accuracy: float, classes: int) -> dict[str, Any]:
    usage = learner.usage
    return {
        "samples": position,
        "accuracy": accuracy,
        "classes": classes,
        "steps": usage.steps,
        "flops": usage.flops,
        "frozen_blocks": sum(d * n for d, n in usage.steps_by_freeze_depth.items()),
    }


def _spread(points: list[int]) -> set[int]:
    """The first of `points` at or after each of `KNOWLEDGE_POINTS` equal steps."""
    targets = (points[-1] * step / KNOWLEDGE_POINTS for step in range(1, KNOWLEDGE_POINTS + 1))
    return {points[bisect_left(points, target)] for target in targets}
