"""The runner's and the server's rate, latency and overload, beside a bare `learn_one` loop.

All are `default` at `cifar10-tiny`. The clients run on the same machine. It needs Linux's /proc.
"""

import itertools
import json
import re
import socket
import statistics
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import httpx
import numpy as np

import streamcl
from benchmarks.harness import Measured, Request, Results
from benchmarks.live_common import png, server
from streamcl.data.splits import open_splits

BUDGET, BATCH, WARM_UP = "cifar10-tiny", 64, 256
TURNS, TURN_SAMPLES = 3, 2048
LATENCY_SECONDS, OVERLOAD_SECONDS = 15, 60
Stream = list[tuple[np.ndarray, str]]


def new_learner() -> streamcl.Learner:
    return streamcl.create(budget=BUDGET, seed=1, device="cpu")


def bodies_of(stream: Stream) -> list[bytes]:
    records = [{"image": png(x), "y": y} for x, y in stream]
    return [json.dumps(records[n : n + BATCH]).encode() for n in range(0, len(records), BATCH)]


def send(client: httpx.Client, bodies: list[bytes]) -> None:
    """Returns once they are learned."""
    for body in bodies:
        while (answer := client.post("/learn", content=body)).status_code == 429:
            time.sleep(0.2)
        answer.raise_for_status()
    while client.get("/status").json()["queued"]:
        time.sleep(0.02)


def rates(stream: Stream, client: httpx.Client, state: Path) -> dict[str, float]:
    """The three take turns on the same samples, so that a change of machine load hits them all."""
    bare, runner = new_learner(), streamcl.Runner(new_learner(), state)

    def loop(part: Stream, _: list[bytes]) -> None:
        for x, y in part:
            bare.learn_one(x, y)

    def embedded(part: Stream, _: list[bytes]) -> None:
        for x, y in part:
            runner.submit(x, y)
        runner.flush()

    ways = {"Bare loop": loop, "Runner": embedded, "Server": lambda _, bodies: send(client, bodies)}
    found: dict[str, list[float]] = {name: [] for name in ways}
    for start, end in itertools.pairwise([0, *range(WARM_UP, len(stream) + 1, TURN_SAMPLES)]):
        bodies = bodies_of(part := stream[start:end])
        for name, way in ways.items():
            started = time.perf_counter()
            way(part, bodies)
            found[name].append(len(part) / (time.perf_counter() - started))
    runner.close()
    return {name: statistics.harmonic_mean(values[1:]) for name, values in found.items()}


def paced(rate: float, seconds: float) -> Iterator[int]:
    started = time.perf_counter()
    for number in range(int(rate * seconds)):
        time.sleep(max(0, started + number / rate - time.perf_counter()))
        yield number


def latency(
    learn: Callable[[int], object], rate: float, predict: Callable[[], object]
) -> dict[str, float]:
    """Predictions come at random moments, about 50 a second."""
    feeder = threading.Thread(
        target=lambda: [learn(number) for number in paced(rate, LATENCY_SECONDS)]
    )
    feeder.start()
    rng, seconds = np.random.default_rng(0), []
    while feeder.is_alive():
        time.sleep(rng.exponential(0.02))
        started = time.perf_counter()
        predict()
        seconds.append(time.perf_counter() - started)
    return dict(zip(("p50", "p99"), np.percentile(seconds, [50, 99]), strict=True))


@contextmanager
def connected(client: httpx.Client) -> Iterator[HTTPConnection]:
    """Lighter than httpx, which would take a core to itself at ten times the rate."""
    connection = HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)
    connection.connect()
    connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    yield connection
    connection.close()


def overload(pid: int, client: httpx.Client, bodies: list[bytes], rate: float) -> dict:
    def flood() -> Counter:
        statuses: Counter = Counter()
        with connected(client) as connection:
            for number in paced(10 * rate / BATCH / 4, OVERLOAD_SECONDS):
                connection.request("POST", "/learn", bodies[number % len(bodies)])
                (answer := connection.getresponse()).read()
                statuses[answer.status] += 1
        return statuses

    before, resident = client.get("/status").json()["samples"], []
    with ThreadPoolExecutor(4) as pool:
        floods = [pool.submit(flood) for _ in range(4)]
        for _ in paced(0.1, OVERLOAD_SECONDS + 10):
            status = Path(f"/proc/{pid}/status").read_text()
            resident.append(int(re.search(r"VmRSS:\s*(\d+)", status)[1]) // 1024)
        statuses = sum((future.result() for future in floods), Counter())
    send(client, [])
    return {
        "statuses": ", ".join(map(str, sorted(statuses))),
        "acknowledged": statuses[200] * BATCH,
        "learned": client.get("/status").json()["samples"] - before,
        "resident_before": resident[0],
        "resident": max(resident),
    }


@contextmanager
def warmed_up(request: Request) -> Iterator[tuple]:
    """The samples, a runner's folder, the server's process and client, and the three rates."""
    data, rows = open_splits(request.data("cifar10")).train, range(WARM_UP + TURNS * TURN_SAMPLES)
    stream = [(data.sample(row), data.label(row)) for row in rows]
    with (
        tempfile.TemporaryDirectory() as folder,
        server(Path(folder, "served"), f"--budget {BUDGET}") as (process, client),
    ):
        yield (
            stream,
            (state := Path(folder, "embedded")),
            process,
            client,
            rates(stream, client, state),
        )


def live_rate(request: Request) -> Results:
    with warmed_up(request) as (*_, found):
        for name, rate in found.items():
            yield Measured(name, {"rate": rate, "share_of_rate": rate / found["Bare loop"]})


def live_latency(request: Request) -> Results:
    """Learning is at half the bare loop's rate."""
    with warmed_up(request) as (stream, state, _, client, found):
        half, image, bodies = found["Bare loop"] / 2, stream[0][0], bodies_of(stream[:TURN_SAMPLES])
        with streamcl.Runner(new_learner(), state) as runner:
            ask = partial(runner.predict_one, image)
            yield Measured("An idle runner", latency(lambda n: None, 10, ask))
            learning = latency(lambda n: runner.submit(*stream[n % len(stream)]), half, ask)
            yield Measured("A runner that learns", learning)
        question = json.dumps({"image": png(image)})
        served = latency(
            lambda n: client.post("/learn", content=bodies[n % len(bodies)]).raise_for_status(),
            half / BATCH,
            lambda: client.post("/predict", content=question).raise_for_status(),
        )
        yield Measured("A server that learns", served)


def live_overload(request: Request) -> Results:
    with warmed_up(request) as (stream, _, process, client, found):
        figures = overload(process.pid, client, bodies_of(stream[:TURN_SAMPLES]), found["Server"])
        yield Measured("Ten times its rate, for a minute", figures)
