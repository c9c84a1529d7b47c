"""What the encoders' pass in int8 costs in accuracy."""

from functools import partial
from pathlib import Path

from benchmarks.harness import TEST_SEEDS, Measured, Request, Results
from benchmarks.real_sets import accuracy, frozen_passes_kept, in_processes, shuffled, split, taught
from streamcl.learner.choice import MULTILINGUAL_MODEL

SETS = "banking77 clinc150 trec emotion sst2 germeval flowers eurosat signs".split()
LEARNED, MOST_ASKED = 1000, 3100


def _one_set(name: str, root: Path, _: int) -> Results:
    options = {"backbone": MULTILINGUAL_MODEL.name} if name == "germeval" else {}
    test = shuffled(split(root, name, "test"), 0)[:MOST_ASKED]
    with frozen_passes_kept():
        for seed in TEST_SEEDS:
            rows = shuffled(split(root, name, "train"), seed)[:LEARNED]
            own, plain = (
                accuracy(taught(rows, seed, method="kernel", settings=settings, **options), test)
                for settings in ({}, {"precision": "fp32"})
            )
            yield Measured(name, {"accuracy": own, "in_floats": plain, "gain": own - plain}, seed)


def int8(request: Request) -> Results:
    """`kernel` after at most 1,000 samples, with no options and with `precision=fp32`."""
    return in_processes(request, {name: partial(_one_set, name) for name in SETS}, seeds=[0])
