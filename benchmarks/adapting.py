"""`create()` where its encoder can gain, beside `kernel` and a logistic regression."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

import streamcl
from benchmarks import ten_lines
from benchmarks.harness import Measured, Request, Results
from benchmarks.real_sets import (
    accuracy,
    frozen_passes_kept,
    gaussian,
    in_processes,
    shuffled,
    split,
    taught,
)
from streamcl import Budget
from streamcl.learner.public import session_of
from streamcl.recipes.adaptive.memory import InputMemory
from streamcl.recipes.kernel.local import held_points

#: At these counts of samples, the default is compared with `kernel`.
EARLY = (30, 100, 300, 1000)
#: Budgets, in multiples of what `kernel` spends, and the samples that are learned.
PASSES = {"trec": ((1, 2, 4, 8, 16, 32, 64), 1000), "signs": ((1, 2, 4, 8), 300)}
_CIFAR = {"backbone": "hf:facebook/dinov2-small", "image_size": 112}


class Case(NamedTuple):
    data: str
    count: int
    order: Callable[[list, int], list] = shuffled
    options: dict | None = None
    #: After each so many samples, one of all so far is forgotten.
    forgets_each: int = 0
    #: What the automatic cap adds for samples. Small images also get what the window leaves.
    sample_nbytes: int = InputMemory.auto_nbytes


CASES = {
    "trec": Case("trec", 1000),
    "emotion": Case("emotion", 3000),
    "sst2": Case("sst2", 3000),
    "germeval": Case("germeval", 3000),
    "signs": Case("signs", 1000),
    "signs, Gaussian": Case("signs", 1000, gaussian),
    "eurosat": Case("eurosat", 1000),
    "cifar100-small, Gaussian": Case(
        "cifar100-small", 8000, gaussian, _CIFAR | {"budget": Budget("20G", "256MiB")}
    ),
    "trec, one in 100 forgotten": Case("trec", 1000, forgets_each=100),
    "signs, a third stored": Case("signs", 1000, sample_nbytes=0),
}


def _on_its_points(kernel: streamcl.Learner, test: list[tuple]) -> float:
    session = session_of(kernel)
    store, predictor = session.state.engine.memory.store, session.predictor()
    batches = predictor.batches(session.read(x) for x, _ in test)
    asked = np.concatenate([predictor.examined(batch).embeddings for batch in batches])
    labels = np.array(kernel.classes)[store.labels]
    model = ten_lines.fitted(held_points(store)[:, :-1].numpy(), labels)
    return model.score(asked, [y for _, y in test])


def _one_case(name: str, root: Path, seed: int) -> Results:
    data, count, order, options, forgets_each, nbytes = CASES[name]
    stream = order(shuffled(split(root, data, "train"), seed)[:count], seed)
    test, rng, gaps = split(root, data, "test"), np.random.default_rng(seed), []
    learners = own, kernel = [
        taught([], seed, method=m, **options or {}) for m in ("default", "kernel")
    ]
    with frozen_passes_kept(), mock.patch.object(InputMemory, "auto_nbytes", nbytes):
        for key, (x, y) in enumerate(stream, start=1):
            forgotten = (
                [int(rng.integers(1, key + 1))] if forgets_each and key % forgets_each == 0 else []
            )
            for learner in learners:
                learner.learn_one(x, y, key=key)
                learner.forget(keys=forgotten)
            if key in EARLY and key < count and not options:
                gaps.append(accuracy(own, test) - accuracy(kernel, test))
        figures = {"accuracy": accuracy(own, test), "kernel": accuracy(kernel, test)}
        figures["rival"] = _on_its_points(kernel, test)
    figures["least_gain"] = min([*gaps, figures["accuracy"] - figures["kernel"]])
    figures |= {"over_kernel": own.usage.flops / kernel.usage.flops, "flops": own.usage.flops}
    yield Measured(name, figures | {"stored": own.usage.stored_samples}, seed)


def adapting(request: Request) -> Results:
    return in_processes(request, {name: partial(_one_case, name) for name in CASES})


def _by_budget(data: str, root: Path, seed: int) -> Results:
    (multiples, count), test = PASSES[data], split(root, data, "test")
    stream = shuffled(split(root, data, "train"), seed)[:count]
    with frozen_passes_kept():
        kernel = taught(stream, seed, method="kernel")
        usual, one = accuracy(kernel, test), kernel.usage.flops / count
        for passes in multiples:
            budget = Budget(round(1.1 * passes * one))
            own = taught(stream, seed, budget=budget)
            figures = {"accuracy": accuracy(own, test), "kernel": usual}
            figures["over_kernel"] = own.usage.flops / kernel.usage.flops
            yield Measured(f"{data}, {passes} passes", figures, seed)


def adapting_budgets(request: Request) -> Results:
    """A case is a data set. Each budget is in FLOPs, with a tenth to spare."""
    return in_processes(request, {data: partial(_by_budget, data) for data in PASSES})


def _timed(call: Callable, *arguments: object) -> float:
    started = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - started


def adapting_times(request: Request) -> Results:
    """The first call loads the model, and is left out. Predictions take turns with `kernel`'s."""
    torch.set_num_threads(1)
    root = request.data("real").parent
    for data, count in (("trec", 1000), ("signs", 150), ("banking77", 2500)):
        if not request.wants(data):
            continue
        stream = shuffled(split(root, data, "train"), 1)[:count]
        own, kernel = taught(stream[:1], 1), taught(stream, 1, method="kernel")
        calls = np.array([_timed(own.learn_one, x, y) for x, y in stream[1:]])
        asked = [x for x, _ in split(root, data, "test")[: count // 3]]
        turns = [[_timed(one.predict_one, x) for one in (own, kernel)] for x in asked]
        figures = {"ratio": float(np.divide(*np.median(turns, 0))), "seconds": calls.sum()}
        name = f"{data}, {count:,} samples, {session_of(own).state.standing().encoder}"
        yield Measured(name, figures | {"slowest": calls.max() / calls.mean()})
