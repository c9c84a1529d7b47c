"""Written answers on `gen-tasks`, each run on one thread."""

import json
import random
from functools import partial
from pathlib import Path

import torch

import streamcl
from benchmarks.harness import Measured, Request, Results

ADAPTERS = ("seq-lora", "inc-lora", "o-lora", "lb-cl", "tree-lora", "tree-sar")
ORDER = "concepts,fluency,antonym,question,change,fusion"
#: `tested` is how many of each task's test samples are used.
_SHORT = {"limit": 900, "tested": 40, "eval_every": 900}
_ONE_PASS = {"method": "seq-lora", "stream": "as-is", "shuffled": True, "updates_per_sample": "1/7"}
_IN_TASKS = _SHORT | {"stream": "tasks", "updates_per_sample": "1/6"}
IN_ORDER = {method: _IN_TASKS | {"method": method, "task_order": ORDER} for method in ADAPTERS}
IN_ORDER["one shuffled pass"] = _SHORT | _ONE_PASS
WHOLE = {"default": {"eval_every": 600}, "one shuffled pass": _ONE_PASS | {"eval_every": 2400}}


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
    figures = {name: result[name] for name in ("exact_match", "untouched", "steps", "flops")}
    if result["tasks"] and result["tasks"]["backward_transfer"] is not None:
        figures["backward_transfer"] = result["tasks"]["backward_transfer"]
    return figures | {"rouge_l": result["a_last"]}


def study(cases: dict[str, dict], request: Request) -> Results:
    torch.set_num_threads(1)
    for case in filter(request.wants, cases):
        options = {"seed": 1} | cases[case]
        yield Measured(case, measured(request.data("gen-tasks"), **options), options["seed"])


gen_default, gen_orders = partial(study, WHOLE), partial(study, IN_ORDER)
