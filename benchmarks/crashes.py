"""Kill the server and the Redis consumer at random moments, and compare with an unbroken run.

Each life is forked from a process that has only imported streamcl, to save torch's start-up time.
"""

import itertools
import json
import multiprocessing
import random
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import httpx
import redis
import torch
from river import datasets

import streamcl
from benchmarks.harness import Measured, Request, Results
from benchmarks.live_common import serve_arguments, started
from streamcl.command.cli import main as command_line

FLOPS, MEMORY, CHECKPOINT_SECONDS = "500k", "4MiB", 0.3
KILLS = 50
ROWS = list(datasets.ImageSegments())
processes = multiprocessing.get_context("forkserver")


def record(number: int) -> dict:
    x, y = ROWS[number % len(ROWS)]
    return {"x": x | {"number": number}, "y": y, "id": number}


def new_learner() -> streamcl.Learner:
    torch.set_num_threads(1)
    return streamcl.create(budget=streamcl.Budget(FLOPS, MEMORY), seed=1, device="cpu")


def prepare_lives(*modules: str) -> None:
    """A life is too short for imports and for compiling, and would never get to any work."""
    new_learner().learn_one([0.0], "a")
    slow = "streamcl.server.serve", "streamcl.compiled.path", "torch._dynamo"
    processes.set_forkserver_preload([*slow, *modules])


def serve(state: Path, port: int, more: str = "") -> None:
    torch.set_num_threads(1)
    options = f"--flops-per-sample {FLOPS} --memory {MEMORY} --port {port} {more}"
    command_line(serve_arguments(state, f"{options} --checkpoint-seconds {CHECKPOINT_SECONDS}"))


def consume(state: Path, url: str) -> None:
    runner = streamcl.Runner(new_learner(), state, checkpoint_seconds=CHECKPOINT_SECONDS)
    runner.run(streamcl.RedisSource(url, "events"))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def under_fire(
    kills: int, life: tuple, send: Callable[[list[dict]], bool], drained: Callable[[], bool]
) -> int:
    """One producer retries each batch until it is acknowledged. Returns the records sent."""
    rng, sent, over = random.Random(1), 0, threading.Event()

    def produce() -> None:
        nonlocal sent
        for size in itertools.cycle((1, 7, 24)):
            batch = [record(sent + row) for row in range(size)]
            while not send(batch):
                time.sleep(0.02)
            sent += size
            if over.wait(size / 500):
                return

    (producer := threading.Thread(target=produce, daemon=True)).start()
    for _ in range(kills):
        (process := processes.Process(target=life[0], args=life[1:])).start()
        process.join(rng.uniform(0.2, 3))  # So some die while they start, or replay.
        assert process.is_alive(), "it ended by itself"
        process.kill()
        process.join()
    (process := processes.Process(target=life[0], args=life[1:])).start()
    over.set()
    producer.join()
    while not drained():
        time.sleep(0.1)
    process.terminate()
    process.join()
    return sent


def server_under_fire(kills: int, state: Path) -> int:
    client = httpx.Client(base_url=f"http://127.0.0.1:{(port := free_port())}", timeout=60)

    def send(batch: list[dict]) -> bool:
        with suppress(httpx.TransportError):
            return client.post("/learn", json=batch).is_success
        return False

    return under_fire(kills, (serve, state, port), send, lambda: True)


def consumer_under_fire(kills: int, state: Path) -> int:
    client = redis.Redis.from_url(url := f"redis://127.0.0.1:{(port := free_port())}")

    def send(batch: list[dict]) -> bool:
        with suppress(redis.ConnectionError), client.pipeline() as pipeline:
            for row in batch:
                pipeline.xadd("events", {"record": json.dumps(row)})
            return all(pipeline.execute())
        return False

    def drained() -> bool:
        return [(g["lag"], g["pending"]) for g in client.xinfo_groups("events")] == [(0, 0)]

    options = "--bind", "127.0.0.1", "--port", port, "--dir", state, "--save", ""
    with started("redis-server", *options, stdout=subprocess.DEVNULL):
        return under_fire(kills, (consume, state, url), send, drained)


def compared(state: Path, sent: int) -> dict:
    survivor, unbroken = (
        streamcl.load(state / "checkpoint.safetensors", device="cpu"),
        new_learner(),
    )
    for row in map(record, range(sent)):
        unbroken.learn_one(row["x"], row["y"], key=row["id"])
    survivor.save(state / "a")
    unbroken.save(state / "b")
    same = (state / "a").read_bytes() == (state / "b").read_bytes()
    return {"kills": KILLS, "acknowledged": sent, "learned": survivor.usage.samples, "same": same}


def crashes(request: Request) -> Results:
    prepare_lives("redis", "httpx", "river.datasets")
    trials = {"The server": server_under_fire, "The Redis consumer": consumer_under_fire}
    for name in filter(request.wants, trials):
        with tempfile.TemporaryDirectory() as folder:
            yield Measured(name, compared(Path(folder), trials[name](KILLS, Path(folder))))
