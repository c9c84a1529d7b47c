"""One run of a study, as a worker does it."""

import os
import shutil
import socket
import tempfile
import traceback
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from streamcl.core.plugins import load_plugin
from streamcl.experiment.config import CHECKPOINT, LOG, RunConfig
from streamcl.experiment.driving import drive
from streamcl.experiment.result import result_of
from streamcl.experiment.run import Run
from streamcl.learner.checkpoint import read_checkpoint

#: How often a run whose worker died is started again.
RETRIES = 2
WARM_UP_UPDATES, WARM_UP_SAMPLES = 4, 256
_warmed: set[object] = set()
#: A result, or why there is none.
Outcome = dict[str, Any] | str


@dataclass(frozen=True)
class Job:
    config: RunConfig
    folder: Path
    device: str
    threads: int
    tensorboard: bool
    plugins: tuple[str, ...]


def execute_on_node(job: Job, token: Path, home: Path) -> Outcome:
    """A node shares the study's folder if it sees `token`, a file that only this sweep has.

    If not, it works in a folder of its own, which no later sweep can take for its own run.
    """
    with suppress(OSError):  # Relative paths, as of a model's folder, start at the driver's `home`.
        os.chdir(home)
    if os.path.exists(token):
        return execute(job)
    folder = Path(tempfile.gettempdir(), f"streamcl{token.name}-{job.folder.name}")
    folder.mkdir(mode=0o700, exist_ok=True)
    outcome = execute(replace(job, folder=folder))
    if isinstance(outcome, str):
        outcome += f"\n{(folder / LOG).read_text()[-4000:]}"
    shutil.rmtree(folder)
    return outcome


def execute(job: Job) -> Outcome:
    """The result travels back, since a cluster's node may not share the folder."""
    job.folder.mkdir(parents=True, exist_ok=True)
    with FileLock(job.folder / ".lock"), (job.folder / LOG).open("a", buffering=1) as log:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        log.write(f"{now} started on {socket.gethostname()} in process {os.getpid()}\n")
        try:
            return _run(job)
        except Exception as error:  # One run's failure must not end the study.
            traceback.print_exc(file=log)
            return f"{type(error).__name__}: {error}"


def _warm_up(run: Run, device: str) -> None:
    """A twin takes a method's first updates in this process, which import and load its code."""
    config = run.config
    if (kind := (config.method, config.backbone, config.horizon, run.kind)) in _warmed:
        return
    _warmed.add(kind)
    twin = Run(replace(config, validation=None, eval_every=run.length), device, splits=run.splits)
    while twin.learner.usage.steps < WARM_UP_UPDATES and twin.position < WARM_UP_SAMPLES:
        if twin.evaluates_next or twin.finished:
            return
        twin.advance()


def _run(job: Job) -> Outcome:
    for plugin in job.plugins:
        load_plugin(plugin)
    torch.set_num_threads(job.threads)
    checkpoint = job.folder / CHECKPOINT
    run = Run(job.config, job.device, read_checkpoint(checkpoint) if checkpoint.exists() else None)
    _warm_up(run, job.device)
    drive(run, job.folder, job.tensorboard)
    if not run.finished:  # It was told to stop, and has saved. Its pool sees a worker that died.
        raise SystemExit
    return result_of(run)
