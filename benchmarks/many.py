"""Many learners of texts in one process: their bytes, their latency, and a restart."""

import os
import re
import shutil
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import httpx
import numpy as np

import streamcl
from benchmarks import real_sets
from benchmarks.decisions import table
from benchmarks.harness import Measured, Request, Results
from benchmarks.live_common import server
from streamcl.live.folder import CHECKPOINT
from streamcl.live.homes import CARD, Homes

LEARNERS, SAMPLES, OPENED, QUESTIONS, SEEDS = 1000, 1000, 40, 3000, 20
METHODS = {"`kernel`": "kernel", "An adapter that answers and trains": "default"}
SKEW = 1.2


def taught(request: Request, method: str) -> tuple[Path, list[tuple]]:
    """A pool's folder with the one learner "0", and texts that it has not seen."""
    rows = real_sets.shuffled(real_sets.split(request.data("real").parent, "trec", "train"), 1)
    if not (folder := request.out / f"many-{method}").exists():
        with streamcl.Pool(folder, method=method, device="cpu") as pool:
            for x, y in rows[:SAMPLES]:
                pool["0"].submit(x, y)
            pool.flush()
            assert method == "kernel" or pool["0"].status()["encoder"] == "adapted"
    return folder, rows[SAMPLES:]


def cloned(source: Path, folder: Path, count: int) -> Path:
    """A checkpoint is only ever replaced, so the copies may be links."""
    shutil.copytree(
        source,
        folder,
        copy_function=lambda a, b: (os.link if a.endswith("tensors") else shutil.copy)(a, b),
    )
    homes = Homes(folder)
    for name in map(str, range(1, count)):
        homes.make(name)
        for file in homes.path("0").iterdir():
            if file.name != CARD:
                (os.link if file.name == CHECKPOINT else shutil.copy)(
                    file, homes.path(name) / file.name
                )
    return folder


def resident(pid: int, field: str = "VmRSS") -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def private_growth(folder: Path, rows: list[tuple]) -> float:
    found = []
    with streamcl.Pool(folder, device="cpu", checkpoint_seconds=3600) as pool:
        for name in range(OPENED):
            for x, y in rows[:5]:
                pool[name].submit(x, y)
                pool[name].flush()
                pool[name].predict_one(x)
            found.append(resident(os.getpid(), "RssAnon"))
    return (found[-1] - found[9]) / (OPENED - 10)


def many_bytes(request: Request) -> Results:
    for case in filter(request.wants, METHODS):
        source, rows = taught(request, METHODS[case])
        with (
            tempfile.TemporaryDirectory(dir=request.out) as scratch,
            ProcessPoolExecutor(1, get_context("spawn")) as pool,
        ):
            each = pool.submit(
                private_growth, cloned(source, Path(scratch, "a"), OPENED), rows
            ).result()
        disk = sum(file.stat().st_size for file in Homes(source).path("0").iterdir())
        yield Measured(case, {"private": each, "on_disk": disk})


def timed(client: httpx.Client, name: object, x: str) -> float:
    started = time.perf_counter()
    client.post(f"/learners/{name}/predict", json={"x": x}).raise_for_status()
    return time.perf_counter() - started


def flood(url: str, rows: list[tuple], stop: threading.Event) -> None:
    with httpx.Client(base_url=url, timeout=60) as client:
        while not stop.is_set():
            answer = client.post(
                "/learners/1/learn", json=[{"x": x, "y": y} for x, y in rows[:100]]
            )
            stop.wait(0.01 * (answer.status_code == 429))


def served(folder: Path, count: int, rows: list[tuple]) -> dict:
    rng, started = np.random.default_rng(1), time.perf_counter()
    with server(folder, "") as (process, client):
        timed(client, 0, rows[0][0])
        found, recent, seconds = {"start": time.perf_counter() - started}, ["0"], ([], [])
        shares = np.arange(1, count + 1) ** -SKEW
        for name, (x, _) in zip(
            rng.choice(count, QUESTIONS, p=shares / shares.sum()).astype(str), rows, strict=False
        ):
            seconds[name not in recent].append(timed(client, name, x))
            recent = [*(other for other in recent if other != name), name][-64:]
        found |= {"open": np.quantile(seconds[0][20:], 0.99), "closed": seconds[1]}
        found["resident"] = resident(process.pid, "VmHWM")
        if count > 1:
            idle = [timed(client, 0, x) for x, _ in rows[:1000]]
            (
                thread := threading.Thread(
                    target=flood, args=(str(client.base_url), rows, stop := threading.Event())
                )
            ).start()
            flooded = [timed(client, 0, x) for x, _ in rows[:1000]]
            stop.set()
            thread.join()
            found["over_idle"] = np.quantile(flooded, 0.99) / np.quantile(idle, 0.99)
    return found


def many_served(request: Request) -> Results:
    for case in filter(request.wants, METHODS):
        source, rows = taught(request, METHODS[case])
        with tempfile.TemporaryDirectory(dir=request.out) as scratch:
            one, many = (
                served(cloned(source, Path(scratch, str(n)), n), n, rows) for n in (1, LEARNERS)
            )
        figures = {"over_lone": many["open"] / one["open"], "restart": many["start"] / one["start"]}
        figures |= {"closed": np.quantile(many["closed"], [0.5, 0.99]).tolist()}
        yield Measured(case, figures | {name: many[name] for name in ("resident", "over_idle")})


def holds_zero(path: Path, seed: int) -> bool:
    """The candidate differs from the live learner only in the order of its first samples."""
    with streamcl.Runner(streamcl.create(seed=seed)) as runner:
        for number, (x, y) in enumerate(list(zip(*table(path, seed), strict=True))[:5000]):
            if number == 3000:
                runner.try_candidate()
            runner.submit(x, y)
    return runner.candidate()["low"] <= 0 <= runner.candidate()["high"]


def equal_candidates(request: Request) -> Results:
    for name in filter(request.wants, ("adult", "covertype")):
        held = map(partial(holds_zero, request.data("real") / f"{name}.csv"), range(1, SEEDS + 1))
        yield Measured(name, {"checks": SEEDS, "hold_zero": sum(held)})
