"""`streamcl sweep`: tuning, then the reported runs, with progress and what failed."""

import json
import os
import shlex
import signal
import statistics
import time
from contextlib import closing
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from rich import progress
from rich.console import Console

from streamcl.budget.units import format_flops
from streamcl.command.run import INTERRUPTED_STATUS
from streamcl.command.summary import prequential_rows
from streamcl.core import plugins
from streamcl.core.devices import asked_for, best_device
from streamcl.core.errors import InvalidValueError
from streamcl.core.extras import import_extra
from streamcl.core.interrupts import handling
from streamcl.experiment.config import (
    CHECKPOINT,
    FAILED,
    LOG,
    RESULT,
    RunConfig,
    data_option,
    write_result,
)
from streamcl.experiment.sweep.cluster import RayPool
from streamcl.experiment.sweep.job import Job
from streamcl.experiment.sweep.local import LocalPool
from streamcl.experiment.sweep.preflight import Preflight
from streamcl.experiment.sweep.study import Cell, Study, Table, read_study


@dataclass
class _Sweep:
    study: Study
    out: Path
    how: dict[str, Any]
    console: Console
    preflight: Preflight = field(default_factory=Preflight)
    failures: int = 0

    def folder(self, config: RunConfig) -> Path:
        return (
            self.out.resolve() / ("tuning" if config.validation else "runs") / config.folder_name()
        )

    def is_done(self, config: RunConfig) -> bool:
        return (self.folder(config) / RESULT).exists()

    def trials(self) -> list[RunConfig]:
        pairs = ((cell, changes) for cell in self.study.cells for changes in cell.candidates)
        return [config for pair in pairs for config in self.study.trials(*pair)]

    def choice(self, cell: Cell) -> Table | None:
        """The best of the grid; None until all of it is measured."""
        scores = []
        for changes in cell.candidates:
            if not all(map(self.is_done, trials := self.study.trials(cell, changes))):
                return None
            results = (json.loads((self.folder(t) / RESULT).read_text()) for t in trials)
            scores.append(statistics.mean(result[self.study.metric] for result in results))
        return cell.candidates[scores.index(max(scores))] if scores else {}

    def plan(self) -> list[tuple[str, RunConfig, int]]:
        """Each run's state, options and FLOPs."""
        rows = [("done" if self.is_done(t) else "tune", t) for t in self.trials()]
        for cell in self.study.cells:
            for config in self.study.runs(cell, (chosen := self.choice(cell)) or {}):
                rows.append(
                    ("done" if chosen is not None and self.is_done(config) else "run", config)
                )
        return [(state, config, self.preflight.flops(config)) for state, config in rows]

    def run(self, pool: LocalPool | RayPool, to_do: int) -> None:
        columns = progress.BarColumn(None), progress.MofNCompleteColumn(), "{task.description}"
        started, done = time.monotonic(), 0
        with progress.Progress(*columns, progress.TimeElapsedColumn(), console=self.console) as bar:
            task = bar.add_task("", total=to_do)
            for stage in (self.trials, self._reported):
                jobs = [self._job(config) for config in stage() if not self.is_done(config)]
                for job, outcome in pool.outcomes(jobs):
                    done += 1
                    left = timedelta(
                        seconds=round((time.monotonic() - started) * (to_do / done - 1))
                    )
                    bar.update(task, completed=done, description=f"about {left} left")
                    line = f"[{done}/{to_do}, {left} left] {_describe(job.config)}"
                    self.console.print(f"{line}: {self._record(job, outcome)}")

    def _reported(self) -> list[RunConfig]:
        configs = []
        for cell in self.study.cells:
            if (chosen := self.choice(cell)) is None:
                self.console.print(f"{_describe(cell.config, False)} waits for a tuning run")
                continue
            if chosen:
                self.console.print(f"Chose {_describe(cell.with_settings(chosen), False)}")
            configs += self.study.runs(cell, chosen)
        return configs

    def _job(self, config: RunConfig) -> Job:
        how = (self.how[name] for name in ("device", "threads", "tensorboard"))
        device, threads, tensorboard = how
        self.folder(config).mkdir(parents=True, exist_ok=True)
        (self.folder(config) / LOG).touch()  # By this a report knows of a run that never started.
        return Job(config, self.folder(config), device, threads, tensorboard, (*plugins.loaded,))

    def _record(self, job: Job, outcome: dict[str, Any] | str) -> str:
        if isinstance(outcome, str):
            self.failures += 1
            cause, _, details = outcome.partition("\n")
            with (job.folder / LOG).open("a") as log:  # The run's own may be on another machine.
                log.write(f"{details}\n{FAILED}{cause}\n")
            return f"{FAILED}{cause} (see {job.folder / LOG})"
        write_result(outcome, job.folder)
        if not self.how["keep_checkpoints"]:
            (job.folder / CHECKPOINT).unlink(missing_ok=True)
        if job.config.horizon:
            return ", ".join(f"{name.lower()} {text}" for name, text in prequential_rows(outcome))
        return f"A_AUC {outcome['a_auc']:.1%}, A_last {outcome['a_last']:.1%}"


