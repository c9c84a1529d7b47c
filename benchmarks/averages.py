"""How far back the default's weight average should reach, on validation data.

An average does not steer the training, so one run can carry several, outside its budget.
"""

import json

import numpy as np
import torch
from accuracy import FORMAT_VERSION
from common import RESULTS, parser, percent, print_table
from studies import VALIDATION_SEEDS

import streamcl
from streamcl.budget.spec import as_budget, overridden
from streamcl.data.splits import open_splits
from streamcl.data.streams import make_stream
from streamcl.engine.model.copies import ModelEma
from streamcl.learner.public import session_of

DECAYS = (0.99, 0.995, 0.998, 0.999, 0.9995)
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


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--flops-per-sample", default="1G")
    options.add_argument("--backbone", help="in place of the default's choice")
    options.add_argument("--decays", nargs="+", type=float, default=DECAYS)
    given, seed = options.parse_args(), VALIDATION_SEEDS[0]
    torch.set_num_threads(1)
    splits = open_splits(given.data, 0.06, seed=seed)
    stream, held = make_stream(splits.train, "gaussian", seed).samples, splits.test
    validation = [(held.sample(row), held.label(row)) for row in range(len(held))]
    budget = overridden(as_budget("cifar10-tiny"), given.flops_per_sample, None, None)
    learner = streamcl.create(backbone=given.backbone or "auto", budget=budget, seed=seed)
    curves: dict[ModelEma, list[float]] = {}
    for row in range(len(stream)):
        learner.learn_one(stream.sample(row), stream.label(row))
        engine = session_of(learner).state.engine
        if not curves:
            own = engine.weights.model_copies["average"]
            curves = {ModelEma(own.live, own.names, d, own.span): [] for d in given.decays}
        for average in curves:
            follow(average, engine.ledger.steps_by_depth.total())
        if (row + 1) % EVALUATED_EVERY == 0:
            seen = [sample for sample in validation if sample[1] in learner.classes]
            for average, curve in curves.items():
                curve.append(accuracy_of(average, learner, seen))
            print(row + 1, *(percent(curve[-1:]) for curve in curves.values()), flush=True)
    usage = learner.usage
    records = [
        {
            "format_version": FORMAT_VERSION,
            "decay": average.decay,
            "reach": round(len(stream) / usage.steps / (1 - average.decay)),
            "curve": curve,
            "rule_changes": usage.rule_changes,
        }
        for average, curve in curves.items()
    ]
    name = "-".join(filter(None, ("averages", given.flops_per_sample, given.backbone)))
    path = RESULTS / f"{name.replace(':', '')}.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    rows = [
        [r["decay"], r["reach"], percent([np.mean(r["curve"])]), percent(r["curve"][-1:])]
        for r in records
    ]
    print_table(["Decay", "Reach in samples", "Mean accuracy", "A_last"], rows)
    print("Changes of rule found:", usage.rule_changes)


if __name__ == "__main__":
    main()
