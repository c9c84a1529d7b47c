"""Made-up tables, each with one trait of real ones, for the default with no options."""

import datetime as dt
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

import streamcl
from benchmarks.harness import Request, Results
from benchmarks.real import in_parallel

GENRES = "action horror comedy drama romance western musical thriller".split()


def taught(rows: Iterable[tuple], seed: int, **options: object) -> streamcl.Learner:
    learner = streamcl.create(seed=seed, device="cpu", **options)
    for x, y in rows:
        learner.learn_one(x, y)
    return learner


def accuracy(train: Iterable[tuple], test: list[tuple], seed: int) -> dict:
    learner = taught(train, seed)
    return {"accuracy": float(np.mean([learner.predict_one(x) == y for x, y in test]))}


def answered(train: Iterable[tuple], x: dict, truth: float, seed: int) -> dict:
    return {"over_true": taught(train, seed, target="number").predict_one(x) / truth}


def named(values: np.ndarray) -> dict:
    return {f"x{place}": value for place, value in enumerate(values.tolist())}


def sentinels(seed: int) -> dict:
    xs = (rng := np.random.default_rng(seed)).normal(size=(5000, 3))
    ys = (xs @ [1, -1, 0.5] > 0).tolist()
    xs[:3000][rng.random((3000, 3)) < 0.02] = -9999
    rows = list(zip(map(named, xs), ys, strict=True))
    return accuracy(rows[:3000], rows[3000:], seed)


def new_unit(seed: int, centre: float) -> dict:
    xs = np.random.default_rng(seed).normal([centre, 0, 0], size=(3500, 3))
    ys, learner, right = (xs[:, 0] > centre).tolist(), taught([], seed, horizon=1), []
    xs[2000:, 0] /= 1000
    for x, y in zip(map(named, xs), ys, strict=True):
        right.append(learner.predict_one(x) == y)
        learner.learn_one(x, y)
    return {"accuracy": float(np.mean(right[3000:]))}


def tripled(seed: int, draw: Callable, asked: float) -> dict:
    rows = [({"x": x}, 3 * x) for x in draw(np.random.default_rng(seed), size=3000).tolist()]
    return answered(rows, {"x": asked}, 3 * asked, seed)


def rare_flag(seed: int, written: Callable) -> dict:
    rng = np.random.default_rng(seed)
    flags, noise = (rng.random(20_000) < 1 / 500).tolist(), rng.normal(size=(20_000, 2)).tolist()
    rows = [
        ({"a": a, "flag": written(flag)}, 10 + error + 100 * flag)
        for flag, (a, error) in zip(flags, noise, strict=True)
    ]
    return answered(rows, {"a": 0.0, "flag": written(True)}, 110, seed)


def new_level(seed: int) -> dict:
    pairs = enumerate(np.random.default_rng(seed).normal(size=(6000, 2)).tolist())
    rows = [({"a": a}, 10 + a + error / 3 + 1000 * (n >= 3000)) for n, (a, error) in pairs]
    return answered(rows, {"a": 0.0}, 1010, seed)


def daytime(seed: int) -> dict:
    """In time order, and asked about the weeks that follow."""
    hours = np.random.default_rng(seed).exponential(0.7, 4000).cumsum().tolist()
    times = [dt.datetime(2026, 3, 1) + dt.timedelta(hours=hour) for hour in hours]
    rows = [({"at": time}, 8 <= time.hour < 20) for time in times]
    return accuracy(rows[:3000], rows[3000:], seed)


def quoted(seed: int, written: Callable) -> dict:
    amounts = np.random.default_rng(seed).lognormal(7, 1, 4000).round(2).tolist()
    train = [({"amount": written(amount)}, amount > 1200) for amount in amounts[:3000]]
    test = [({"amount": f"{amount:.2f}"}, amount > 1200) for amount in amounts[3000:]]
    return accuracy(train, test, seed)


def genres(seed: int) -> dict:
    rng = np.random.default_rng(seed)
    lists = [rng.choice(GENRES, rng.integers(1, 4), replace=False).tolist() for _ in range(3000)]
    rows = [({"genres": own}, "horror" in own) for own in lists]
    return accuracy(rows[:2000], rows[2000:], seed)


def wide(seed: int, first: list[tuple]) -> dict:
    xs = np.random.default_rng(seed).normal(size=(6000, 200))
    rows = list(
        zip(map(named, xs), (xs[:, 150] * xs[:, 199] + xs[:, 120] > 0).tolist(), strict=True)
    )
    return accuracy(first + rows[:5000], rows[5000:], seed)


def awkward_tables(request: Request) -> Results:
    yield from in_parallel(request, CASES)


CASES = {
    "−9999 in 2% of the training cells": sentinels,
    "A column divided by 1,000, round 0": partial(new_unit, centre=0),
    "The same, round 5": partial(new_unit, centre=5),
    "y = 3x on 0 to 100, asked at 200": partial(
        tripled, draw=partial(np.random.Generator.uniform, high=100), asked=200
    ),
    "y = 3x on a log-normal x, asked at 3,000": partial(
        tripled, draw=partial(np.random.Generator.lognormal, mean=3, sigma=1.5), asked=3000
    ),
    "100 more where a flag is set, in 1 row of 500": partial(rare_flag, written=float),
    "The same, with the flag as a string": partial(rare_flag, written=str),
    "y rises by 1,000 deviations": new_level,
    "Whether a time is between 8 and 20 o'clock": daytime,
    "An amount in quotes": partial(quoted, written="{:.2f}".format),
    "The same, only asked so": partial(quoted, written=float),
    "A list of genres": genres,
    "200 columns": partial(wide, first=[]),
    "The same, after a first dict of one key": partial(wide, first=[({"x0": 0.0}, True)]),
}
