"""Why the fused loop reaches its arrays by address: what the same rules cost on numba's arrays."""

import time
from collections.abc import Callable

import numpy as np
import pandas
from numba import njit

import streamcl
from benchmarks.harness import Measured, Request, Results
from streamcl.core.jit import compiled
from streamcl.engine.recent.mixture import Slow
from streamcl.learner.public import session_of
from streamcl.rules.of_classes import observe_class
from streamcl.rules.window import search

ROWS, TURNS = 1000, 4


def seconds(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return (time.perf_counter() - started) / ROWS


def addresses(request: Request) -> Results:
    """The quick readers' work on a row. On arrays it is one loop, so no call hands them over."""
    look, observe = (compiled(rule).args[0] for rule in (search, observe_class))

    @njit(error_model="numpy")
    def on_arrays(asked, mixture, linear, window, found, embeddings, labels):
        for row in range(len(labels)):
            mixture.read_up_to[0] = 0
            look(window, embeddings[row], found)
            observe(asked, mixture, linear, window, found, embeddings[row], labels[row], 0)

    for name in filter(request.wants, ("elec2", "weather")):
        frame = pandas.read_csv(request.data("real") / f"{name}.csv")
        xs, ys = frame.drop(columns="label").to_numpy(), frame.label.factorize()[0]
        embeddings = ((xs - xs.mean(0)) / xs.std(0)).astype(np.float32)
        learners = [streamcl.create(seed=1, horizon=horizon) for horizon in (1, None, 1)]
        for learner in learners:
            learner.learn_many(xs[: 3 * ROWS], ys[: 3 * ROWS])
        mixture = session_of(learners.pop()).state.engine.schedule.mixture
        states = mixture._asked(Slow(embeddings[0], np.zeros(2), 1, None)), *mixture.states(2)
        on_arrays(*states, embeddings[:1], ys[:1])
        turns = []
        for start in range(3 * ROWS, (3 + TURNS) * ROWS, ROWS):
            rows = slice(start, start + ROWS)
            whole, without = (seconds(one.learn_many, xs[rows], ys[rows]) for one in learners)
            turns.append((whole, without + seconds(on_arrays, *states, embeddings[rows], ys[rows])))
        fused, public = np.median(turns, 0)
        yield Measured(name, {"microseconds": public, "ratio": public / fused})
