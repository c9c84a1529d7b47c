"""Runs as tasks on a Ray cluster."""

import logging
import os
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from streamcl.core.errors import InvalidValueError
from streamcl.core.extras import import_extra
from streamcl.experiment.sweep.job import RETRIES, Job, Outcome, execute


class RayPool:
    def __init__(self, address: str, workers: int | None, threads: int, gpus: float) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        if address == "local":  # Ray then gives its node the loopback address.
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        self._ray = ray = import_extra("ray", "ray")
        self.workers = workers
        new = {"include_dashboard": False} if address == "local" else {}
        ray.init(address, logging_level=logging.ERROR, **new)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        fits = any(node.get("CPU", 0) >= threads and node.get("GPU", 0) >= gpus for node in nodes)
        if not fits and address == "local":
            ray.shutdown()
            raise InvalidValueError(f"this machine lacks a run's {threads} cores and {gpus:g} GPUs")
        # Ray would give a task with a GPU a new process each time, and import torch again.
        options = {"num_cpus": threads, "num_gpus": gpus, "max_retries": RETRIES, "max_calls": 0}
        self._execute = ray.remote(**options)(execute)

    def outcomes(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Outcome]]:
        ray, waiting = self._ray, iter(jobs)
        busy: dict[Any, Job] = {}
        while True:
            free = self.workers and self.workers - len(busy)
            busy |= {self._execute.remote(job): job for job in islice(waiting, free)}
            if not busy:
                return
            for task in ray.wait(list(busy), timeout=1)[0]:
                try:
                    outcome = ray.get(task)
                except ray.exceptions.RayError as error:
                    outcome = f"{type(error).__name__}: {str(error).strip().splitlines()[-1]}"
                yield busy.pop(task), outcome

    def close(self) -> None:
        self._ray.shutdown()
