"""Each interface beside its peer, in turns. It needs sentence-transformers and vowpalwabbit."""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import starmap
from pathlib import Path
from unittest import mock

import httpx
import pandas
import polars
import torch

import streamcl
from benchmarks import real_sets, ten_lines
from benchmarks.compiled import loop
from benchmarks.harness import Measured, Request, Results, command
from benchmarks.live_common import server, started

TURNS = 5
#: A case's name, and the work of both sides for a turn's number.
Pairs = Iterator[tuple[str, Callable[[int], object], Callable[[int], object]]]
_LOOP = """
import csv, sys, streamcl
learner = streamcl.create(horizon=1)
for row in csv.DictReader(open(sys.argv[1])):
    y, x = row.pop("label"), {name: float(cell) for name, cell in row.items()}
    learner.predict_one(x)
    learner.learn_one(x, y)
"""
_ECHO = """
import sys, fastapi, uvicorn
app = fastapi.FastAPI()
@app.post("/predict")
async def echo(body: dict): return body
uvicorn.run(app, port=int(sys.argv[1]), log_level="error")
"""


def part(items: Sequence, size: int, turn: int) -> Sequence:
    return items[turn * size : (turn + 1) * size]


def each(call: Callable, items: Sequence, size: int) -> Callable[[int], object]:
    return lambda turn: list(map(call, part(items, size, turn)))


def texts(root: Path) -> Pairs:
    from sentence_transformers import SentenceTransformer

    peer = SentenceTransformer(ten_lines.TEXT_MODEL, device="cpu")
    rows = real_sets.shuffled(real_sets.split(root, "banking77", "train"), 1)
    learner, (xs, ys) = (
        real_sets.taught(rows[:1000], 1, method="kernel"),
        zip(*rows[1000:], strict=True),
    )

    def in_batches(turn: int) -> object:
        return peer.encode(list(part(xs, 200, turn)))

    yield (
        "A text, `predict_one`, over `encode`",
        each(learner.predict_one, xs, 50),
        each(peer.encode, xs, 50),
    )
    yield (
        "Texts, `predict_many`, over `encode` in batches",
        lambda turn: learner.predict_many(part(xs, 200, turn)),
        in_batches,
    )
    yield (
        "Texts, `learn_many` with `kernel`, over the same",
        lambda turn: learner.learn_many(part(xs, 200, turn), part(ys, 200, turn)),
        in_batches,
    )


def long_texts(root: Path) -> Pairs:
    from sentence_transformers import SentenceTransformer

    peer = SentenceTransformer(ten_lines.TEXT_MODEL, device="cpu")
    table = pandas.read_csv(root / "real/reviews/train.csv").dropna()
    rows = list(zip(table.review_text, table.label, strict=True))
    learner, xs = real_sets.taught(rows[:100], 1, method="kernel"), [x for x, _ in rows[100:]]
    yield (
        "A review, `predict_one`, over `encode`",
        each(learner.predict_one, xs, 30),
        each(peer.encode, xs, 30),
    )


def photographs(root: Path) -> Pairs:
    rows = real_sets.shuffled(real_sets.split(root, "flowers", "train"), 1)
    learner, images = real_sets.taught(rows[:20], 1, method="kernel"), [x for x, _ in rows[20:]]
    processor, model = ten_lines.loaded(ten_lines.IMAGE_MODEL)
    plain = torch.inference_mode()(lambda image: model(**processor(image, return_tensors="pt")))
    yield (
        "A photograph, `predict_one`, over transformers",
        each(learner.predict_one, images, 6),
        each(plain, images, 6),
    )


