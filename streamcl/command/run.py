"""`streamcl run`: the output folder, the progress bar, and stopping safely."""

import json
import shlex
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich import progress
from rich.console import Console

from streamcl.checkpoint import read_checkpoint
from streamcl.command.plot import plot_accuracy
from streamcl.command.summary import summary_table
from streamcl.core.errors import CheckpointError, DataError
from streamcl.core.files import replacing
from streamcl.core.part import State
from streamcl.growth.picture import draw_growth
from streamcl.result import result_of
from streamcl.run import Run
from streamcl.run_config import RunConfig, check_unchanged

CHECKPOINT, RESULT = "checkpoint.safetensors", "result.json"
PLOT, GROWTH = "accuracy.png", "growth.png"
SAVE_EVERY_SECONDS = 60
INTERRUPTED_STATUS = 130


def run_command(
    given: dict[str, Any], device: str, out: Path | None, resume: bool, overwrite: bool
) -> int:
    """`given` holds the `RunConfig` fields that the user typed. Returns the exit status."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    config = RunConfig(**given)
    if len(config.paths) > 1 and "stream" not in given:
        config = replace(config, stream="tasks")
    out = out or Path("runs") / config.folder_name()
    saved = None if overwrite else _saved_run(out, config, resume)
    if saved:
        config = _resumed_config(saved, given, out)
    elif resume:
        console.print(f"{out} has no checkpoint yet, so the run starts from the beginning.")
    run = Run(config, device, saved)
    del saved  # a second copy of the learner
    console.print(
        f"{run.learner}\n{run.length:,} samples in {config.stream} order, evaluated every "
        f"{run.eval_every:,} on {run.splits.test_origin} ({len(run.splits.test):,} {run.kind})."
    )
    out.mkdir(parents=True, exist_ok=True)

    _drive(run, out, console)
    if not run.finished:
        console.print(
            f"Saved at sample {run.position:,}. To go on: "
            f"streamcl run --resume --out {shlex.quote(str(out))}"
        )
        return INTERRUPTED_STATUS
    result = result_of(run)
    with replacing(out / RESULT) as scratch:
        scratch.write_text(json.dumps(result, indent=2) + "\n")
    with replacing(out / PLOT) as scratch:
        plot_accuracy(result, scratch)
    console.print(summary_table(result), soft_wrap=False)
    if "tree_depth" in run.learner.settings:
        console.print(run.learner.draw_tree())
    pictures = PLOT
    if result["growth"]:
        draw_growth(result["growth"], out / GROWTH)
        pictures += f", {GROWTH}"
    console.print(f"Wrote {RESULT}, {pictures} and {CHECKPOINT} to {out}")
    return 0


def _saved_run(out: Path, config: RunConfig, resume: bool) -> State | None:
    """The checkpoint to go on from. Without `resume`, refuse to destroy another run's work."""
    if not (out / CHECKPOINT).exists():
        if (out / RESULT).exists():
            raise FileExistsError(f"{out} holds a result; give --overwrite, or another --out")
        return None
    saved = read_checkpoint(out / CHECKPOINT)
    if "run" not in saved:
        raise CheckpointError(f"{out / CHECKPOINT} holds a learner, but no run")
    if resume:
        return saved
    if not saved["run"]["finished"]:
        raise FileExistsError(f"{out} holds an unfinished run; give --resume or --overwrite")
    if RunConfig(**saved["run"]["config"]) != config:
        raise FileExistsError(
            f"{out} holds a run with other settings; give --overwrite, or another --out"
        )
    return None


def _resumed_config(saved: State, given: dict[str, Any], out: Path) -> RunConfig:
    before = RunConfig(**saved["run"]["config"])
    check_unchanged(before, given, f"the run in {out}")
    return replace(before, **given)


def _drive(run: Run, out: Path, console: Console) -> None:
    """Advance until the end or a signal, then save."""
    stale = [] if run.position else [out / RESULT, out / PLOT, out / GROWTH]

    def save() -> None:
        run.save(out / CHECKPOINT)
        while stale:  # They describe the run whose checkpoint was just replaced.
            stale.pop().unlink(missing_ok=True)

    saved_at = time.monotonic()
    with _stop_requests() as stop, _progress_bar(console) as bar:
        task = bar.add_task("", total=run.length, completed=run.position, score="")
        while not (run.finished or stop.is_set()):
            evaluating, plan = run.evaluates_next, run.learner.plan
            bar.update(task, description="evaluating" if evaluating else "learning  ")
            try:
                run.advance()
            except DataError as error:
                save()
                raise DataError(f"{error}. The run is saved: mend it, then --resume") from error
            if run.learner.plan != plan:
                console.print(f"For this budget and image size: {run.learner.plan}.")
            bar.update(task, completed=run.position)
            curve = run.evaluator.record.curve
            if evaluating and curve and curve[-1]["samples"] == run.position:
                score = f"accuracy {curve[-1]['accuracy']:.1%}"
                bar.update(task, score=score)
                if not console.is_terminal:  # A log file shows no moving bar.
                    console.print(f"{run.position:,}/{run.length:,}: {score}")
            if time.monotonic() - saved_at > SAVE_EVERY_SECONDS:
                save()
                saved_at = time.monotonic()
        save()


def _progress_bar(console: Console) -> progress.Progress:
    return progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(bar_width=None),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[score]}"),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        refresh_per_second=2,
        speed_estimate_period=120,
    )


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turn Ctrl-C and SIGTERM into a flag, since state is only whole between chunks."""
    stop = threading.Event()
    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def request_stop(*_: object) -> None:
        stop.set()
        restore()  # so a second signal ends the program at once

    for number in previous:
        signal.signal(number, request_stop)
    try:
        yield stop
    finally:
        restore()
