"""Written answers on `gen-tasks`: run a study, store its figures, and print its table.

Runs that benchmarks/results/writing.jsonl already holds are not repeated. Each takes one thread.
"""

import argparse
import json
import random
import statistics
from pathlib import Path

import torch
from common import RESULTS, percent, print_table

import streamcl
from streamcl.samples.answers import Answers

STORED = RESULTS / "writing.jsonl"
ADAPTERS = ("seq-lora", "inc-lora", "o-lora", "lb-cl", "tree-lora", "tree-sar")
ORDERS = (
    "concepts,fluency,antonym,question,change,fusion",
    "fusion,change,question,antonym,fluency,concepts",
)
KEPT = ("a_auc", "a_last", "exact_match", "untouched", "steps", "flops", "train_seconds")
_TUNING = {"validation": 0.15, "limit": 720, "seed": 101, "eval_every": 720}
#: `tested` is how many of each task's test samples are used.
_SHORT = {"limit": 900, "tested": 40, "eval_every": 900}
_ONE_PASS = {"method": "seq-lora", "stream": "as-is", "shuffled": True, "updates_per_sample": "1/7"}
STUDIES = {
    "tune": {
        "as shipped": _TUNING,
        "layers=attention": _TUNING | {"settings": {"layers": "attention"}},
        "learning_rate=3e-4": _TUNING | {"settings": {"learning_rate": 3e-4}},
        "learning_rate=2e-3": _TUNING | {"settings": {"learning_rate": 2e-3}},
        "rank=32": _TUNING | {"settings": {"rank": 32, "alpha": 128.0}},
    },
    "tune-lb-cl": {
        f"alpha={alpha}": _TUNING | {"method": "lb-cl", "limit": 360, "settings": {"alpha": alpha}}
        for alpha in (32, 320)
    },
    "tune-tree": {
        f"penalty={penalty}": _TUNING
        | {"method": "tree-lora", "stream": "tasks", "validation": 0.075}
        | {"settings": {"penalty": penalty}}
        for penalty in (1, 30, 300)
    },
    "default": {
        "default": {"eval_every": 600},
        "one shuffled pass": _ONE_PASS | {"eval_every": 2400},
    },
    **{
        f"order-{number}": {
            method: _SHORT
            | {
                "method": method,
                "stream": "tasks",
                "task_order": order,
                "updates_per_sample": "1/6",
            }
            for method in ADAPTERS
        }
        for number, order in enumerate(ORDERS, start=1)
    },
    "short-pass": {"one shuffled pass": _SHORT | _ONE_PASS},
    "causal": {
        "default": {
            "backbone": "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
            "settings": {"answer_tokens": 32},
        }
        | {"limit": 300, "tested": 20, "eval_every": 300, "updates_per_sample": "1/6"}
    },
}


def read(path: Path, each: int | None = None) -> list[tuple[str, str, str]]:
    by_task: dict[str, list] = {}
    for row in map(json.loads, path.read_text().splitlines()):
        by_task.setdefault(row["task"], []).append((row["prompt"], row["target"], row["task"]))
    return [row for rows in by_task.values() for row in rows[:each]]


def measured(data: Path, tested: int | None = None, shuffled: bool = False, **options) -> dict:
    train, test = read(data / "train.jsonl"), read(data / "test.jsonl", tested)
    if shuffled:
        random.Random(1).shuffle(train)
    result = streamcl.evaluate(train, test, target="text", device="cpu", **options)
    by_task = {row["label"]: row["accuracy"] for row in result["per_class_accuracy"]}
    transfer = (result["tasks"] or {}).get("backward_transfer")
    found = {key: result[key] for key in KEPT} | {"by_task": by_task, "backward_transfer": transfer}
    return found | {"settings": result["learner"]["settings"], "cpu": result["hardware"]["cpu"]}


def stored() -> dict[tuple[str, str], dict]:
    rows = map(json.loads, STORED.read_text().splitlines() if STORED.exists() else [])
    return {(row["study"], row["case"]): row for row in rows}


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("studies", nargs="+", choices=STUDIES)
    arguments.add_argument("--data", type=Path, required=True, help="the folder gen-tasks")
    given = arguments.parse_args()
    torch.set_num_threads(1)
    copied = (Answers.score(x.partition("\n")[2], y) for x, y, _ in read(given.data / "test.jsonl"))
    print(f"Copying the input scores {100 * statistics.mean(copied):.1f}.\n")
    for study in given.studies:
        for case, options in STUDIES[study].items():
            if (study, case) not in stored():
                row = {"format_version": 1, "study": study, "case": case} | measured(
                    given.data, **options
                )
                with STORED.open("a") as file:
                    file.write(json.dumps(row) + "\n")
        keys = ("untouched", "a_last", "exact_match", "backward_transfer")
        rows = [
            [
                case,
                *("" if row[k] is None else percent([row[k]]) for k in keys),
                row["steps"],
                f"{row['flops'] / 1e12:.1f}",
            ]
            for (name, case), row in stored().items()
            if name == study
        ]
        print_table(
            [study, "Untouched", "ROUGE-L", "Exact", "Backward transfer", "Updates", "TFLOPs"], rows
        )


if __name__ == "__main__":
    main()