def frames(root: Path) -> Pairs:
    numbers = pandas.read_csv(root / "real/adult.csv")
    ys, named = numbers.pop("label").tolist(), numbers.columns[numbers.nunique() < 20]
    strings = numbers.assign(**{name: "v" + numbers[name].astype(str) for name in named})

    def taught(xs: object, ys: list, keyed: bool = False, **options: str) -> Callable:
        learn = streamcl.create(device="cpu", **options).learn_many
        keys = range(len(ys)) if keyed else None
        return lambda turn: learn(
            part(xs, 4000, turn), part(ys, 4000, turn), keys=keys and part(keys, 4000, turn)
        )

    for name, own in {
        "with strings, over a frame of numbers": taught(strings, ys),
        "with keys, over the same": taught(numbers, ys, keyed=True),
        "with lists of labels, over the same": taught(numbers, [[y] for y in ys], target="labels"),
        "on a polars frame, over the same": taught(polars.from_pandas(numbers), ys),
    }.items():
        yield f"`learn_many` {name}", own, taught(numbers, ys)


def rows(root: Path) -> Pairs:
    from vowpalwabbit import Workspace

    for name in ("weather", "elec2"):
        table = pandas.read_csv(root / f"real/{name}.csv")
        ys = table.pop("label").factorize()[0].tolist()
        pairs = list(zip(table.to_dict("records"), ys, strict=True))
        learner, peer = streamcl.create(horizon=1), Workspace("--quiet --loss_function logistic")

        def one(pair: tuple, peer: Workspace = peer) -> None:
            line = "| " + " ".join(f"{key}:{value}" for key, value in pair[0].items())
            peer.predict(line)
            peer.learn(f"{2 * pair[1] - 1} {line}")

        yield (
            f"Predicting and learning a row of `{name}`, over Vowpal Wabbit",
            lambda turn, own=learner, pairs=pairs: loop(own, part(pairs, 3000, turn)),
            each(one, pairs, 3000),
        )


def commands(root: Path) -> Pairs:
    path, run = root / "real/elec2.csv", partial(subprocess.run, check=True, capture_output=True)
    with tempfile.TemporaryDirectory() as out:
        yield (
            "`streamcl run` on `elec2`, over a script with a loop",
            lambda turn: run(command(path, "--horizon 1", Path(out, str(turn)))),
            lambda _: run([sys.executable, "-c", _LOOP, path]),
        )


def requests(root: Path) -> Pairs:
    table = pandas.read_csv(root / "real/weather.csv")
    ys, bodies = table.pop("label").tolist(), [{"x": x} for x in table.to_dict("records")]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with (
        tempfile.TemporaryDirectory() as state,
        started(sys.executable, "-c", _ECHO, port),
        server(Path(state), "") as (_, own),
        httpx.Client(base_url=f"http://127.0.0.1:{port}") as peer,
    ):
        own.post(
            "/learn", json=[body | {"y": y} for body, y in zip(bodies[:1000], ys, strict=False)]
        )
        own.post("/snapshots", json={}).raise_for_status()  # It waits for the queue.
        for _ in range(100):
            with suppress(httpx.ConnectError):
                peer.get("/")
                break
            time.sleep(0.1)
        yield (
            "`POST /predict` on a row, over a FastAPI route that echoes",
            *(
                each(
                    lambda body, to=to: to.post("/predict", json=body).raise_for_status(),
                    bodies,
                    300,
                )
                for to in (own, peer)
            ),
        )


def seconds(work: Callable[[int], object], turn: int) -> float:
    begun = time.perf_counter()
    work(turn)
    return time.perf_counter() - begun


@contextmanager
def on_cores(count: int) -> Iterator[None]:
    """For this process, and those that it starts."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(before)[:count])
    torch.set_num_threads(count)
    with mock.patch.dict("os.environ", OMP_NUM_THREADS=str(count)):
        yield
    os.sched_setaffinity(0, before)


def interfaces(request: Request) -> Results:
    """On one core and on two. `--cases` takes the groups' names. The first turn is not counted."""
    for group in (texts, long_texts, photographs, frames, rows, commands, requests):
        found: dict[str, dict[str, float]] = {}
        for figure, cores in (("ratio", 1), ("two_cores", 2)) * request.wants(group.__name__):
            with on_cores(cores):
                for case, own, peer in group(request.data("real").parent):
                    ratios = [seconds(own, turn) / seconds(peer, turn) for turn in range(TURNS + 1)]
                    found.setdefault(case, {})[figure] = statistics.median(ratios[1:])
        yield from starmap(Measured, found.items())
