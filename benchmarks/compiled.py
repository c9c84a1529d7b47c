"""The default on tables beside River's forest, on one thread; and the time to a first answer."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
import pandas
import torch
from river import datasets, forest

import streamcl
from benchmarks.harness import ROOT, Measured, Request, Results
from benchmarks.real import TABLES, cities
from benchmarks.release import FIRST_ANSWER, seconds_of

TURN_ROWS, TIMED_ROWS = 500, 10_000


def loop(model: object, rows: list) -> int:
    """Returns the right answers."""
    right = 0
    for x, y in rows:
        right += model.predict_one(x) == y
        model.learn_one(x, y)
    return right


def timed(work: partial) -> tuple[float, object]:
    started, found = time.perf_counter(), work()
    return time.perf_counter() - started, found


def new_model(**options: object) -> streamcl.RiverClassifier:
    return streamcl.RiverClassifier(seed=1, device="cpu", **options)


def table_speed(request: Request) -> Results:
    """From the first row to the last, in turns of 500 rows. `learn_many` takes the whole frame."""
    torch.set_num_threads(1)
    loop(new_model(), [({"a": n}, n % 2) for n in range(50)])  # Imports are timed apart.
    frames = {name: pandas.read_csv(request.data("real") / f"{name}.csv") for name in TABLES}
    frames["ImageSegments"] = pandas.DataFrame(
        x | {"label": y} for x, y in datasets.ImageSegments()
    )
    for name in filter(request.wants, frames):
        xs, ys = frames[name].drop(columns="label"), frames[name].label
        rows = list(zip(xs.to_dict("records"), ys, strict=True))
        models, totals = (new_model(), forest.ARFClassifier(seed=1)), np.zeros((2, 2))
        for start in range(0, len(rows), TURN_ROWS):
            totals += [
                timed(partial(loop, model, rows[start : start + TURN_ROWS])) for model in models
            ]
        (ours, right), (theirs, their_right) = totals / len(rows)
        at_once = timed(partial(new_model().learner.learn_many, xs, ys))[0] / len(rows)
        times = {"microseconds": ours, "ratio": ours / theirs, "many_ratio": at_once / theirs}
        yield Measured(name, times | {"accuracy": right, "forest": their_right})


def numbers() -> Iterator[tuple[dict, bool]]:
    rng = np.random.default_rng(1)
    while True:
        x = rng.normal(size=8)
        yield dict(zip("abcdefgh", x.tolist(), strict=True)), bool(x[0] * x[1] + rng.normal() > 0)


def table_growth(_: Request) -> Results:
    """Each pair takes turns, once both memories are full or have 30,000 rows."""
    torch.set_num_threads(1)
    small, large = ({"budget": streamcl.Budget(memory=size)} for size in ("4MiB", "400MiB"))
    pairs = {
        "3,000 categories over 30": [({}, cities(kinds, 1), 30_000) for kinds in (3000, 30)],
        "400 MiB of memory over 4": [(large, numbers(), 420_000), (small, numbers(), 30_000)],
    }
    for name, pair in pairs.items():
        models, seconds = [new_model(**options) for options, _, _ in pair], np.zeros((2, 2))
        for model, (_, stream, count) in zip(models, pair, strict=True):
            for x, y in islice(stream, count):
                model.learn_one(x, y)
        for _turn in range(TIMED_ROWS // TURN_ROWS):
            for place, (model, (_, stream, _)) in enumerate(zip(models, pair, strict=True)):
                seconds[0, place] += timed(partial(loop, model, list(islice(stream, TURN_ROWS))))[0]
                xs, ys = zip(*islice(stream, TURN_ROWS), strict=True)
                seconds[1, place] += timed(
                    partial(model.learner.learn_many, pandas.DataFrame(xs), ys)
                )[0]
        ratios = dict(zip(("ratio", "many_ratio"), seconds[:, 0] / seconds[:, 1], strict=True))
        yield Measured(name, {"microseconds": seconds[0, 0] / TIMED_ROWS} | ratios)


_SCALING = """
import pathlib, time, numpy, streamcl
def taught(rows, columns):
    learner, rng, seconds = streamcl.create(device="cpu"), numpy.random.default_rng(1), 0
    for _ in range(rows // 500):
        xs = rng.normal(size=(500, columns))
        started = time.perf_counter()
        learner.learn_many(xs, xs[:, 0] * xs[:, 1] > 0)
        seconds += time.perf_counter() - started
    return seconds
taught(500, 2)
seconds, status = taught({}, {}), pathlib.Path("/proc/self/status").read_text()
print(seconds, status.partition("VmHWM:")[2].split()[0])
"""


def table_scaling(_: Request) -> Results:
    """Over 20,000 rows of 20 normal columns. Each size is learned in a process of its own."""

    def measured(rows: int, columns: int) -> np.ndarray:
        command = [sys.executable, "-c", _SCALING.format(rows, columns)]
        return np.array(subprocess.check_output(command, cwd=ROOT).split(), float)

    usual = measured(20_000, 20)
    sizes = {"Ten times the rows": (200_000, 20), "Ten times the columns": (20_000, 200)}
    for name, size in sizes.items():
        ratios = measured(*size) / usual
        yield Measured(name, {"ratio": ratios[0], "memory_ratio": ratios[1]})


def first_answer(_: Request) -> Results:
    """From a new process to a prediction on a dict."""
    rival = FIRST_ANSWER.replace("streamcl.create", "river.forest.ARFClassifier")
    rival = rival.replace("streamcl", "river.forest")
    with tempfile.TemporaryDirectory() as cache:
        seconds = partial(seconds_of, tree=ROOT, cache=cache)
        cold = seconds(FIRST_ANSWER)
        turns = [(seconds(FIRST_ANSWER), seconds(rival)) for _ in range(5)]
    warm, rivals = map(statistics.median, zip(*turns, strict=True))
    yield Measured("From the cache", {"seconds": warm, "ratio": warm / rivals})
    yield Measured("Compiling", {"seconds": cold, "ratio": cold / warm})
