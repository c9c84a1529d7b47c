"""Runs as tasks on a Ray cluster."""

import logging
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from streamcl.core.errors import InvalidValueError
from streamcl.core.extras import import_extra
from streamcl.experiment.sweep.job import RETRIES, Job, Outcome, execute_on_node

#: How long a cluster may take to start a node that has room for a run.
SCALING_SECONDS = 600


class RayPool:
    def __init__(
        self, address: str, workers: int | None, threads: int, gpus: float, out: Path
    ) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        if address == "local":  # Ray then gives its node the loopback address.
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        self._ray = ray = import_extra("ray", "ray")
        self.workers, self.threads, self.gpus = workers, threads, gpus
        new = {"include_dashboard": False} if address == "local" else {}
        ray.init(address, logging_level=logging.ERROR, **new)
        lack = f"a run's {threads} cores and {gpus:g} GPUs"
        if not self._has_room() and address == "local":
            ray.shutdown()
            raise InvalidValueError(f"this machine lacks {lack}")
        if not self._has_room():
            logging.getLogger("streamcl").warning("No node has %s. Waiting for one.", lack)
        self._lack, self._token = lack, out.resolve() / f".sweep-{uuid.uuid4().hex}"
        self._token.touch()
        # CUDA reads its GPU once in a process, so only a worker without one may be used again.
        options = {"num_cpus": threads, "num_gpus": gpus, "max_calls": 1 if gpus else 0}
        self._execute = ray.remote(**options, max_retries=RETRIES)(execute_on_node)

    def outcomes(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Outcome]]:
        ray, waiting = self._ray, iter(jobs)
        busy: dict[Any, Job] = {}
        had_room = time.monotonic()
        while True:
            if self._has_room():
                had_room = time.monotonic()
            elif time.monotonic() - had_room > SCALING_SECONDS:
                raise InvalidValueError(f"no node of the cluster has {self._lack}")
            free = self.workers and self.workers - len(busy)
            busy |= {self._start(job): job for job in islice(waiting, free)}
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
        self._token.unlink(missing_ok=True)

    def _start(self, job: Job) -> Any:
        """Ray may show a task the GPUs it did not ask for, and all would take the first."""
        device = "cpu" if job.device == "auto" and not self.gpus else job.device
        job = replace(job, folder=job.folder.resolve(), device=device)
        return self._execute.remote(job, self._token, Path.cwd())

    def _has_room(self) -> bool:
        nodes = (node["Resources"] for node in self._ray.nodes() if node["Alive"])
        return any(n.get("CPU", 0) >= self.threads and n.get("GPU", 0) >= self.gpus for n in nodes)
