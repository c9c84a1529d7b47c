"""The `streamcl` command. torch is imported inside each command, so that `--help` is quick."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import streamcl
from streamcl.budget.spec import preset_names
from streamcl.run_config import RunConfig

_DEFAULTS = RunConfig()
_COUNT = click.IntRange(min=1)
_STREAMS = click.Choice(["gaussian", "disjoint", "blurry", "tasks", "as-is"], case_sensitive=False)
_BACKBONES = "compact:WIDTH, small, resnet32, timm:NAME or hf:NAME"


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (ValueError, OSError) as error:
            raise click.ClickException(str(error)) from error


def _parse_settings(
    _: click.Context, __: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"expected NAME=VALUE, not {pair!r}")
        value: Any = {"true": True, "false": False}.get(text.strip().lower(), text.strip())
        for number in (float, int):
            with suppress(ValueError):
                value = number(text)
        settings[name.strip().lower().replace("-", "_")] = value
    return settings


@click.group(cls=_Group, context_settings={"show_default": True, "max_content_width": 100})
@click.version_option(streamcl.__version__)
def main() -> None:
    """Continual learning from a stream, inside an enforced budget of FLOPs and bytes."""


@main.command()
@click.option(
    "--data",
    type=click.Path(resolve_path=True),
    multiple=True,
    help="Parquet or IDX files, class folders or JSON Lines. Repeat it to make each a task.  "
    "[default: a bundled Fashion-MNIST subset]",
)
@click.option("--label-column", metavar="NAME", help="The label column, if ambiguous.")
@click.option(
    "--holdout",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="SHARE",
    help="Evaluate on this share of the training data, for tuning.",
)
@click.option("--limit", type=_COUNT, metavar="N", help="Use a seeded subset of N samples.")
@click.option(
    "--stream",
    type=_STREAMS,
    help=f"The order of arrival.  [default: {_DEFAULTS.stream}; tasks for several data sets]",
)
@click.option(
    "--sigma",
    type=float,
    default=_DEFAULTS.sigma,
    metavar="X",
    help="gaussian: each class's spread in time.",
)
@click.option(
    "--tasks",
    type=_COUNT,
    default=_DEFAULTS.tasks,
    metavar="N",
    help="disjoint, blurry, tasks: the number of tasks.",
)
@click.option(
    "--task-order",
    metavar="A,B,C",
    help="The order of the tasks in the data's task column.  [default: as they first appear]",
)
@click.option(
    "--blur",
    type=click.FloatRange(0, 1),
    default=_DEFAULTS.blur,
    metavar="SHARE",
    help="blurry: the share of samples outside their task.",
)
@click.option(
    "--imbalance",
    type=float,
    default=_DEFAULTS.imbalance,
    metavar="RATIO",
    help="Thin the classes to a long tail; the rarest keeps 1/RATIO of its samples.",
)
@click.option(
    "--method",
    default=_DEFAULTS.method,
    metavar="NAME",
    help="default, al-sar, al, sar, balanced-er, er, er-ace, der++, mir, gdumb, icarl, finetune; "
    "on a frozen backbone: ncm, slda, ridge; with adapters: tree-sar, tree-lora, lb-cl, o-lora, "
    "inc-lora, seq-lora; growing a ViT: artihippo.",
)
@click.option(
    "--backbone", metavar="NAME", help=f"auto, {_BACKBONES}.  [default: the method's own]"
)
@click.option(
    "--image-size",
    type=_COUNT,
    metavar="N",
    help="The network's input side.  [default: the first image's size]",
)
@click.option("--max-tokens", type=_COUNT, metavar="N", help="Where texts are cut.  [default: 128]")
@click.option(
    "--freeze-depth",
    type=click.IntRange(min=0),
    metavar="N",
    help="Freeze N blocks in every update.",
)
@click.option(
    "--set",
    "method_settings",
    multiple=True,
    callback=_parse_settings,
    metavar="NAME=VALUE",
    help="A method setting, such as augment=randaugment, "
    "learning_rate=3e-4 or batch_size=32. Repeatable.",
)
@click.option("--budget", metavar="PRESET", help=f"A TOML file, or: {', '.join(preset_names())}.")
@click.option("--flops-per-sample", metavar="414M", help="Overrides the budget's compute.")
@click.option("--updates-per-sample", metavar="1/16", help="The same, in unfrozen updates.")
@click.option("--memory", metavar="16MiB", help="Overrides the budget's bytes; or 'unlimited'.")
@click.option(
    "--seed",
    type=click.IntRange(min=0),
    default=_DEFAULTS.seed,
    metavar="N",
    help="Fixes the stream and the learner.",
)
@click.option(
    "--eval-every",
    type=_COUNT,
    metavar="N",
    help="Samples between evaluations.  [default: 1/20 of the stream]",
)
@click.option(
    "--prequential/--no-prequential",
    default=_DEFAULTS.prequential,
    help="Predict each sample before learning it.",
)
@click.option("--device", default="auto", metavar="NAME", help="auto, cpu, cuda or cuda:N.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Where to write.  [default: a folder in runs/, named by the settings]",
)
@click.option("--resume", is_flag=True, help="Go on from the checkpoint in the output folder.")
@click.option("--overwrite", is_flag=True, help="Replace the run in the output folder.")
def run(device: str, out: Path | None, resume: bool, overwrite: bool, **options: Any) -> None:
    """Learn a stream, evaluating along the way.

    Writes result.json, accuracy.png and a checkpoint. Ctrl-C saves, and --resume goes on.
    """
    if resume and overwrite:
        raise click.UsageError("give --resume or --overwrite, not both")
    from streamcl.command.run import run_command

    source_of = click.get_current_context().get_parameter_source
    given = {n: value for n, value in options.items() if source_of(n) != ParameterSource.DEFAULT}
    if paths := given.get("data"):
        given["data"] = paths[0] if len(paths) == 1 else list(paths)
    try:
        status = run_command(given, device, out, resume, overwrite)
    except TypeError as error:
        raise click.ClickException(str(error)) from error
    sys.exit(status)


@main.command(epilog=f"BACKBONE is {_BACKBONES}.")
@click.argument("backbone")
@click.option("--image-size", type=_COUNT, metavar="N", help="[default: the backbone's own]")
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
@click.option("--format", "kind", type=click.Choice(["peft", "merged"], False), default="peft")
def export(checkpoint: str, folder: str, kind: str) -> None:
    """Write an adapter method's model, head and labels to a new folder."""
    streamcl.load(checkpoint, device="cpu").export(folder, format=kind)
    click.echo(f"Wrote {folder}")
