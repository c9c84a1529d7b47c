"""artihippo on six tasks from four sources, beside a LoRA for each task and a head for each.

It needs scikit-learn, for its digits.
"""

import argparse
import json
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from accuracy import FORMAT_VERSION, finished
from common import RESULTS, percent, print_table
from studies import TEST_SEEDS, VALIDATION_SEEDS

import streamcl
from streamcl.data.dataset import Dataset
from streamcl.data.splits import BUNDLED, open_splits

TRAIN_SAMPLES, TEST_SAMPLES = 600, 200
#: The last is the near repeat: other images of the first one's classes.
TASKS = ("cifar10", "fashion", "cifar100-a", "digits", "cifar100-b", "cifar10-again")
LEARNER = {"backbone": "hf:facebook/dinov2-small", "image_size": 56}
BASE = (
    "--method artihippo --backbone {backbone} --image-size {image_size} --flops-per-sample 6G "
    "--memory 256MiB --eval-every 100000"
).format(**LEARNER)
CASES = {
    "artihippo": "",
    "a LoRA for each task": "--set path=adapt",
    "a head for each task": "--set path=reuse",
    "uniform sampling": "--set sampling=uniform",
}
Arrays = tuple[np.ndarray, np.ndarray]


def drawn(data: Dataset, count: int, part: int = 0, classes: range | None = None) -> Arrays:
    """The `part`-th lot of `count` samples, in a fixed order."""
    order = np.random.default_rng(0).permutation(len(data))
    order = order[np.isin(data.classes[order], classes)] if classes else order
    rows = order[part * count : (part + 1) * count]
    return np.stack([data.sample(row) for row in rows]), data.classes[rows]


def write_tasks(cifar10: Path, cifar100: Path, root: Path) -> list[Path]:
    from sklearn.datasets import load_digits

    ten, hundred, fashion = map(open_splits, (cifar10, cifar100, BUNDLED))
    digits = load_digits()
    # Its first and last images are by different writers.
    pixels = np.round(digits.images * 255 / 16)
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
        for name, arrays in zip(TASKS, sources, strict=True):
            (root / name).mkdir(parents=True, exist_ok=True)
            for kind, array in zip(("images", "labels"), arrays, strict=True):
                header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
                path = root / name / f"{split}-{kind}-idx{array.ndim}-ubyte"
                path.write_bytes(header + array.astype(np.uint8).tobytes())
    return [root / name for name in TASKS]


def run(case: str, options: str, seed: int, tasks: list[Path], out: Path) -> dict:
    result = finished(f"{BASE} {options}", seed, tasks, out / "growth")
    scores, growth = result["tasks"], result["growth"]
    return {
        "format_version": FORMAT_VERSION,
        "case": case,
        "options": f"{BASE} {options}".strip(),
        "seed": seed,
        "given_id": scores["accuracy_given_id"],
        "routing": scores["routing_accuracy"],
        "routed": scores["accuracy_matrix"][-1],
        "flops": result["flops"],
        "search_flops": result["flops_by_item"]["search"],
        "growth": growth,
        "cpu": "{cpu}, {cpu_instructions}".format(**result["hardware"]),
    }


def print_records(records: list[dict]) -> None:
    rows = []
    for case in dict.fromkeys(record["case"] for record in records):
        runs = [record for record in records if record["case"] == case]
        scores = ([np.mean(r[key]) for r in runs] for key in ("given_id", "routing", "routed"))
        added = np.mean([sum(task["added_weights"] for task in r["growth"]) for r in runs])
        flops = (np.mean([r[key] for r in runs]) / 1e12 for key in ("flops", "search_flops"))
        rows.append([case, *map(percent, scores), f"{added:,.0f}", *(f"{x:.1f}" for x in flops)])
    header = ["Case", "Given the id", "Routed right", "Without ids", "Added weights"]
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


def old_answers_stay(tasks: list[Path]) -> bool:
    """Each task's probabilities at its end and after all the others, on shortened tasks."""
    budget = streamcl.Budget("6G", "256MiB")
    learner = streamcl.create(
        "artihippo", budget=budget, settings={"search_samples": 40}, **LEARNER
    )
    asked = {}
    for path in tasks:
        splits = open_splits(path)
        for row in range(120):
            label = f"{path.name}/{splits.train.label(row)}"
            learner.learn_one(splits.train.sample(row), label, task=path.name)
        for image in map(splits.test.sample, range(5)):
            answer = learner.predict_proba_one(image, task=path.name)
            asked[path.name, len(asked)] = image, answer
    return all(
        answer.items() <= learner.predict_proba_one(image, task=task).items()
        for (task, _), (image, answer) in asked.items()
    )


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--data", type=Path, required=True, help="has cifar10 and cifar100-small")
    options.add_argument("--out", type=Path, default=Path("runs"), help="finished runs are reused")
    options.add_argument("--seeds", type=int, default=1, help="how many")
    options.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time")
    options.add_argument("--tune", nargs="+", metavar="OPTIONS", help="try these on held-out data")
    arguments = options.parse_args()
    data, out = arguments.data, arguments.out
    tasks = write_tasks(data / "cifar10", data / "cifar100-small", out / "growth-tasks")

    runs = [(*case, seed) for seed in TEST_SEEDS[: arguments.seeds] for case in CASES.items()]
    if arguments.tune:
        runs = [(x, f"{x} --holdout 0.2", VALIDATION_SEEDS[0]) for x in arguments.tune]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        records = list(pool.map(lambda case: run(*case, tasks, out), runs))
    print_records(records)
    if not arguments.tune:
        (RESULTS / "growth.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
        print("Old tasks' probabilities are bit-identical:", old_answers_stay(tasks))


if __name__ == "__main__":
    main()
