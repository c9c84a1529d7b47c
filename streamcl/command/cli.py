"""The `streamcl` command. torch is imported inside each command, so that `--help` is quick."""

import gc
import logging
import sys
import warnings
from pathlib import Path
from typing import Any

import click

import streamcl
from streamcl.command.options import (
    COUNT,
    config_options,
    device_option,
    json_or_text,
    plugin_option,
    typed,
)
from streamcl.core.errors import StreamclError
from streamcl.core.extras import import_extra
from streamcl.experiment.config import BACKBONES, data_option

_tensorboard = click.option("--tensorboard", is_flag=True, help="Log each evaluation to it.")


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except (StreamclError, OSError) as error:  # Anything else is a fault, and is shown whole.
            raise click.ClickException(str(error)) from error


def _show_warning(message: object, *_: object, **__: object) -> None:
    click.echo(f"Warning: {message}", err=True)


@click.group(cls=_Group, context_settings={"show_default": True, "max_content_width": 100})
@click.version_option(streamcl.__version__)
def main() -> None:
    """Continual learning from a stream, inside an enforced budget of FLOPs and bytes."""


@main.command()
@config_options(learner_only=False)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Where to write.  [default: a folder in runs/, named by the settings]",
)
@click.option("--resume", is_flag=True, help="Go on from the checkpoint in the output folder.")
@click.option("--overwrite", is_flag=True, help="Replace the run in the output folder.")
@_tensorboard
def run(
    device: str, out: Path | None, resume: bool, overwrite: bool, tensorboard: bool, **options: Any
) -> None:
    """Learn a stream, evaluating along the way.

    Writes result.json, accuracy.png and a checkpoint. Ctrl-C saves, and --resume goes on.
    """
    if resume and overwrite:
        raise click.UsageError("give --resume or --overwrite, not both")
    from streamcl.command.run import run_command

    given = typed(options)
    if paths := given.get("data"):
        given["data"] = data_option(paths)
    sys.exit(run_command(given, device, out, resume, overwrite, tensorboard))


@main.command()
@click.option(
    "--state",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="The folder for the journal, the checkpoint and the snapshots. A restart goes on from it.",
)
@click.option(
    "--follow",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="In place of --state: be a read-only replica of the server that owns this folder.",
)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, metavar="N")
@click.option("--host", default="127.0.0.1", help="Any address but loopback needs a token.")
@click.option(
    "--token", envvar="STREAMCL_TOKEN", show_envvar=True, help="The bearer token for requests."
)
@config_options(learner_only=True)
@click.option(
    "--seconds-per-sample",
    type=float,
    metavar="S",
    help="A wall-clock budget: take fewer updates, to learn in this time on average.",
)
@click.option("--checkpoint-seconds", type=float, default=30, metavar="S")
@click.option(
    "--snapshot-seconds",
    type=click.FloatRange(0),
    default=3600,
    metavar="S",
    help="0 for no schedule.",
)
@click.option(
    "--snapshot-space", default="2GiB", metavar="BYTES", help="The most that all may take."
)
@click.option("--queue-size", type=COUNT, default=1024, metavar="N", help="Beyond it, 429.")
@click.option(
    "--max-pending", type=COUNT, default=10_000, metavar="N", help="Samples awaiting a label."
)
@click.option(
    "--default-label",
    type=json_or_text,
    metavar="LABEL",
    help="For a sample whose own label does not come. It is read as JSON, or else as a text.",
)
@click.option("--default-after", type=float, metavar="S", help="How long a sample waits for that.")
@click.option("--max-learners", type=COUNT, default=10_000, metavar="N", help="Beyond it, 413.")
@click.option("--max-open", type=COUNT, default=64, metavar="N", help="Named learners in memory.")
@click.option("--max-classes", type=COUNT, default=1000, metavar="N", help="Beyond it, 413.")
@click.option(
    "--skip-damaged", is_flag=True, help="Go on without acknowledged records that the journal lost."
)
@click.option("--name", default="default", help="The learner label of the metrics.")
def serve(state: Path | None, follow: Path | None, device: str, **options: Any) -> None:
    """Learn and predict over HTTP. The first input decides the network.

    What is acknowledged is learned exactly once, even after a crash. / is a page for the person
    on call, and /docs lists the routes.
    """
    for module in ("fastapi", "uvicorn", "python_multipart"):
        import_extra(module, "serve")
    if bool(state) == bool(follow):
        raise click.UsageError("give either --state or --follow")
    if follow and (
        unused := sorted(typed(options).keys() - {"host", "port", "token", "name", "max_open"})
    ):
        flag = "set" if unused[0] == "method_settings" else unused[0].replace("_", "-")
        raise click.UsageError(f"a replica learns nothing, so it takes no --{flag}")
    from streamcl.server import serve as server

    # A full collection stops every request for a third of a second, and each learner that is
    # opened would bring one nearer.
    gc.set_threshold(10_000, 10, 100)
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("streamcl").setLevel(logging.INFO)
    access = server.Access(
        *map(
            options.pop,
            ("host", "port", "token", "max_classes", "skip_damaged", "max_open", "max_learners"),
        )
    )
    names = (
        "seconds_per_sample",
        "checkpoint_seconds",
        "queue_size",
        "max_pending",
        "default_label",
        "default_after",
        "name",
        "snapshot_space",
    )
    running = {name: options.pop(name) for name in names}
    running["snapshot_seconds"] = options.pop("snapshot_seconds") or None
    if follow:
        server.follow(follow, access, device, running["name"])
    elif state:
        server.serve(state, access, typed(options), device, running)


