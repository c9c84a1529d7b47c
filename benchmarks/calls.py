"""Every public call, and how its time grows with the samples that were learned and the classes."""

import gc
import logging
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import pandas
import torch

import streamcl
from benchmarks import real_sets
from benchmarks.harness import Measured, Request, Results
from benchmarks.live_common import server

#: The samples in a call on many, and the seconds after which a call is not repeated.
BATCH, SECONDS = 100, 0.5
#: The samples and the classes, as multiples of the usual.
SIZES = {"milliseconds": (1, 1), "more_samples": (10, 1), "more_classes": (1, 10)}
#: Each call's name, and what makes it once.
Calls = Iterator[tuple[str, Callable[[], object]]]


class Stream(NamedTuple):
    #: From the data's folder and the multiple of the classes, to shuffled samples.
    rows: Callable[[Path, int], list[tuple]]
    samples: int
    options: dict[str, str]


def _forests(root: Path, classes: int) -> list[tuple]:
    table = pandas.read_csv(root / "real/covertype.csv")
    labels = table.pop("label") * 10 + pandas.qcut(table.f5, classes, labels=False)
    table["f1"] = "facing " + (table.f1 // 45).astype(str)
    return real_sets.shuffled([*zip(table.to_dict("records"), labels.tolist(), strict=True)], 1)


def _houses(root: Path, _: int) -> list[tuple]:
    table = pandas.read_csv(root / "real/houses.csv")
    prices = table.pop("target").tolist()
    return real_sets.shuffled([*zip(table.to_dict("records"), prices, strict=True)], 1)


def _intents(root: Path, classes: int) -> list[tuple]:
    rows = real_sets.shuffled(real_sets.split(root, "clinc150", "train"), 1)
    numbers = {name: n for n, name in enumerate(dict.fromkeys(y for _, y in rows))}
    return [(x, numbers[y] % (15 * classes)) for x, y in rows]


STREAMS = {
    "a table": Stream(_forests, 2500, {}),
    "amounts": Stream(_houses, 2000, {"target": "number"}),
    "texts": Stream(_intents, 1000, {"method": "kernel"}),
    "adapted texts": Stream(_intents, 200, {}),
}


class Taught:
    """The samples to teach first, and an endless supply of others."""

    def __init__(self, stream: Stream, rows: list[tuple], samples: int, folder: Path) -> None:
        self.options, self.first, self._rest = stream.options, rows[:samples], rows[samples:]
        self.label, self.keys, self._places = rows[0][1], count(samples - 1, -1), count()
        self.paths = (folder / str(number) for number in count())

    def one(self) -> tuple:
        return self._rest[next(self._places) % len(self._rest)]

    def many(self) -> list[list]:
        return [list(part) for part in zip(*(self.one() for _ in range(BATCH)), strict=True)]


def in_python(data: Taught) -> Calls:
    one, many, label, saved = data.one, data.many, data.label, next(data.paths)
    own = streamcl.create(device="cpu", **data.options)
    own.learn_many(*map(list, zip(*data.first, strict=True)), keys=range(len(data.first)))
    yield "`create`", lambda: streamcl.create(device="cpu", **data.options).learn_one(*one())
    for name in (
        "predict_one",
        "predict_proba_one",
        "predict_interval_one",
        "explain",
        "neighbours",
    ):
        yield f"`{name}`", lambda name=name: getattr(own, name)(one()[0])
    yield "`predict_one` with `reject`", lambda: own.predict_one(one()[0], reject=0.05)
    yield "`predict_many`", lambda: own.predict_many(many()[0])
    yield "`predict_proba_many`", lambda: own.predict_proba_many(many()[0])
    yield "`threshold`", lambda: own.threshold(label, recall=0.5)
    yield "`importances`", own.importances
    yield "`usage`", lambda: own.usage
    yield "`samples`", lambda: list(own.samples())
    yield "`refit`", own.refit
    yield "`save`", lambda: own.save(saved)
    yield "`load`", lambda: streamcl.load(saved, device="cpu")
    yield "`export`", lambda: own.export(next(data.paths))
    yield "`relabel`", lambda: own.relabel(next(data.keys), label)
    yield "`forget`", lambda: own.forget(keys=[next(data.keys)])
    yield "`rename`", lambda: (own.rename(label, "other"), own.rename("other", label))
    yield "`learn_many`", lambda: own.learn_many(*many())
    yield "`learn_one`", lambda: own.learn_one(*one())
    yield "`wants_label`", lambda: own.wants_label(one()[0])


def _accepted(response: httpx.Response) -> httpx.Response:
    if response.status_code == 422:
        raise ValueError(response.text)
    return response.raise_for_status()


def over_http(data: Taught) -> Calls:
    options = " ".join(f"--{name} {value}" for name, value in data.options.items())
    with server(next(data.paths), options) as (_, client):

        def post(path: str, body: object = None) -> Any:
            return _accepted(client.post(path, json=body or {})).json()

        def learn(records: list[dict]) -> None:
            post("/learn", records)
            while client.get("/status").json()["queued"]:
                time.sleep(0.002 * len(records) ** 0.5)

        records = ({"x": x, "y": y, "key": key} for key, (x, y) in enumerate(data.first))
        while some := list(islice(records, 500)):
            learn(some)
        for path in ("/predict", "/predict?explain=true", "/neighbours"):
            yield f"`POST {path}`", lambda path=path: post(path, {"x": data.one()[0]})
        yield "`POST /predict`, many", lambda: post("/predict", [{"x": x} for x in data.many()[0]])
        for path in "/status /metrics /classes /history /importances /snapshots /learners".split():
            yield f"`GET {path}`", lambda path=path: _accepted(client.get(path))
        yield "`POST /snapshots`", lambda: post("/snapshots")
        snapshot = post("/snapshots")
        yield "`POST /rollback`", lambda: post("/rollback", snapshot)
        yield "`POST /candidate`", lambda: (post("/candidate"), client.delete("/candidate"))
        yield "`POST /relabel`", lambda: post("/relabel", {"key": 0, "label": data.one()[1]})
        yield "`POST /forget`", lambda: post("/forget", {"keys": [next(data.keys)]})
        yield (
            "`POST /learn`, many",
            lambda: learn([{"x": x, "y": y} for x, y in zip(*data.many(), strict=True)]),
        )


def by_command(data: Taught) -> Calls:
    def command(*words: object) -> None:
        words = sys.executable, "-m", "streamcl", *words
        subprocess.run(list(map(str, words)), check=True, capture_output=True)

    rows = ((x if isinstance(x, dict) else {"text": x}) | {"label": y} for x, y in data.first)
    pandas.DataFrame(rows).to_csv(table := next(data.paths).with_suffix(".csv"), index=False)
    options, out = [f"--{name}={value}" for name, value in data.options.items()], next(data.paths)
    run = "run", "--data", table, "--horizon=1", "--overwrite", "--out", out, *options
    yield "`streamcl run`", lambda: command(*run)
    yield "`streamcl report`", lambda: command("report", out)
    saved = out / "checkpoint.safetensors"
    yield "`streamcl export`", lambda: command("export", saved, next(data.paths))


def _seconds(call: Callable[[], object]) -> float:
    """The mean, since upkeep comes with few calls. The first counts only if there is no other."""
    times = list[float]()
    gc.collect()  # Or the garbage of earlier calls would be billed to this one.
    while sum(times[1:]) < SECONDS and len(times) <= 200 and sum(times[:1]) < 10 * SECONDS:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.mean(times[1:] or times)


def _timed(stream: Stream, root: Path, interface: Callable[[Taught], Calls]) -> dict[str, dict]:
    found: dict[str, dict] = {}
    for figure, (samples, classes) in SIZES.items():
        if classes > 1 and "target" in stream.options:
            continue
        with tempfile.TemporaryDirectory() as folder:
            data = Taught(
                stream, stream.rows(root, classes), samples * stream.samples, Path(folder)
            )
            for name, call in interface(data):
                with suppress(TypeError, ValueError):  # This learner refuses the call.
                    seconds = _seconds(call)
                    own = found.setdefault(name, {})
                    own[figure] = seconds / own.get("milliseconds", 1)
    return found


def calls(request: Request) -> Results:
    """On one thread. A case is a stream's name and an interface's, such as "texts over_http"."""
    torch.set_num_threads(1)
    logging.getLogger("streamcl").setLevel(logging.ERROR)
    for title, stream in STREAMS.items():
        for interface in (in_python, over_http, by_command):
            if request.wants(f"{title} {interface.__name__}"):
                with warnings.catch_warnings(action="ignore"):
                    found = _timed(stream, request.data("real").parent, interface)
                yield from (Measured(f"{name}, {title}", one) for name, one in found.items())
