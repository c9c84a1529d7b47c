"""Kill a server and a runner among calls of every kind, and hold each restart to an oracle.

The call that a kill interrupts may have happened or not, but only whole.
"""

import copy
import logging
import random
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import httpx

import streamcl
from benchmarks.crashes import (
    CHECKPOINT_SECONDS,
    free_port,
    new_learner,
    prepare_lives,
    processes,
    serve,
)
from benchmarks.harness import Measured, Request, Results

KILLS = 200
#: One search lists the whole memory, which therefore stays below this.
MOST_STORED = 1000
WEIGHTS = {"learn": 40, "ask": 15, "label": 14, "relabel": 4, "forget": 3, "snapshot": 1.5}
WEIGHTS["rollback"] = 1.5
Call = Callable[[str, dict], Any]


@dataclass
class Oracle:
    """Labels by key, in a dict that a snapshot copies."""

    stored: dict[str, str] = field(default_factory=dict)
    learned: int = 0
    waiting: set[str] = field(default_factory=set)
    snapshots: dict[str, tuple[dict[str, str], int]] = field(default_factory=dict)
    forgotten: set[str] = field(default_factory=set)

    def after(self, call: str, given: dict) -> "Oracle":
        new = copy.copy(self)
        new.stored, key = dict(self.stored), given.get("id", given.get("key"))
        if call == "submit" and "y" not in given:
            new.waiting = self.waiting | {key}
        elif call == "submit" or (call == "relabel" and key in self.waiting):
            new.stored[key], new.learned = given.get("y", given.get("label")), self.learned + 1
            new.waiting = self.waiting - {key}
        elif call == "relabel" and key in self.stored:
            new.stored[key] = given["label"]
        elif call == "forget":
            new.forgotten = self.forgotten.union(given["keys"])
            new.waiting = self.waiting - new.forgotten
        elif call == "rollback":
            new.stored, new.learned = self.snapshots[given["snapshot"]]
        new.stored = {key: y for key, y in new.stored.items() if key not in new.forgotten}
        return new

    def note(self, names: list[str], before: "Oracle") -> None:
        """Whether it was asked for or undoes a rollback, a new one is of the state before."""
        self.snapshots = {n: self.snapshots.get(n, (before.stored, before.learned)) for n in names}

    def view(self) -> tuple:
        return Counter(self.stored.items()), self.learned, len(self.waiting)


def next_call(rng: random.Random, oracle: Oracle, number: int) -> tuple[str, dict]:
    (kind,), key = rng.choices(list(WEIGHTS), list(WEIGHTS.values())), f"sample-{number:06}"
    x, y = [rng.random(), rng.random()], rng.choice("abcde")
    known = sorted({*oracle.stored, *oracle.waiting})
    if len(known) > MOST_STORED / 2:
        return "forget", {"keys": rng.sample(known, 100)}
    if kind == "label" and oracle.waiting:
        return "submit", {"id": rng.choice(sorted(oracle.waiting)), "y": y}
    if kind == "relabel" and oracle.stored:
        return kind, {"key": rng.choice(known), "label": y}
    if kind == "forget" and oracle.stored:  # The second may be in snapshots alone.
        return kind, {"keys": [rng.choice(known), f"sample-{rng.randrange(number):06}"]}
    if kind == "snapshot" and oracle.stored:
        return kind, {}
    if kind == "rollback" and oracle.snapshots:
        return kind, {"snapshot": rng.choice(list(oracle.snapshots))}
    return "submit", {"x": x, "id": key} | ({} if kind == "ask" else {"y": y})


def seen(call: Call) -> tuple:
    while (status := call("status", {}))["queued"]:
        time.sleep(0.005)
    near = call("neighbours", {"x": [0, 0]}) if status["samples"] else []
    return Counter((n["key"], n["label"]) for n in near), status["samples"], status["pending"]


def embed(state: Path, pipe: Connection) -> None:
    with streamcl.Runner(new_learner(), state, checkpoint_seconds=CHECKPOINT_SECONDS) as runner:
        while True:
            call, given = pipe.recv()
            if call == "neighbours":
                near = runner.neighbours(given["x"], MOST_STORED)
                pipe.send([{"key": one.key, "label": one.label} for one in near])
            else:
                pipe.send(getattr(runner, call)(**given))