@main.command()
@click.argument("study", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--data", metavar="PATH", multiple=True, help="In place of the study's data.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="[default: runs/ and the study's name]",
)
@click.option("--dry-run", is_flag=True, help="List the runs with their FLOPs, and stop.")
@click.option("--workers", type=COUNT, metavar="N", help="[default: as the cores allow]")
@click.option("--threads", type=COUNT, default=1, metavar="N", help="For each run.")
@device_option
@click.option(
    "--ray",
    is_flag=False,
    flag_value="local",
    metavar="[ADDRESS]",
    help="Run on this Ray cluster or, with no address, on a new local one.",
)
@click.option(
    "--gpus",
    type=click.FloatRange(0, 1),
    default=0,
    metavar="SHARE",
    help="With --ray: each run's share of a GPU.",
)
@click.option("--keep-checkpoints", is_flag=True, help="Keep those of finished runs.")
@_tensorboard
@plugin_option
def sweep(study: Path, data: tuple[str, ...], out: Path | None, dry_run: bool, **how: Any) -> None:
    """Run a study: methods × streams × budgets × seeds.

    Run it again to go on after a stop or a failure: finished runs are skipped.
    """
    from streamcl.command.sweep import sweep_command

    sys.exit(sweep_command(study, data, out or Path("runs", study.stem), dry_run, how))


@main.command()
@click.argument(
    "folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="[default: DIR/report.html]",
)
def report(folder: Path, out: Path | None) -> None:
    """Write one HTML page on every run under DIR, with its tables and figures beside it."""
    from streamcl.report.page import files_folder, write_report

    out = out or folder / "report.html"
    for warning in write_report(folder, out):
        _show_warning(warning)
    click.echo(f"Wrote {out}, and its tables and figures to {files_folder(out)}")


@main.command(epilog=f"BACKBONE is {BACKBONES}.")
@click.argument("backbone")
@click.option("--image-size", type=COUNT, metavar="N", help="[default: the backbone's own]")
@click.option(
    "--batch-size",
    type=click.IntRange(min=2),
    default=16,
    metavar="N",
    help="The batch for the price of an update.",
)
def flops(backbone: str, image_size: int | None, batch_size: int) -> None:
    """Print a backbone's forward and backward cost by block, beside fvcore's count."""
    from streamcl.command.flops import print_flops

    print_flops(backbone, image_size, batch_size)


@main.command()
@click.argument("checkpoint", type=click.Path(exists=True, dir_okay=False))
@click.argument("folder", type=click.Path(file_okay=False))
@click.option(
    "--format",
    "kind",
    type=click.Choice(["peft", "merged", "onnx"], False),
    help="[default: peft for adapter methods, and otherwise onnx]",
)
@plugin_option
def export(checkpoint: str, folder: str, kind: str | None) -> None:
    """Write the model and its labels to a new folder. peft and merged are for adapter methods."""
    streamcl.load(checkpoint, device="cpu").export(folder, format=kind)
    click.echo(f"Wrote {folder}")
