"""The default on tables, over an earlier release's in the same run.

This module imports streamcl late, since a contender chooses which one it gets.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pandas
import torch
from river import datasets

from benchmarks.harness import ROOT, Measured, Request, Results
from benchmarks.turns import Contender, Work, take_turns

RELEASE = "041ffa2"
TURN_ROWS, TURNS = 100, 20
FIRST_ANSWER = (
    "import streamcl; x = {'a': 1.0}; c = streamcl.create(); c.learn_one(x, 1); c.predict_one(x)"
)


@contextmanager
def released() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        # That release kept its presets beside the package.
        Path(folder, "streamcl/budget/presets").symlink_to("../../budgets")
        yield Path(folder)


def rows_of(path: Path | None) -> list[tuple]:
    if not path:
        return list(datasets.ImageSegments())
    frame = pandas.read_csv(path)
    return list(zip(frame.drop(columns="label").to_dict("records"), frame.label, strict=True))


def learning(tree: Path, path: Path | None, variant: str = "", **options: object) -> Work:
    sys.path.insert(0, str(tree))
    import streamcl

    assert Path(streamcl.__file__).is_relative_to(tree)
    torch.set_num_threads(1)
    rows = enumerate(cycle(rows_of(path)))
    learner = streamcl.create(seed=1, device="cpu", **options)
    for turn in range(sys.maxsize):
        learner = learner.refit() if (variant, turn) == ("After refit", 1) else learner
        for number, (x, y) in islice(rows, TURN_ROWS):
            learner.predict_one(x)
            key = number if variant == "With keys" else None
            learner.learn_one(x, [y] if "target" in options else y, key=key)
        yield 0


def seconds_of(code: str, tree: Path, cache: str) -> float:
    started, environment = time.perf_counter(), os.environ | {"NUMBA_CACHE_DIR": cache}
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=tree, check=True)
    return time.perf_counter() - started


def over_release(request: Request) -> Results:
    """Predicting and then learning a row, and a new process up to its first answer."""
    tables = {n: request.data("real") / f"{n}.csv" for n in ("elec2", "weather", "outdoor")}
    cases = {
        name: partial(learning, path=path, horizon=1)
        for name, path in (tables | {"ImageSegments": None}).items()
    }
    for name in ("After refit", "With keys"):
        cases[name] = partial(learning, path=tables["elec2"], variant=name)
    cases["Lists of labels"] = partial(learning, path=tables["elec2"], target="labels")
    with released() as old:
        trees = {"now": ROOT, "then": old}
        for name in filter(request.wants, cases):
            pair = {at: Contender(partial(cases[name], tree), 2, 10) for at, tree in trees.items()}
            now, then = take_turns(pair, TURNS).values()
            micro, ratio = np.median(now.seconds) / TURN_ROWS, np.median(now.over(then))
            yield Measured(name, {"microseconds": micro, "ratio": ratio})
        if request.wants("First answer"):
            yield from first_answers(trees)


def first_answers(trees: dict[str, Path]) -> Results:
    turns = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            turns.append([seconds_of(FIRST_ANSWER, t, cache) for t in [*trees.values()] * 2])
    for place, name in ((0, "First answer, compiling"), (2, "First answer, from the cache")):
        seconds = statistics.median(turn[place] for turn in turns)
        ratio = statistics.median(turn[place] / turn[place + 1] for turn in turns)
        yield Measured(name, {"seconds": seconds, "ratio": ratio})
