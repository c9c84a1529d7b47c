"""What the benchmarks of the pretrained default share: the data, the rival and the processes."""

import csv
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from unittest import mock
from weakref import WeakSet

import numpy as np
import pandas
import torch
from PIL import Image

import streamcl
from benchmarks import ten_lines
from benchmarks.harness import TEST_SEEDS, Measured, Request, Results
from streamcl.engine.model.network import Network
from streamcl.recipes.adaptive import schedule
from streamcl.recipes.adaptive.adapters import Adapters
from streamcl.recipes.kernel import points

#: From the data's folder and a seed, to rows.
Job = Callable[[Path, int], Iterable[Measured]]
_features: dict[object, torch.Tensor] = {}
_adapted = WeakSet[Network]()


@cache
def split(root: Path, name: str, part: str) -> list[tuple]:
    if name == "cifar100-small":
        table = pandas.read_parquet(next((root / name).rglob(f"{part}*.parquet")))
        images = (Image.open(io.BytesIO(one["bytes"])).copy() for one in table["img"])
        return list(zip(images, table.filter(like="label").iloc[:, 0].tolist(), strict=True))
    if (folder := root / "real" / name / part).is_dir():
        return [(Image.open(path).copy(), path.parent.name) for path in sorted(folder.glob("*/*"))]
    return rows_of(folder.with_suffix(".csv"))


def rows_of(path: Path) -> list[tuple]:
    with path.open(encoding="utf-8") as file:
        if path.suffix == ".csv":
            return [(row["text"], row["label"]) for row in csv.DictReader(file)]
        return [(row["text"], row["labels"]) for row in map(json.loads, file)]


def shuffled(rows: list, seed: int) -> list:
    return [rows[n] for n in np.random.default_rng(seed).permutation(len(rows))]


def taught(rows: list[tuple], seed: int, **options: object) -> streamcl.Learner:
    learner = streamcl.create(seed=seed, device="cpu", **options)
    for x, y in rows:
        learner.learn_one(x, y)
    return learner


def accuracy(learner: streamcl.Learner, test: list[tuple]) -> float:
    xs, ys = zip(*test, strict=True)
    return float(np.mean(np.array(learner.predict_many(xs)) == ys))


def gaussian(rows: list[tuple], seed: int, sigma: float = 0.1) -> list[tuple]:
    """The order of `streamcl run --stream gaussian`: each class rises and fades."""
    rng = np.random.default_rng(seed)
    names, classes = np.unique([y for _, y in rows], return_inverse=True)
    times = rng.normal(rng.permutation(len(names))[classes] / len(names), sigma)
    return [rows[n] for n in times.argsort()]


def rival(train: list[tuple], test: list[tuple]) -> float:
    (xs, ys), (asked, truths) = zip(*train, strict=True), zip(*test, strict=True)
    encode = ten_lines.of_texts if isinstance(xs[0], str) else ten_lines.of_images
    return ten_lines.fitted(encode(xs), ys).score(encode(asked), truths)


@contextmanager
def frozen_passes_kept() -> Iterator[None]:
    """From one learner to the next. It saves time, and changes no result and no bill."""
    usual = points.encoded

    def once(network: Network, batch: torch.Tensor) -> torch.Tensor:
        if network in _adapted:
            return usual(network, batch)
        weights = sum(map(torch.numel, network.backbone.parameters()))
        route = weights, network.quantises, network.inputs.shape[1]
        key = route, batch.shape, hash(batch.numpy().tobytes())
        if key not in _features:
            _features[key] = usual(network, batch)
        return _features[key]

    def noted(adapters: Adapters, make: Callable = Adapters.encoder) -> Network:
        _adapted.add(network := make(adapters))
        return network

    with (
        mock.patch.object(Adapters, "encoder", noted),
        mock.patch.object(points, "encoded", once),
        mock.patch.object(schedule, "encoded", once),
    ):
        yield


def _alone(job: Job, root: Path, seed: int) -> list[Measured]:
    torch.set_num_threads(1)
    logging.getLogger("streamcl").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        return list(job(root, seed))


def in_processes(
    request: Request, jobs: dict[str, Job], seeds: Sequence[int] = TEST_SEEDS
) -> Results:
    """Each case and seed on one core."""
    root = request.data("real").parent
    with (
        mock.patch.dict("os.environ", OMP_NUM_THREADS="1"),
        ProcessPoolExecutor(request.jobs, get_context("spawn")) as pool,
    ):
        started = [
            pool.submit(_alone, jobs[case], root, seed)
            for case in filter(request.wants, jobs)
            for seed in request.seeds or seeds
        ]
        for done in as_completed(started):
            yield from done.result()
