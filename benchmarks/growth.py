"""artihippo on six tasks from four sources, beside a LoRA for each task and a head for each.

It needs scikit-learn, for its digits.
"""

import argparse
import itertools
import json
from pathlib import Path

import numpy as np
from accuracy import FORMAT_VERSION, by_case
from common import RESULTS, percent, print_table
from studies import TEST_SEEDS, VALIDATION_SEEDS

import streamcl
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
    "uniform sampling": {"sampling": "uniform"},
    "routed by centroids": {"router": "centroids"},
}
Samples = list[tuple[np.ndarray, str, str]]
Arrays = tuple[np.ndarray, np.ndarray]


def drawn(data: Dataset, count: int, part: int = 0, classes: range | None = None) -> Arrays:
    """The `part`-th lot of `count` samples, in a fixed order."""
    order = np.random.default_rng(0).permutation(len(data))
    order = order[np.isin(data.classes[order], classes)] if classes else order
    rows = order[part * count : (part + 1) * count]
    return np.stack([data.sample(row) for row in rows]), data.classes[rows]


def six_tasks(cifar10: Path, cifar100: Path) -> dict[str, Samples]:
    """The near repeat has its twin's labels: no router could tell their images apart."""
    from sklearn.datasets import load_digits

    ten, hundred, fashion = map(open_splits, (cifar10, cifar100, BUNDLED))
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
            (image, f"{task.removesuffix('-again')}/{label}", task)
            for task, arrays in zip(TASKS, sources, strict=True)
            for image, label in zip(*arrays, strict=True)
        ]
    return splits


def run(case: str, settings: dict, seed: int, splits: dict[str, Samples], tunes: bool) -> dict:
    options = BASE | {"settings": settings, "seed": seed, "validation": 0.2 if tunes else None}
    result = streamcl.evaluate(splits["train"], splits["test"], **options)
    scores = result["tasks"]
    return {
        "format_version": FORMAT_VERSION,
        "case": case,
        "settings": settings,
        "seed": seed,
        "given_id": scores["accuracy_given_id"],
        "routed": scores["accuracy_matrix"][-1],
        "flops": result["flops"],
        "search_flops": result["flops_by_item"]["search"],
        "growth": result["growth"],
        "cpu": "{cpu}, {cpu_instructions}".format(**result["hardware"]),
    }


def print_records(records: list[dict]) -> None:
    rows = []
    for case, runs in by_case(records).items():
        scores = ([np.mean(r[key]) for r in runs] for key in ("given_id", "routed"))
        added = np.mean([sum(task["added_weights"] for task in r["growth"]) for r in runs])
        flops = (np.mean([r[key] for r in runs]) / 1e12 for key in ("flops", "search_flops"))
        rows.append([case, *map(percent, scores), f"{added:,.0f}", *(f"{x:.1f}" for x in flops)])
    header = ["Case", "Given the id", "Without ids", "Added weights"]
    print_table([*header, "TFLOPs", "Of them, search"], rows)
    rows = [
        [record["case"], record["seed"]]
        + [
            f"{accuracy:.1%}, {task['operations'].count('reuse')} reused"
            for accuracy, task in zip(record["given_id"], record["growth"], strict=True)
        ]
        for record in records
    ]
    print_table(["Case", "Seed", *TASKS], rows)


def old_answers_stay(splits: dict[str, Samples]) -> bool:
    """Each task's probabilities at its end and after all the others, on shortened tasks."""
    budget = streamcl.Budget("6G", "256MiB")
    learner = streamcl.create(
        "artihippo", budget=budget, settings={"search_samples": 40}, **LEARNER
    )
    asked = {}
    for task in TASKS:
        train, test = ([row for row in rows if row[2] == task] for rows in splits.values())
        for image, label, _ in train[:120]:
            learner.learn_one(image, label, task=task)
        for image, *_ in test[:5]:
            asked[task, len(asked)] = image, learner.predict_proba_one(image, task=task)
    return all(
        answer.items() <= learner.predict_proba_one(image, task=task).items()
        for (task, _), (image, answer) in asked.items()
    )


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--data", type=Path, required=True, help="has cifar10 and cifar100-small")
    options.add_argument("--seeds", type=int, default=1, help="how many")
    options.add_argument("--resume", action="store_true", help="keep the runs that are stored")
    options.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    options.add_argument("--tune", type=json.loads, help="settings, as JSON, for held-out data")
    options.add_argument("--identical", action="store_true", help="check that old answers stay")
    given = options.parse_args()
    splits = six_tasks(given.data / "cifar10", given.data / "cifar100-small")
    if given.identical:
        print("Old tasks' probabilities are bit-identical:", old_answers_stay(splits))
    elif given.tune is not None:
        print_records([run("tried", given.tune, VALIDATION_SEEDS[0], splits, True)])
    else:
        path = RESULTS / "growth.jsonl"
        records = list(map(json.loads, path.read_text().splitlines())) if given.resume else []
        for seed, case in itertools.product(TEST_SEEDS[: given.seeds], given.cases):
            if not any((record["seed"], record["case"]) == (seed, case) for record in records):
                records.append(run(case, CASES[case], seed, splits, False))
                path.write_text("".join(json.dumps(record) + "\n" for record in records))
        print_records(records)


if __name__ == "__main__":
    main()
