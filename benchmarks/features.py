"""Predicting each sample and then learning it, beside River's models."""

import json
import random
from functools import partial
from itertools import chain, islice, product

import numpy as np
import torch
from river import datasets, forest, preprocessing
from river.datasets import synth

import streamcl
from benchmarks.harness import TEST_SEEDS, Measured, Request, Results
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
CLASSIFIERS = {
    "streamcl": lambda seed: streamcl.RiverClassifier(seed=seed, device="cpu"),
    "adaptive random forest": lambda seed: forest.ARFClassifier(seed=seed),
}
REGRESSORS = {
    "streamcl": lambda seed: streamcl.RiverRegressor(seed=seed, device="cpu"),
    "adaptive random forest": lambda seed: (
        preprocessing.StandardScaler() | forest.ARFRegressor(seed=seed)
    ),
}
torch.set_num_threads(1)


def prequential(request: Request, streams: dict, models: dict):
    """For each stream, model and seed: the case, the seed, the answers and the truth."""
    for (name, make_stream), (model_name, make) in product(streams.items(), models.items()):
        if not request.wants(case := f"{name}, {model_name}"):
            continue
        for seed in request.seeds or TEST_SEEDS:
            model, answers, stream = make(seed), [], list(make_stream(seed))
            for x, y in stream:
                answers.append(model.predict_one(x))
                model.learn_one(x, y)
            yield case, seed, np.array(answers), np.array([y for _, y in stream])


def changing(generator: type, argument: str, before: int, after: int, seed: int):
    parts = (
        generator(**{argument: v}, seed=seed + 1000 * n) for n, v in enumerate((before, after))
    )
    return chain(*map(islice, parts, (BEFORE, AFTER)))


def drift_rules(request: Request) -> Results:
    """Accuracy in the 2,000 samples after a change of rule."""
    streams = {name: partial(changing, *rule) for name, rule in RULES.items()}
    for case, seed, answers, truth in prequential(request, streams, CLASSIFIERS):
        yield Measured(case, {"accuracy": float(np.mean((answers == truth)[BEFORE:]))}, seed)


def drift_numbers(request: Request) -> Results:
    streams = {
        "TrumpApproval": lambda seed: datasets.TrumpApproval(),
        "Friedman": lambda seed: synth.FriedmanDrift("gra", (2000, 4000), seed=seed).take(6000),
    }
    for case, seed, answers, truth in prequential(request, streams, REGRESSORS):
        yield Measured(case, {"mean_error": float(np.abs(answers - truth).mean())}, seed)


def calibration_of(learner: streamcl.Learner, stream: list) -> dict[str, float]:
    """In ten bins of confidence."""
    outcomes = []
    for x, y in stream:
        if chances := learner.predict_proba_one(x):
            outcomes.append((max(chances.values()), max(chances, key=chances.get) == y))
        learner.learn_one(x, y)
    sure, right = np.array(outcomes).T
    gaps = np.bincount((10 * sure).astype(int).clip(max=9), sure - right)
    return {"accuracy": right.mean(), "calibration_error": np.abs(gaps).sum() / len(sure)}


def calibration(request: Request) -> Results:
    """On MiniLM, the default learns AG News, and is then shown test texts with `reject`."""

    def texts(split: str, task: str) -> list:
        lines = (request.data("text4") / f"{split}.jsonl").read_text().splitlines()
        return [
            (r["text"], r["label"]) for r in map(json.loads, lines) if r["task"].lower() == task
        ]

    for seed in request.seeds or TEST_SEEDS:
        figures = calibration_of(streamcl.create(seed=seed), list(datasets.ImageSegments()))
        yield Measured("ImageSegments", figures, seed)
    learner, stream = streamcl.create(backbone=MINILM), texts("train", "agnews")
    random.Random(1).shuffle(stream)
    figures = calibration_of(learner, stream)
    for name, task in (("refused_other", "yelp"), ("refused_own", "agnews")):
        found = learner.predict_many([x for x, _ in texts("test", task)], reject=0.05)
        figures[name] = found.count(None) / len(found)
    yield Measured("AG News, on MiniLM", figures, 1)


def label_swap(request: Request) -> Results:
    """CIFAR-10, shuffled, at cifar10-tiny. Two classes swap labels halfway."""
    splits, rng = open_splits(request.data("cifar10")), np.random.default_rng(1)
    train, test = splits.train, splits.test
    order, pair = rng.permutation(len(train)), rng.choice(train.names, 2, replace=False).tolist()
    for case, swapped in (("No swap", {}), ("A swap", dict(zip(pair, pair[::-1], strict=True)))):
        if not request.wants(case):
            continue
        learner = streamcl.create(budget="cifar10-tiny", seed=1)
        for place, row in enumerate(order):
            label, late = train.label(row), place >= len(order) // 2
            learner.learn_one(train.sample(row), swapped.get(label, label) if late else label)
        truth = [swapped.get(test.label(row), test.label(row)) for row in range(len(test))]
        right = np.array(learner.predict_many(map(test.sample, range(len(test))))) == truth
        two = np.isin(truth, pair)
        figures = {"swapped": right[two].mean(), "others": right[~two].mean()}
        yield Measured(case, figures | {"rule_changes": learner.usage.rule_changes}, 1)
