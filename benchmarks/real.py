"""Real tables in time order, and the made-up streams that show one property each.

Every learner has no option set but its horizon.
"""

import csv
import math
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from river import datasets

import streamcl
from benchmarks.harness import TEST_SEEDS, Measured, Request, Results

TABLES, HORIZONS = ("elec2", "weather", "outdoor"), (1, 50)
FOREST = "river:forest.ARFClassifier"
torch.set_num_threads(1)


def in_parallel(request: Request, cases: dict) -> Results:
    """Each case is a function from a seed to its figures."""
    wanted = list(product(filter(request.wants, cases), request.seeds or TEST_SEEDS))
    with ProcessPoolExecutor(request.jobs, get_context("spawn")) as pool:
        running = [pool.submit(cases[case], seed) for case, seed in wanted]
        for (case, seed), future in zip(wanted, running, strict=True):
            yield Measured(case, future.result(), seed)


def on_table(path: Path, options: dict, seed: int) -> dict:
    result = streamcl.evaluate(path, seed=seed, device="cpu", **options)
    found = result["prequential"]
    if "mean_absolute_error" in found:
        return {"mean_error": found["mean_absolute_error"], "last_error": found["last_value_error"]}
    figures = {key: found[key] for key in ("accuracy", "balanced_accuracy", "log_loss", "kappa")}
    own = {} if "method" in options else {"rule_changes": result["rule_changes"]}
    return figures | own | {"last_label": found["last_label_accuracy"]}


def real_streams(request: Request) -> Results:
    """As `streamcl run --horizon N` scores them."""
    folder, cases = request.data("real"), {}
    for horizon, name in product(HORIZONS, TABLES):
        for model, options in (("streamcl", {}), ("forest", {"method": FOREST})):
            run = partial(on_table, folder / f"{name}.csv", options | {"horizon": horizon})
            cases[f"{name}, horizon {horizon}, {model}"] = run
    with (folder / "bike.csv").open(encoding="utf-8") as file:
        inputs = [name for name in next(csv.reader(file)) if name not in ("dteday", "target")]
    rival = {"method": "river:preprocessing.StandardScaler|forest.ARFRegressor"}
    for model, options in (("streamcl", {}), ("forest", rival)):
        options = options | {"target": "number", "columns": inputs}
        cases[f"bike, {model}"] = partial(on_table, folder / "bike.csv", options)
    yield from in_parallel(request, cases)


def clicks(horizon: int | None, seed: int) -> dict:
    """One in 30, on 10,000 samples. One of the five features says something."""
    rng, chances = np.random.default_rng(seed), []
    xs = rng.normal(size=(10_000, 5))
    ys = rng.random(len(xs)) < 1 / (1 + np.exp(3.82 - xs[:, 0]))
    learner = streamcl.create(horizon=horizon, seed=seed, device="cpu")
    for x, y in zip(xs, ys, strict=True):
        chances.append(learner.predict_proba_one(x).get(True, 0))
        learner.learn_one(x, y)
    given = np.where(ys, chances, 1 - np.array(chances)).clip(1e-6)
    rate = ys.mean()
    constant = -rate * math.log(rate) - (1 - rate) * math.log1p(-rate)
    return {
        "over_true": np.mean(chances) / rate,
        "log_loss": -np.log(given).mean(),
        "constant_loss": constant,
    }


def claims(horizon: int | None, seed: int) -> dict:
    """Nine targets in ten are zero, on 10,000 samples."""
    rng, total = np.random.default_rng(seed), 0.0
    xs = rng.normal(size=(10_000, 4))
    ys = rng.lognormal(4, 0.8, len(xs)) * (rng.random(len(xs)) < 0.2 / (1 + np.exp(-2 * xs[:, 0])))
    learner = streamcl.create(target="number", horizon=horizon, seed=seed, device="cpu")
    for x, y in zip(xs, ys, strict=True):
        total += learner.predict_one(x) or 0
        learner.learn_one(x, y)
    return {"over_true": total / ys.sum()}


def rates(request: Request) -> Results:
    streams = {"One click in 30": clicks, "Mostly zeros": claims}
    cases = {
        f"{name}, horizon {horizon}": partial(run, horizon)
        for (name, run), horizon in product(streams.items(), (None, 1))
    }
    yield from in_parallel(request, cases)


def cities(kinds: int, seed: int, with_ids: bool = False) -> Iterator[tuple[dict, bool]]:
    rng = np.random.default_rng(seed)
    labels = rng.random(kinds) < 0.5
    for number in range(2**62):
        city, ids = rng.integers(kinds), {"id": f"u{number}"} if with_ids else {}
        yield {"city": f"c{city}", "noise": rng.normal(), **ids}, bool(labels[city])


def sorted_segments(_seed: int) -> tuple[list, list]:
    rows = list(datasets.ImageSegments())
    return sorted(rows[:1800], key=lambda row: row[1]), rows[1800:]


def segments_by_a_column(_seed: int) -> tuple[list, list]:
    rows = list(datasets.ImageSegments())
    return sorted(rows[:1800], key=lambda row: row[0]["intensity-mean"]), rows[1800:]


def some_cities(kinds: int, with_ids: bool, seed: int) -> tuple[list, list]:
    rows = [
        row for _, row in zip(range(10 * kinds + 1000), cities(kinds, seed, with_ids), strict=False)
    ]
    return rows[:-1000], rows[-1000:]


def on_held_out(split: partial, model: str, seed: int) -> dict:
    train, test = split(seed)
    make = streamcl.create if model == "create()" else streamcl.RiverClassifier
    learner = make(seed=seed, device="cpu")
    for x, y in train:
        learner.learn_one(x, y)
    return {"accuracy": float(np.mean([learner.predict_one(x) == y for x, y in test]))}


def held_out(request: Request) -> Results:
    splits = {
        "ImageSegments sorted by class": partial(sorted_segments),
        "ImageSegments sorted by a column": partial(segments_by_a_column),
        "300 cities": partial(some_cities, 300, False),
        "300 cities and unique ids": partial(some_cities, 300, True),
    }
    pairs = product(splits, ("create()", "RiverClassifier()"))
    yield from in_parallel(
        request, {f"{n}, {m}": partial(on_held_out, splits[n], m) for n, m in pairs}
    )
