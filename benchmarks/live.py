"""The runner's and the server's rate, latency and overload, beside a bare `learn_one` loop.

All are `default` at `cifar10-tiny`. The clients run on the same machine. It needs Linux's /proc.
"""

import itertools
import json
import os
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
from http.client import HTTPConnection
from pathlib import Path

import httpx
import numpy as np
from common import parser, print_hardware, print_table
from live_common import png, server

import streamcl
from streamcl.data.splits import open_splits

BUDGET, BATCH, WARM_UP = "cifar10-tiny", 64, 256
LATENCY_SECONDS = 15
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


def rates(stream: Stream, client: httpx.Client, state: Path, turn: int) -> dict[str, list[float]]:
    """The three take turns on the same samples, so that a change of machine load hits them all."""
    bare, runner = new_learner(), streamcl.Runner(new_learner(), state)

    def loop(part: Stream, _: list[bytes]) -> None:
        for x, y in part:
            bare.learn_one(x, y)

    def embedded(part: Stream, _: list[bytes]) -> None:
        for x, y in part:
            runner.submit(x, y)
        runner.flush()

    ways = {"bare loop": loop, "embedded": embedded, "HTTP": lambda _, bodies: send(client, bodies)}
    found: dict[str, list[float]] = {name: [] for name in ways}
    for start, end in itertools.pairwise([0, *range(WARM_UP, len(stream) + 1, turn)]):
        bodies = bodies_of(part := stream[start:end])
        for name, way in ways.items():
            started = time.perf_counter()
            way(part, bodies)
            found[name].append(len(part) / (time.perf_counter() - started))
    runner.close()
    return {name: values[1:] for name, values in found.items()}


def paced(rate: float, seconds: float) -> Iterator[int]:
    started = time.perf_counter()
    for number in range(int(rate * seconds)):
        time.sleep(max(0, started + number / rate - time.perf_counter()))
        yield number


def latency(
    learn: Callable[[int], object], rate: float, predict: Callable[[], object]
) -> list[str]:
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
    return [len(seconds), *(f"{1000 * s:.1f}" for s in np.percentile(seconds, [50, 99, 100]))]


@contextmanager
def connected(client: httpx.Client) -> Iterator[HTTPConnection]:
    """Lighter than httpx, which would take a core to itself at ten times the rate."""
    connection = HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)
    connection.connect()
    connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    yield connection
    connection.close()


def overload(pid: int, client: httpx.Client, bodies: list[bytes], rate: float) -> None:
    def flood() -> Counter:
        statuses: Counter = Counter()
        with connected(client) as connection:
            for number in paced(10 * rate / BATCH / 4, 60):
                connection.request("POST", "/learn", bodies[number % len(bodies)])
                (answer := connection.getresponse()).read()
                statuses[answer.status] += 1
        return statuses

    before, started, resident = client.get("/status").json()["samples"], time.perf_counter(), []
    with ThreadPoolExecutor(4) as pool:
        floods = [pool.submit(flood) for _ in range(4)]
        for _ in paced(0.1, 70):
            status = Path(f"/proc/{pid}/status").read_text()
            resident.append(int(re.search(r"VmRSS:\s*(\d+)", status)[1]) // 1024)
        statuses = sum((future.result() for future in floods), Counter())
    ended = time.perf_counter()
    send(client, [])
    drained = time.perf_counter() - ended
    learned = client.get("/status").json()["samples"] - before
    print(f"Offered {statuses.total() * BATCH / (ended - started):,.0f} a second: {dict(statuses)}")
    print(f"Acknowledged {statuses[200] * BATCH:,}, and learned {learned:,}")
    print(f"Resident MiB, every ten seconds: {resident}")
    print(f"Empty after {drained:.1f} s; then:", client.post("/learn", content=bodies[0]).text)


def stolen_seconds() -> float:
    """Processor time that a virtual machine's host has given to others."""
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--turns", type=int, default=5)
    options.add_argument("--turn", type=int, default=4096, help="samples in each")
    options.add_argument("--minutes", type=int, default=1, help="of overload")
    arguments = options.parse_args()
    print_hardware()
    stolen = stolen_seconds()
    data = open_splits(arguments.data).train
    rows = range(WARM_UP + arguments.turns * arguments.turn)
    stream = [(data.sample(row), data.label(row)) for row in rows]
    bodies, image = bodies_of(stream[: arguments.turn]), stream[0][0]
    with (
        tempfile.TemporaryDirectory() as folder,
        server(Path(folder, "served"), f"--budget {BUDGET}") as (process, client),
    ):
        found = rates(stream, client, Path(folder, "embedded"), arguments.turn)
        whole = {name: statistics.harmonic_mean(values) for name, values in found.items()}
        table = [
            [n, f"{rate:,.0f}", f"{rate / whole['bare loop']:.2f}"] for n, rate in whole.items()
        ]
        print_table(["", "Samples a second", "Over the bare loop"], table)

        half, question = whole["bare loop"] / 2, json.dumps({"image": png(image)})
        with streamcl.Runner(new_learner(), Path(folder, "embedded")) as runner:
            idle = latency(lambda n: None, 10, lambda: runner.predict_one(image))
            embedded = latency(
                lambda n: runner.submit(*stream[n % len(stream)]),
                half,
                lambda: runner.predict_one(image),
            )
        served = latency(
            lambda n: client.post("/learn", content=bodies[n % len(bodies)]).raise_for_status(),
            half / BATCH,
            lambda: client.post("/predict", content=question).raise_for_status(),
        )
        header = [f"Learning {half:,.0f} a second", "Predictions", "Median ms", "p99", "Most"]
        print_table(header, [["embedded", *embedded], ["HTTP", *served], ["idle", *idle]])
        print(f"The runner's p99 over its idle p99: {float(embedded[2]) / float(idle[2]):.1f}\n")
        for _ in range(arguments.minutes):
            send(client, [])
            overload(process.pid, client, bodies, whole["HTTP"])
    print(f"The host took {stolen_seconds() - stolen:.0f} s of the processors' time")


if __name__ == "__main__":
    main()
