"""How far back the default's weight average should reach, on validation data.

An average does not steer the training, so one run can carry several, outside its budget.
"""

from pathlib import Path

import numpy as np
import torch

import streamcl
from benchmarks.harness import VALIDATION_SEEDS, Measured, Request, Results
from streamcl.budget.spec import as_budget, overridden
from streamcl.data.splits import open_splits
from streamcl.data.streams import make_stream
from streamcl.engine.model.copies import ModelEma
from streamcl.learner.public import session_of

BUDGETS, DECAYS = ("41.4M", "1G"), (0.99, 0.995, 0.998)
EVALUATED_EVERY = 2350


def accuracy_of(average: ModelEma, learner: streamcl.Learner, samples: list) -> float:
    weights = session_of(learner).state.engine.weights
    usual = weights.serving_network, weights.prepared
    weights.serving_network, weights.prepared = average.network, None
    found = learner.predict_many(image for image, _ in samples)
    weights.serving_network, weights.prepared = usual
    return float(np.mean(np.array(found) == [label for _, label in samples]))


def follow(average: ModelEma, steps: int) -> None:
    if average.network.head.weight.shape != average.live.head.weight.shape:
        average.grow(len(average.live.head.weight))
    average.add_class()
    while average.steps < steps:
        average.update()


def averages(request: Request) -> Results:
    """A case here is a budget."""
    for flops in filter(request.wants, BUDGETS):
        yield from _at(flops, request.data("cifar10"), VALIDATION_SEEDS[0])


def _at(flops: str, data: Path, seed: int) -> Results:
    torch.set_num_threads(1)
    splits = open_splits(data, 0.06, seed=seed)
    stream, held = make_stream(splits.train, "gaussian", seed).samples, splits.test
    validation = [(held.sample(row), held.label(row)) for row in range(len(held))]
    budget = overridden(as_budget("cifar10-tiny"), flops, None, None)
    learner = streamcl.create(budget=budget, seed=seed)
    curves: dict[ModelEma, list[float]] = {}
    for row in range(len(stream)):
        learner.learn_one(stream.sample(row), stream.label(row))
        engine = session_of(learner).state.engine
        if not curves:
            own = engine.weights.model_copies["average"]
            curves = {ModelEma(own.live, own.names, d, own.span): [] for d in DECAYS}
        for average in curves:
            follow(average, engine.ledger.steps_by_depth.total())
        if (row + 1) % EVALUATED_EVERY == 0:
            seen = [sample for sample in validation if sample[1] in learner.classes]
            for average, curve in curves.items():
                curve.append(accuracy_of(average, learner, seen))
    for average, curve in curves.items():
        figures = {"a_auc": float(np.mean(curve)), "a_last": curve[-1]}
        yield Measured(f"{flops} a sample, decay {average.decay}", figures, seed)
