"""What durability, searches, snapshots and the page cost a live learner. It needs Linux's /proc."""

import json
import random
import re
import statistics
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path

import httpx
import numpy as np
from river import datasets

import streamcl
from benchmarks.harness import Measured, Request, Results
from benchmarks.live import bodies_of, connected, send
from benchmarks.live_common import png, server
from streamcl.data.splits import open_splits

TURNS = 5
#: What an open page asks for. It does so every two seconds.
PAGE_ROUTES = "/status", "/classes", "/snapshots", "/history"


def segments() -> Iterator[dict]:
    rows = cycle(datasets.ImageSegments())
    return ({"x": x, "y": y, "key": key} for key, (x, y) in enumerate(rows))


def teach(client: httpx.Client, records: Iterator[dict] | list[dict]) -> None:
    rest = iter(records)
    send(client, [json.dumps(part).encode() for part in iter(lambda: list(islice(rest, 250)), [])])


def durable_rate(_: Request) -> Results:
    """Each turn is 2,000 dicts and a `flush`."""
    records, seconds = segments(), ([], [])
    with (
        tempfile.TemporaryDirectory() as folder,
        streamcl.Runner(streamcl.create(device="cpu")) as bare,
        streamcl.Runner(streamcl.create(device="cpu"), folder) as durable,
    ):
        for _turn in range(4 * TURNS + 1):
            part = list(islice(records, 2000))
            for runner, times in zip((bare, durable), seconds, strict=True):
                started = time.perf_counter()
                for record in part:
                    runner.submit(**record)
                runner.flush()
                times.append(time.perf_counter() - started)
    without, within = (statistics.mean(times[1:]) for times in seconds)
    yield Measured("With a state folder, over without", {"rate_ratio": without / within})


@contextmanager
def repeating(work: Callable[[], object], pause: float) -> Iterator[None]:
    def loop() -> None:
        while not over.wait(pause):
            work()

    over = threading.Event()
    (thread := threading.Thread(target=loop)).start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def latencies(client: httpx.Client, question: dict) -> dict[str, list[float]]:
    """The four conditions take turns of 200 predictions, which come at random moments."""
    body, rng = json.dumps(question), np.random.default_rng(0)
    loads = {
        "idle": (lambda: None, 1),
        "searches": (lambda: client.post("/neighbours", content=body).raise_for_status(), 0.05),
        "snapshots": (lambda: client.post("/snapshots").raise_for_status(), 0.25),
        "an open page": (lambda: [client.get(r).raise_for_status() for r in PAGE_ROUTES], 0.5),
    }
    seconds: dict[str, list[float]] = {name: [] for name in loads}
    for name in [*loads] * TURNS:
        with repeating(*loads[name]), connected(client) as connection:
            for _ in range(200):
                time.sleep(rng.exponential(0.005))
                started = time.perf_counter()
                connection.request("POST", "/predict", body)
                assert "label" in json.load(connection.getresponse())
                seconds[name].append(time.perf_counter() - started)
    return seconds


def busy_latency(request: Request) -> Results:
    data = open_splits(request.data("cifar10")).train
    images = [(data.sample(row), data.label(row)) for row in range(4000)]
    cases = {
        "30,000 dicts": (lambda c: teach(c, islice(segments(), 30_000)), next(segments())["x"]),
        "4,000 images": (
            lambda c: send(c, bodies_of(images)),
            f"data:image/png;base64,{png(images[0][0])}",
        ),
    }
    for case in filter(request.wants, cases):
        options = "--memory 16MiB --flops-per-sample " + ("100k" if "dicts" in case else "10M")
        with tempfile.TemporaryDirectory() as folder, server(Path(folder), options) as (_, client):
            cases[case][0](client)
            seconds = latencies(client, {"x": cases[case][1]})
        for name, found in seconds.items():
            p50, p99 = np.percentile(found, [50, 99])
            over_idle = p99 / np.percentile(seconds["idle"], 99)
            yield Measured(f"{case}, {name}", {"p50": p50, "p99": p99, "over_idle": over_idle})


def bad_hour(request: Request) -> Results:
    """A server learns 1,540 of Banking77's texts, and then 770 more with the next class's label."""
    splits, rng = open_splits(request.data("real/banking77")), random.Random(1)
    train, test = (
        [{"x": data.sample(row), "y": data.label(row)} for row in rng.sample(range(len(data)), n)]
        for data, n in ((splits.train, 2310), (splits.test, 500))
    )
    labels, statuses = sorted({one["y"] for one in train}), Counter()
    spoiled = [one | {"y": labels[labels.index(one["y"]) - 1]} for one in train[1540:]]

    def answers(client: httpx.Client) -> list[dict]:
        return client.post("/predict", json=[{"x": one["x"]} for one in test]).json()

    def ask_replica() -> None:
        statuses[replica.post("/predict", json={"x": test[0]["x"]}).status_code] += 1

    def figures(found: list[dict]) -> dict:
        right = [one["label"] == truth["y"] for one, truth in zip(found, test, strict=True)]
        counts = {"answers": statuses[200], "failures": statuses.total() - statuses[200]}
        return {"accuracy": statistics.mean(right), "as_at_snapshot": found == good, **counts}

    with tempfile.TemporaryDirectory() as folder, server(Path(folder), "") as (_, client):
        teach(client, train[:1540])
        name, good = client.post("/snapshots").json()["snapshot"], answers(client)
        with server(Path(folder), "", follows=True) as (_, replica), repeating(ask_replica, 0.1):
            yield Measured("At the snapshot", figures(good))
            teach(client, spoiled)
            yield Measured("After the wrong labels", figures(answers(client)))
            client.post("/rollback", json={"snapshot": name}).raise_for_status()
            yield Measured("After the rollback", figures(answers(client)))
            time.sleep(5)
            yield Measured("The replica, five seconds later", figures(answers(replica)))


def long_run(_: Request) -> Results:
    """A server whose memory and snapshots are full by the first row. Its records have no ids."""
    options = "--memory 512KiB --snapshot-space 4MiB --snapshot-seconds 0.25 --checkpoint-seconds 1"
    records, sizes = segments(), []

    def weigh() -> None:
        with suppress(FileNotFoundError):
            sizes.append(sum(path.stat().st_size for path in Path(folder).rglob("*")))

    with (
        tempfile.TemporaryDirectory() as folder,
        server(Path(folder), options) as (process, client),
        repeating(weigh, 0.05),
    ):
        for case, more in (("At the limits", 8000), ("After ten times the records", 72_000)):
            teach(client, islice(records, more))
            status = Path(f"/proc/{process.pid}/status").read_text()
            resident = int(re.search(r"VmRSS:\s*(\d+)", status)[1]) // 1024
            learned = client.get("/status").json()["samples"]
            yield Measured(case, {"records": learned, "disk": max(sizes), "resident": resident})
