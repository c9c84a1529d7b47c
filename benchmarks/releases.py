"""The time of `predict_one` and `learn_one` on features, over that of the last release."""

import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from benchmarks.harness import ROOT, Measured, Request, Results

RELEASE = "d68dabd"
TURNS, SAMPLES = 60, 400
CALLS = ("predict_one", "learn_one")


def against_release(request: Request) -> Results:
    """Each tree has a process, and they take turns on ImageSegments."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as workers:
        archive = subprocess.check_output(["git", "archive", RELEASE, "streamcl"], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
        both = [
            workers.enter_context(subprocess.Popen([sys.executable, "-m", __name__, tree], **pipes))
            for tree in (str(ROOT), folder)
        ]
        seconds = np.zeros((TURNS, 2, len(CALLS)))
        for turn in range(TURNS):
            for side in (0, 1)[:: -1 if turn % 2 else 1]:
                print(file=both[side].stdin, flush=True)
                seconds[turn, side] = list(map(float, both[side].stdout.readline().split()))
    ours, theirs = seconds[1:].transpose(1, 2, 0)
    for call, times, ratios in zip(CALLS, ours, ours / theirs, strict=True):
        low, median, high = np.quantile(ratios, [0.25, 0.5, 0.75])
        figures = {"p50": np.median(times) / SAMPLES, "ratio": median, "quartiles": [low, high]}
        yield Measured(f"{call}, over {RELEASE}", figures)


def work(tree: str) -> None:
    """One turn for each line that it is given."""
    sys.path.insert(0, tree)
    import torch
    from river import datasets

    import streamcl

    assert Path(streamcl.__file__).is_relative_to(tree)
    torch.set_num_threads(1)
    learner, stream = streamcl.create(device="cpu"), cycle(list(datasets.ImageSegments()))
    for _ in sys.stdin:
        predicting = learning = 0.0
        for x, y in islice(stream, SAMPLES):
            started = time.perf_counter()
            learner.predict_one(x)
            predicted = time.perf_counter()
            learner.learn_one(x, y)
            predicting += predicted - started
            learning += time.perf_counter() - predicted
        print(predicting, learning, flush=True)


if __name__ == "__main__":
    work(sys.argv[1])
