"""`streamcl run`: the output folder, the progress bar, and stopping safely."""

import shlex
import textwrap
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich import progress
from rich.console import Console

from streamcl.command.plot import plot_accuracy, plot_prequential
from streamcl.command.summary import summary_table
from streamcl.core.errors import CheckpointError
from streamcl.core.files import replacing, save_figure
from streamcl.core.state import State
from streamcl.experiment.config import (
    CHECKPOINT,
    PLOT,
    RESULT,
    RunConfig,
    check_unchanged,
    write_result,
)
from streamcl.experiment.driving import drive
from streamcl.experiment.result import result_of
from streamcl.experiment.run import Run
from streamcl.learner.checkpoint import read_checkpoint
from streamcl.recipes.catalog import pictured
from streamcl.recipes.settings import AUTO

INTERRUPTED_STATUS = 130


def run_command(
    given: dict[str, Any],
    device: str,
    out: Path | None,
    resume: bool,
    overwrite: bool,
    tensorboard: bool,
) -> int:
    """`given` holds the `RunConfig` fields that the user typed. Returns the exit status."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    config = RunConfig.of(given)
    out = out or Path("runs") / config.folder_name()
    saved = None if overwrite else _saved_run(out, config, resume)
    if saved:
        config = _resumed_config(saved, given, out)
    elif resume:
        console.print(f"{out} has no checkpoint yet, so the run starts from the beginning.")
    run = Run(config, device, saved)
    del saved  # a second copy of the learner
    test = f"{run.splits.test_origin} ({len(run.test):,} samples)"
    tested = f"evaluated every {run.eval_every:,} on {test}"
    if config.horizon:
        tested = f"each scored before its label comes, at a horizon of {config.horizon:,}"
    console.print(f"{_choices(run)}\n{run.length:,} samples in {config.stream} order, {tested}.")
    if columns := run.splits.train.columns:
        inputs = textwrap.shorten(", ".join(columns[:-1]), 300)
        role = run.target.noun
        console.print(f"The {role} is {columns[-1]}, and the {run.kind} are from: {inputs}")
    out.mkdir(parents=True, exist_ok=True)

    _drive(run, out, console, tensorboard)
    if not run.finished:
        console.print(
            f"Saved at sample {run.position:,}. To go on: "
            f"streamcl run --resume --out {shlex.quote(str(out))}"
        )
        return INTERRUPTED_STATUS
    result = result_of(run)
    write_result(result, out)
    with replacing(out / PLOT) as scratch:
        (plot_prequential if config.horizon else plot_accuracy)(result, scratch)
    console.print(summary_table(result), soft_wrap=False)
    if tree := result["insights"]["tree"]:
        console.print(tree)
    written = [RESULT, PLOT]
    for key, picture in pictured(result):
        written.append(f"{key}.png")
        save_figure(picture.figure(result[key]), out / written[-1])
    console.print(f"Wrote {', '.join(written)} and {CHECKPOINT} to {out}")
    return 0


def _choices(run: Run) -> str:
    data = ", ".join(path.name for path in run.config.paths) or "the bundled Fashion-MNIST subset"
    if not run.session:
        return f"Learning {data} with {run.config.method}, which keeps to no budget."
    device = "the CPU" if run.device.type == "cpu" else str(run.device)
    return f"Learning {data} on {device} with {_network(run)}. The budget is {run.learner.budget}."


def _network(run: Run) -> str:
    assert run.session
    config = run.session.state.config
    network = f"the network {config.backbone}"
    if config.backbone == AUTO:
        network = "a network that suits the budget and the first sample"
    rows = run.learner.settings.get("batch_size", AUTO)
    batches = "" if rows == AUTO else f", in batches of {rows}"
    stands_for = "" if config.recipe == run.config.method else f" (here {config.recipe})"
    return f"the method {run.config.method!r}{stands_for} and {network}{batches}"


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


def _drive(run: Run, out: Path, console: Console, tensorboard: bool) -> None:
    plan, shown_at = run.learner.plan, 0.0
    with _progress_bar(console) as bar:
        task = bar.add_task("learning  ", total=run.length, completed=run.position, score="")

        def watch(evaluated: bool) -> None:
            nonlocal plan, shown_at
            if not (evaluated or run.evaluates_next or time.monotonic() > shown_at + 0.05):
                return  # A table's row takes less time than this would.
            shown_at = time.monotonic()
            if run.learner.plan != plan:
                plan = run.learner.plan
                console.print(f"For this budget and input size, it is {_network(run)}.")
            doing = "evaluating" if run.evaluates_next else "learning  "
            bar.update(task, completed=run.position, description=doing)
            if evaluated:
                found = run.evaluator.record.curve[-1][run.target.metric]
                defaults = run.config.defaults
                score = f"{defaults.score} {found:{defaults.score_format}}"
                bar.update(task, score=score)
                if not console.is_terminal:  # A log file shows no moving bar.
                    console.print(f"{run.position:,}/{run.length:,}: {score}")

        drive(run, out, tensorboard, watch)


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
