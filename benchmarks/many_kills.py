"""Kill a server of several learners among calls of every kind, and hold each to its own oracle."""

import logging
import random
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from benchmarks.crashes import free_port, prepare_lives, processes, serve
from benchmarks.harness import Measured, Request, Results
from benchmarks.kills import KILLS, MOST_STORED, Oracle, next_call, seen

NAMES = "a", "A", "b", "c"
MAX_OPEN, DELETIONS, PROMOTIONS = 2, 0.004, 0.02
_ROUTES = {"submit": "learn", "snapshot": "snapshots", "promote": "candidate/promote"}
_ROUTES["neighbours"] = f"neighbours?count={MOST_STORED}"


def serve_quietly(state: Path, port: int) -> None:
    logging.disable(logging.INFO)
    serve(state, port, f"--max-open={MAX_OPEN}")


def call(client: httpx.Client, name: str, verb: str, given: dict) -> Any:
    if verb == "delete":
        return client.delete(f"learners/{name}").raise_for_status()
    method = "GET" if verb in ("status", "snapshots") else "POST"
    answer = client.request(method, f"learners/{name}/{_ROUTES.get(verb, verb)}", json=given)
    if answer.status_code == 404 and method == "GET":
        return [] if verb == "snapshots" else dict.fromkeys(("queued", "samples", "pending"), 0)
    return answer.raise_for_status().json()


def after(oracle: Oracle, verb: str, given: dict) -> Oracle:
    if verb == "delete":
        return Oracle(forgotten=oracle.forgotten | oracle.waiting | oracle.stored.keys())
    if verb == "promote":  # The candidate was taught just the stored samples.
        return replace(oracle, learned=len(oracle.stored))
    return oracle.after(verb, given)


def next_calls(rng: random.Random, oracle: Oracle, number: int) -> list[tuple[str, dict]]:
    if oracle.stored and (chance := rng.random()) < DELETIONS + PROMOTIONS:
        candidate = "candidate", {"backbone": rng.choice(["mlp:8", "mlp:16"])}
        return [("delete", {})] if chance < DELETIONS else [candidate, ("promote", {})]
    return [next_call(rng, oracle, number)]


class Trial:
    def __init__(self, state: Path) -> None:
        self.state, self.rng, self.counts = state, random.Random(1), Counter()
        self.oracles = {name: Oracle() for name in NAMES}
        #: The call that a kill has interrupted, with its learner's name.
        self.doubtful: tuple[str, str, dict] | None = None

    def live(self, is_last: bool) -> None:
        client = httpx.Client(base_url=f"http://127.0.0.1:{(port := free_port())}", timeout=60)
        (process := processes.Process(target=serve_quietly, args=(self.state, port))).start()
        # One life in four is cut short while it starts or replays.
        timer = threading.Timer(self.rng.uniform(0, 0.6), process.kill)
        if is_short := not is_last and self.rng.random() < 0.25:
            timer.start()
        with client, suppress(httpx.TransportError):
            while process.is_alive() and not _answers(client):
                time.sleep(0.01)
            for name in NAMES:
                self._check(partial(call, client, name), name)
            if self.doubtful:  # A forget that touches only snapshots cannot be seen.
                self._make(client, *self.doubtful)
            if not (is_last or is_short):
                timer.start()
            while not is_last:
                self.counts["numbers"] += 1
                name = self.rng.choice(NAMES)
                for verb, given in next_calls(self.rng, self.oracles[name], self.counts["numbers"]):
                    self._make(client, name, verb, given)
        process.terminate() if is_last else timer.join()
        process.join()

    def _check(self, ask: Any, name: str) -> None:
        view, snapshots = seen(ask), [one["name"] for one in ask("snapshots", {})]
        options = [before := self.oracles[name]]
        if self.doubtful and self.doubtful[0] == name:
            options.append(after(before, *self.doubtful[1:]))
            self.doubtful = self.doubtful if self.doubtful[1] == "forget" else None
        matching = [one for one in options if one.view() == view]
        self.counts.update(checks=1, faults=not matching)
        self.oracles[name] = (matching or options)[0]
        self.oracles[name].note(snapshots, before)

    def _make(self, client: httpx.Client, name: str, verb: str, given: dict) -> None:
        self.doubtful, before = (name, verb, given), self.oracles[name]
        if verb == "forget":  # Another learner's key is none of this one's.
            given["keys"] = [key for key in given["keys"] if key in self._own(name)] or ["none"]
        answer = call(client, name, verb, given)
        self.oracles[name], self.doubtful = after(before, verb, given), None
        self.counts.update(["calls", verb])
        if verb in ("snapshot", "rollback", "promote"):
            oracle = self.oracles[name]
            oracle.note([*before.snapshots, answer.get("undo") or answer["snapshot"]], before)
            oracle.note([one["name"] for one in call(client, name, "snapshots", {})], before)

    def _own(self, name: str) -> set[str]:
        oracle = self.oracles[name]
        return {*oracle.stored, *oracle.waiting}.union(*(s for s, _ in oracle.snapshots.values()))


def _answers(client: httpx.Client) -> bool:
    with suppress(httpx.ConnectError):
        return client.get("healthz").is_success
    return False


def many_kills(_: Request, kills: int = KILLS) -> Results:
    prepare_lives(__name__)
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(Path(folder))
        for life in range(kills + 1):
            trial.live(is_last=life == kills)
        kept = b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())
    counts, gone = trial.counts, {key for one in trial.oracles.values() for key in one.forgotten}
    figures = {"kills": kills, "calls": counts["calls"], "rollbacks": counts["rollback"]}
    figures |= {"promotions": counts["promote"], "deletions": counts["delete"]}
    faults = counts["faults"] + sum(key.encode() in kept for key in gone - {"none"})
    yield Measured(
        "Four learners, two open", figures | {"checks": counts["checks"], "faults": faults}
    )