def start_runner(state: Path) -> tuple[BaseProcess, Call]:
    ours, theirs = processes.Pipe()
    (process := processes.Process(target=embed, args=(state, theirs))).start()
    theirs.close()
    return process, lambda call, given: ours.send((call, given)) or ours.recv()


def serve_quietly(state: Path, port: int) -> None:
    logging.disable(logging.INFO)
    serve(state, port)


def start_server(state: Path) -> tuple[BaseProcess, Call]:
    client = httpx.Client(base_url=f"http://127.0.0.1:{(port := free_port())}", timeout=60)
    (process := processes.Process(target=serve_quietly, args=(state, port))).start()
    routes = {"submit": "learn", "snapshot": "snapshots"}
    routes["neighbours"] = f"neighbours?count={MOST_STORED}"
    named = {"snapshot": "snapshot", "rollback": "undo"}

    def call(name: str, given: dict) -> Any:
        method = "GET" if name in ("status", "snapshots") else "POST"
        while process.is_alive():
            with suppress(httpx.ConnectError):
                answer = client.request(method, routes.get(name, name), json=given)
                found = answer.raise_for_status().json()
                return found[named[name]] if name in named else found
            time.sleep(0.01)
        raise EOFError

    return process, call


def trial(start: Callable[[Path], tuple[BaseProcess, Call]], state: Path, kills: int) -> dict:
    rng, counts, oracle, doubtful = random.Random(1), Counter(), Oracle(), None
    for life in range(kills + 1):
        process, call = start(state)
        # One life in four is cut short while it starts or replays.
        is_short, timer = life < kills and rng.random() < 0.25, None
        if is_short:
            (timer := threading.Timer(rng.uniform(0, 0.5), process.kill)).start()
        with suppress(EOFError, ConnectionError, httpx.TransportError):
            view, names = seen(call), [one["name"] for one in call("snapshots", {})]
            before, options = oracle, [oracle, *([oracle.after(*doubtful)] if doubtful else [])]
            matching = [one for one in options if one.view() == view]
            counts.update(checks=1, faults=not matching)
            (oracle := (matching or options)[0]).note(names, before)
            # A forget that touches only snapshots cannot be seen, so it is made again.
            doubtful = doubtful if doubtful and doubtful[0] == "forget" else None
            if life < kills and not is_short and not oracle.learned:  # It builds the network.
                doubtful = "submit", {"x": [0.5, 0.5], "y": "a", "id": f"first-{life}"}
                call(*doubtful)
                oracle, doubtful = oracle.after(*doubtful), None
            if life < kills and not is_short:
                (timer := threading.Timer(rng.uniform(0, 0.5), process.kill)).start()
            while doubtful or life < kills:
                doubtful = doubtful or next_call(rng, oracle, counts["numbers"] + 1)
                counts["numbers"] += 1
                name = call(*doubtful)
                counts.update(calls=1, rollbacks=doubtful[0] == "rollback")
                before, oracle, made, doubtful = oracle, oracle.after(*doubtful), doubtful[0], None
                if made in ("snapshot", "rollback"):
                    oracle.note([*oracle.snapshots, name], before)
                    oracle.note([one["name"] for one in call("snapshots", {})], before)
        timer.join() if timer else process.terminate()
        process.join()
    assert counts["calls"] > kills, "the lives were too short to test anything"
    kept = b"".join(path.read_bytes() for path in state.rglob("*") if path.is_file())
    counts["faults"] += sum(key.encode() in kept for key in oracle.forgotten)
    return {"kills": kills} | {n: counts[n] for n in ("calls", "rollbacks", "checks", "faults")}


def kills(request: Request) -> Results:
    prepare_lives(__name__)
    starts = {"The server": start_server, "The runner": start_runner}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        futures = {
            name: pool.submit(trial, starts[name], Path(folder, name), KILLS)
            for name in filter(request.wants, starts)
        }
        for name, future in futures.items():
            yield Measured(name, future.result())
