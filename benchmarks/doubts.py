"""How sure the default is on real data: after corrections, and with few or repeated texts."""

import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas

import streamcl
from benchmarks.harness import TEST_SEEDS, Measured, Request, Results
from benchmarks.real_sets import rows_of, shuffled, taught

Figures = Iterator[tuple[str, dict[str, float]]]


def intents(folder: Path, count: int, seed: int) -> list[list[tuple]]:
    """The training and the test rows of so many, each shuffled."""
    train, test = (rows_of(next(folder.glob(f"{split}*"))) for split in ("train", "test"))
    chosen = random.Random(seed).sample(sorted({y for _, y in train}), count)
    return [shuffled([row for row in rows if row[1] in chosen], seed) for rows in (train, test)]


def sureness(learner: streamcl.Learner, test: list[tuple]) -> dict[str, float]:
    chances = learner.predict_proba_many([x for x, _ in test])
    right = [max(own, key=own.get) == y for own, (_, y) in zip(chances, test, strict=True)]
    return {"accuracy": np.mean(right), "confidence": np.mean([max(p.values()) for p in chances])}


def agreement(one: list, other: list) -> dict[str, float]:
    return {"as_before": np.mean([a == b for a, b in zip(one, other, strict=True)])}


def forgotten(real: Path, seed: int) -> Figures:
    train, test = intents(real / "clinc150", 5, seed)
    names, asked = sorted({y for _, y in train}), [x for x, _ in test]
    wrong = [(x, names[names.index(y) - 1]) for x, y in train[70:90]]
    for target, form in (("class", str), ("labels", lambda y: [y])):
        learner = taught([(x, form(y)) for x, y in train[:70]], seed, target=target)
        before = learner.predict_many(asked)
        if target == "class":
            yield "70 texts", sureness(learner, test)
        learner.learn_many([x for x, _ in wrong], [form(y) for _, y in wrong], keys=range(20))
        learner.forget(keys=range(20))
        same = agreement(learner.predict_many(asked), before)
        if target == "class":
            yield "70 texts, and 20 wrong ones forgotten", sureness(learner, test) | same
        else:
            yield "The same with lists of labels", same


def few(real: Path, seed: int) -> Figures:
    train, test = intents(real / "clinc150", 20, seed)
    one_each = list({y: (x, y) for x, y in train}.values())
    yield "One text for each of 20 intents", sureness(taught(one_each, seed), test)
    train, test = intents(real / "clinc150", 6, seed)
    answers = taught(train[:60] * 4, seed).predict_many([x for x, _ in test], reject=0.05)
    yield "60 texts, four times over", {"refused_own": answers.count(None) / len(test)}


def typo(real: Path, seed: int) -> Figures:
    frame = pandas.read_csv(real / "elec2.csv", nrows=400)
    learner, xs = streamcl.create(seed=seed), frame.drop(columns="label")
    learner.learn_many(xs, frame.label, keys=range(400))
    before = learner.predict_many(xs)
    for label in ("up", frame.label[200]):
        learner.relabel(200, label)
    yield "elec2, with a typo relabelled back", agreement(learner.predict_many(xs), before)


def doubts(request: Request) -> Results:
    for seed in request.seeds or TEST_SEEDS:
        for trial in (forgotten, few, typo):
            for case, figures in trial(request.data("real"), seed):
                yield Measured(case, {name: float(x) for name, x in figures.items()}, seed)
