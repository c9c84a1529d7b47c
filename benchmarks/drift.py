"""Rules that change, probabilities, unknowns and numbers, beside River's forests."""

import argparse
import json
import random
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from common import percent, print_table
from river import datasets, forest, preprocessing
from river.datasets import synth
from studies import TEST_SEEDS, VALIDATION_SEEDS

import streamcl
from streamcl.data.splits import open_splits

BEFORE, AFTER = 3000, 2000
#: Each generator's argument, and its values before and after the change.
RULES = {
    "Sine": (synth.Sine, "classification_function", 0, 1),
    "STAGGER": (synth.STAGGER, "classification_function", 0, 2),
    "Agrawal": (synth.Agrawal, "classification_function", 0, 2),
    "SEA": (synth.SEA, "variant", 0, 3),
}
MINILM = "hf:sentence-transformers/all-MiniLM-L6-v2"


def answers(model, stream) -> list:
    found = []
    for x, y in stream:
        found.append(model.predict_one(x))
        model.learn_one(x, y)
    return found


def rules(given) -> None:
    """Accuracy in the 2,000 samples after a change of rule."""
    models = {
        "default": lambda seed: streamcl.RiverClassifier(seed=seed, settings=given.set),
        "drift=False": lambda seed: streamcl.RiverClassifier(seed=seed, settings={"drift": False}),
        "River's forest": lambda seed: forest.ARFClassifier(seed=seed),
    }
    rows = []
    for name, (generator, argument, *values) in RULES.items():
        scores = {model: [] for model in given.models or models}
        for seed in given.seeds:
            parts = (generator(**{argument: v}, seed=seed + 1000 * n) for n, v in enumerate(values))
            stream = list(chain(*map(islice, parts, (BEFORE, AFTER))))
            for model, found in scores.items():
                right = np.equal(answers(models[model](seed), stream), [y for _, y in stream])
                found.append(right[BEFORE:].mean())
        rows.append([name, *map(percent, scores.values())])
    print_table(["Stream", *scores], rows)


def numbers(given) -> None:
    """Mean absolute error, test-then-train."""
    models = {
        "default": lambda seed: streamcl.RiverRegressor(seed=seed, settings=given.set),
        "River's forest": lambda seed: (
            preprocessing.StandardScaler() | forest.ARFRegressor(seed=seed)
        ),
    }
    streams = {
        "TrumpApproval": lambda seed: datasets.TrumpApproval(),
        "Friedman": lambda seed: synth.FriedmanDrift("gra", (2000, 4000), seed=seed).take(6000),
    }
    rows = []
    for name, make in streams.items():
        errors = {model: [] for model in given.models or models}
        for seed in given.seeds:
            stream = list(make(seed))
            for model, found in errors.items():
                gaps = np.subtract(answers(models[model](seed), stream), [y for _, y in stream])
                found.append(np.abs(gaps).mean())
        rows.append([name, *(f"{np.mean(found):.2f}" for found in errors.values())])
    print_table(["Stream", *errors], rows)


def calibration_error(learner: streamcl.Learner, stream: list) -> list[str]:
    """Test-then-train, in ten bins of confidence."""
    outcomes = []
    for x, y in stream:
        if chances := learner.predict_proba_one(x):
            outcomes.append((max(chances.values()), max(chances, key=chances.get) == y))
        learner.learn_one(x, y)
    sure, right = np.array(outcomes).T
    gaps = np.bincount((10 * sure).astype(int).clip(max=9), sure - right)
    return [percent([right.mean()]), f"{np.abs(gaps).sum() / len(sure):.3f}"]


def segments(given) -> None:
    """Accuracy and expected calibration error on ImageSegments."""
    stream = list(datasets.ImageSegments())
    learners = (streamcl.create(seed=seed, settings=given.set) for seed in given.seeds)
    print_table(["Accuracy", "Error"], [calibration_error(one, stream) for one in learners])


def router(given) -> None:
    """The default on MiniLM learns AG News, and is then shown test texts."""

    def texts(split: str, task: str) -> list:
        rows = map(json.loads, (given.data / "text4" / f"{split}.jsonl").read_text().splitlines())
        return [(row["text"], row["label"]) for row in rows if row["task"].lower() == task]

    learner, stream = streamcl.create(backbone=MINILM), texts("train", "agnews")
    random.Random(1).shuffle(stream)
    row = calibration_error(learner, stream)
    for task in ("yelp", "agnews"):
        found = learner.predict_many([x for x, _ in texts("test", task)], reject=0.05)
        row.append(percent([found.count(None) / len(found)]))
    print_table(["Accuracy", "Error", "Yelp refused", "AG News refused"], [row])


def swap(given) -> None:
    """CIFAR-10, shuffled, at cifar10-tiny. Two classes swap labels halfway."""
    splits, rows = open_splits(given.data / "cifar10"), []
    train, test, seed = splits.train, splits.test, given.seeds[0]
    rng = np.random.default_rng(seed)
    order, pair = rng.permutation(len(train)), rng.choice(train.names, 2, replace=False).tolist()
    for case, swapped in (("no swap", {}), ("a swap", dict(zip(pair, pair[::-1], strict=True)))):
        learner = streamcl.create(budget="cifar10-tiny", seed=seed, settings=given.set)
        for place, row in enumerate(order):
            label = train.label(row)
            late = place >= len(order) // 2
            learner.learn_one(train.sample(row), swapped.get(label, label) if late else label)
        truth = [swapped.get(test.label(row), test.label(row)) for row in range(len(test))]
        right = np.array(learner.predict_many(map(test.sample, range(len(test))))) == truth
        two = np.isin(truth, pair)
        scores = (percent([right[part].mean()]) for part in (two, ~two))
        rows.append([case, *scores, learner.usage.rule_changes])
    print_table([" and ".join(pair), "Those two", "The other eight", "Changes found"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (rules, numbers, segments, router, swap)}
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--data", type=Path, help="has cifar10 and text4; for router and swap")
    options.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options.add_argument("--models", nargs="+", help="only these columns")
    options.add_argument("--set", type=json.loads, default={}, help="settings, as JSON")
    options.add_argument("--tune", action="store_true", help="with another seed")
    given = options.parse_args()
    given.seeds = VALIDATION_SEEDS if given.tune else TEST_SEEDS
    torch.set_num_threads(1)
    for name in given.only:
        print(f"{parts[name].__doc__}\n", flush=True)
        parts[name](given)


if __name__ == "__main__":
    main()
