"""The order in which a data set's samples arrive. Only labels are read to make it."""

import hashlib
import json
from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np
from numpy.random import Generator

from streamcl.core.errors import InvalidValueError, check_choice
from streamcl.data.dataset import Dataset
from streamcl.samples.labels import Label


@dataclass(frozen=True)
class Task:
    #: The stream position just past its last sample.
    end: int
    labels: list[Label]
    #: Where the data's own task column set it.
    name: str | None = None


@dataclass(frozen=True)
class Stream:
    samples: Dataset
    #: Empty where the stream has no tasks.
    tasks: list[Task] = field(default_factory=list)
    #: Whether the learner is told each sample's task. Otherwise only the evaluator knows them.
    gives_task_ids: bool = False

    def task_id(self, index: int) -> int | None:
        if not self.gives_task_ids:
            return None
        return bisect_right(self.tasks, index, key=lambda task: task.end)

    def digest(self) -> str:
        """A hash of the order: which rows arrive when, and with which labels."""
        digest = hashlib.sha256(json.dumps(self.samples.names).encode())
        digest.update(np.stack([self.samples.rows, self.samples.classes]).astype("<i8").tobytes())
        return digest.hexdigest()


def make_stream(
    data: Dataset,
    kind: str,
    seed: int,
    *,
    limit: int | None = None,
    sigma: float = 0.1,
    tasks: int = 5,
    blur: float = 0.1,
    imbalance: float = 1.0,
    task_order: str | None = None,
) -> Stream:
    check_choice("stream", kind, ("gaussian", "disjoint", "blurry", "tasks", "as-is"))
    names = _task_names(data, kind, task_order)
    # Apart from the learner's generator, which the same seed starts.
    rng = np.random.default_rng([seed, 1])
    if imbalance > 1:
        data = _long_tailed(data, imbalance, rng)
    if limit is not None and limit < len(data):
        data = data.take(np.sort(rng.choice(len(data), limit, replace=False)))
    if kind == "as-is":
        return Stream(data if data.times is None else data.take(data.times.argsort(kind="stable")))
    class_order = rng.permutation(np.unique(data.classes))
    if kind == "gaussian":
        return _gaussian(data, class_order, sigma, rng)
    if data.tasks is None:
        groups = np.array_split(class_order, min(tasks, len(class_order)))
        task_of_class = np.zeros(len(data.names), np.int64)
        for number, group in enumerate(groups):
            task_of_class[group] = number
        task = task_of_class[data.classes]
    else:
        names = [name for name in names if name in data.tasks]
        numbers = {name: number for number, name in enumerate(names)}
        task = np.array([numbers[name] for name in data.tasks])
        groups = [np.unique(data.classes[task == number]) for number in range(len(names))]
    order, ends = _in_tasks(task, len(groups), blur if kind == "blurry" else 0, rng)
    made = [
        Task(int(end), [data.names[index] for index in group], name)
        for end, group, name in zip_longest(ends, groups, names)
    ]
    return Stream(data.take(order), made, gives_task_ids=kind == "tasks")


def _task_names(data: Dataset, kind: str, order: str | None) -> list[str]:
    """The tasks of the data's own column: as `order` lists them, or as they first appear."""
    names = [] if data.tasks is None else list(dict.fromkeys(data.tasks))
    if order is None:
        return names
    if not names or kind in ("gaussian", "as-is"):
        raise InvalidValueError(
            "--task-order needs data with a task column, and --stream tasks, disjoint or blurry"
        )
    chosen = list(filter(None, map(str.strip, order.casefold().split(","))))
    if sorted(chosen) != sorted(names):
        raise InvalidValueError(f"--task-order must name each of these once: {', '.join(names)}")
    return chosen


def _long_tailed(data: Dataset, imbalance: float, rng: Generator) -> Dataset:
    """Shuffled classes keep shares of their samples that fall geometrically to 1/`imbalance`."""
    classes = rng.permutation(np.unique(data.classes))
    kept = []
    for index, share in zip(classes, np.geomspace(1, 1 / imbalance, len(classes)), strict=True):
        members = np.flatnonzero(data.classes == index)
        kept.append(rng.choice(members, max(1, round(share * len(members))), replace=False))
    return data.take(np.sort(np.concatenate(kept)))


def _gaussian(data: Dataset, class_order: np.ndarray, sigma: float, rng: Generator) -> Stream:
    """Samples of the i-th of N classes arrive at times drawn from Normal(i/N, sigma)."""
    peaks = np.zeros(len(data.names))
    peaks[class_order] = np.arange(len(class_order)) / len(class_order)
    return Stream(data.take(np.argsort(rng.normal(peaks[data.classes], sigma), kind="stable")))


def _in_tasks(
    task: np.ndarray, count: int, blur: float, rng: Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The samples' order and the tasks' ends. A share `blur` of them moves to other tasks."""
    if count > 1:
        moved = rng.choice(len(task), round(blur * len(task)), replace=False)
        task[moved] = (task[moved] + rng.integers(1, count, len(moved))) % count
    return np.lexsort((rng.random(len(task)), task)), np.cumsum(np.bincount(task, minlength=count))