def sweep_command(
    path: Path, data: tuple[str, ...], out: Path, dry_run: bool, how: dict[str, Any]
) -> int:
    """Returns the exit status."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    sweep = _Sweep(read_study(path, data_option(data)), out, how, console)
    if how["gpus"] and not how["ray"]:
        raise InvalidValueError("--gpus is for --ray; to share a GPU here, give --workers")
    if how["ray"] and not how["gpus"] and how["device"].startswith("cuda"):
        raise InvalidValueError("with --ray, give --gpus too, so that Ray shares the GPUs out")
    if how["tensorboard"]:
        import_extra("tensorboard", "tensorboard")
    plan = sweep.plan()
    for state, config, flops in plan if dry_run else ():
        console.print(f"{state:4} {format_flops(flops):>13}  {_describe(config)}")
    to_do = [flops for state, _, flops in plan if state != "done"]
    console.print(
        f"{len(plan):,} runs, of which {len(plan) - len(to_do):,} are finished. "
        f"The other {len(to_do):,} may spend {format_flops(sum(to_do))}."
    )
    if dry_run:
        return 0
    try:
        if to_do:
            _run_alone(sweep, len(to_do))
    except KeyboardInterrupt:
        console.print("Stopped. The same command goes on from here.")
        return INTERRUPTED_STATUS
    if sweep.failures:
        console.print(f"Failed runs: {sweep.failures}. The same command tries them again.")
    console.print(f"For the tables and figures: streamcl report {shlex.quote(str(out))}")
    return int(sweep.failures > 0)


def _run_alone(sweep: _Sweep, to_do: int) -> None:
    sweep.out.mkdir(parents=True, exist_ok=True)
    try:
        with (
            FileLock(sweep.out / ".lock", timeout=0),
            closing(_pool(sweep.how, sweep.out)) as pool,
            handling([signal.SIGTERM], signal.default_int_handler),
        ):
            sweep.run(pool, to_do)
    except Timeout as error:
        raise BlockingIOError(f"another sweep is using {sweep.out}") from error


def _pool(how: dict[str, Any], out: Path) -> LocalPool | RayPool:
    if how["ray"]:
        return RayPool(how["ray"], how["workers"], how["threads"], how["gpus"], out)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    on_gpu = (asked_for(how["device"]) or best_device()).type != "cpu"
    return LocalPool(how["workers"] or (1 if on_gpu else max(1, (cores or 1) // how["threads"])))


def _describe(config: RunConfig, seed: bool = True) -> str:
    budget = config.budget, config.flops_per_sample, config.updates_per_sample, config.memory
    words = [config.name or config.method, config.stream, " ".join(filter(None, budget))]
    words += [f"{name}={value}" for name, value in config.method_settings.items()]
    return ", ".join(filter(None, [*words, f"seed {config.seed}" * seed]))
