"""artihippo on six tasks from four sources, beside a LoRA for each task and a head for each.

It needs scikit-learn, for its digits.
"""

import itertools

import numpy as np

import streamcl
from benchmarks.harness import TEST_SEEDS, Measured, Request, Results
from streamcl.data.dataset import Dataset
from streamcl.data.splits import BUNDLED, open_splits

TRAIN_SAMPLES, TEST_SAMPLES = 600, 200
#: The last is the near repeat: other images of the first one's classes.
TASKS = ("cifar10", "fashion", "cifar100-a", "digits", "cifar100-b", "cifar10-again")
LEARNER = {"backbone": "hf:facebook/dinov2-small", "image_size": 56}
BASE = LEARNER | {"method": "artihippo", "flops_per_sample": "6G", "memory": "256MiB"}
BASE |= {"stream": "tasks", "eval_every": 100_000, "prequential": False}
CASES = {
    "artihippo": {},
    "a LoRA for each task": {"path": "adapt"},
    "a head for each task": {"path": "reuse"},
}
Samples = list[tuple[np.ndarray, str, str]]
Arrays = tuple[np.ndarray, np.ndarray]


def drawn(data: Dataset, count: int, part: int = 0, classes: range | None = None) -> Arrays:
    """The `part`-th lot of `count` samples, in a fixed order."""
    order = np.random.default_rng(0).permutation(len(data))
    order = order[np.isin(data.classes[order], classes)] if classes else order
    rows = order[part * count : (part + 1) * count]
    return np.stack([data.sample(row) for row in rows]), data.classes[rows]


def six_tasks(request: Request, shares_labels: bool) -> dict[str, Samples]:
    """No router can tell the near repeat's images from its twin's, so it may share their labels."""
    from sklearn.datasets import load_digits

    ten, hundred, fashion = map(
        open_splits, (*map(request.data, ("cifar10", "cifar100-small")), BUNDLED)
    )
    digits, splits = load_digits(), {}
    # Its first and last images are by different writers.
    pixels = np.round(digits.images * 255 / 16).astype(np.uint8)
    for split, count, rows in (
        ("train", TRAIN_SAMPLES, slice(TRAIN_SAMPLES)),
        ("test", TEST_SAMPLES, slice(-TEST_SAMPLES, None)),
    ):
        sources = (
            drawn(getattr(ten, split), count),
            drawn(getattr(fashion, split), count),
            drawn(getattr(hundred, split), count, classes=range(10)),
            (pixels[rows], digits.target[rows]),
            drawn(getattr(hundred, split), count, classes=range(50, 60)),
            drawn(getattr(ten, split), count, part=1),
        )
        splits[split] = [
            (image, f"{task.removesuffix('-again' * shares_labels)}/{label}", task)
            for task, arrays in zip(TASKS, sources, strict=True)
            for image, label in zip(*arrays, strict=True)
        ]
    return splits


def measured(splits: dict[str, Samples], settings: dict, seed: int) -> dict[str, float]:
    result = streamcl.evaluate(
        splits["train"], splits["test"], **BASE, settings=settings, seed=seed
    )
    return {
        "given_id": float(np.mean(result["tasks"]["accuracy_given_id"])),
        "average_accuracy": result["tasks"]["average_accuracy"],
        "added_weights": sum(task["added_weights"] for task in result["growth"]),
        "flops": result["flops"],
        "search_flops": result["flops_by_item"]["search"],
    }


def growth(request: Request) -> Results:
    """With its defaults, and no task ids at prediction."""
    splits = six_tasks(request, shares_labels=True)
    for seed in request.seeds or TEST_SEEDS:
        yield Measured("artihippo", measured(splits, {}, seed), seed)


def growth_paths(request: Request) -> Results:
    """Ways to choose a path, each task with labels of its own."""
    splits = six_tasks(request, shares_labels=False)
    for case, seed in itertools.product(filter(request.wants, CASES), request.seeds or TEST_SEEDS):
        yield Measured(case, measured(splits, CASES[case] | {"router": "centroids"}, seed), seed)
