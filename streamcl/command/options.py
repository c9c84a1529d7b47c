"""The options that describe a learner, which several commands take."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click
from click.core import ParameterSource

from streamcl.budget.spec import preset_names
from streamcl.core.plugins import load_plugin
from streamcl.experiment.config import TARGETS, RunConfig
from streamcl.recipes.catalog import METHODS

DEFAULTS = RunConfig()
COUNT = click.IntRange(min=1)
BACKBONES = "compact:WIDTH, small, resnet32, timm:NAME or hf:NAME"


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


def _load_plugins(_: click.Context, __: click.Parameter, names: tuple[str, ...]) -> None:
    for name in names:
        load_plugin(name)


plugin_option = click.option(
    "--plugin",
    multiple=True,
    callback=_load_plugins,
    expose_value=False,
    metavar="FILE",
    help="A Python file or module that registers methods. Repeatable.",
)
device_option = click.option(
    "--device",
    default="auto",
    metavar="NAME",
    help="auto, cpu, cuda, cuda:N or another of torch's.",
)
_OPTIONS = [
    plugin_option,
    click.option(
        "--method",
        default=DEFAULTS.method,
        metavar="NAME",
        help=f"{', '.join(METHODS)}; or a plugin's.",
    ),
    click.option(
        "--target",
        type=click.Choice(TARGETS, case_sensitive=False),
        default=DEFAULTS.target,
        help="With number, the label is a quantity. With text, a language model writes answers.",
    ),
    click.option(
        "--backbone",
        metavar="NAME",
        help=f"auto, {BACKBONES}; for features, mlp:WIDTH or linear.  [default: the method's own]",
    ),
    click.option(
        "--image-size",
        type=COUNT,
        metavar="N",
        help="The network's input side.  [default: the first image's size]",
    ),
    click.option(
        "--max-tokens", type=COUNT, metavar="N", help="Where texts are cut.  [default: 128]"
    ),
    click.option(
        "--max-features",
        type=COUNT,
        metavar="N",
        help="The network's inputs, for feature dicts.  [default: from the first dict]",
    ),
    click.option(
        "--freeze-depth",
        type=click.IntRange(min=0),
        metavar="N",
        help="Freeze N blocks in every update.",
    ),
    click.option(
        "--set",
        "method_settings",
        multiple=True,
        callback=_parse_settings,
        metavar="NAME=VALUE",
        help="A method setting, such as augment=randaugment, "
        "learning_rate=3e-4 or batch_size=32. Repeatable.",
    ),
    click.option(
        "--budget", metavar="PRESET", help=f"A TOML file, or: {', '.join(preset_names())}."
    ),
    click.option("--flops-per-sample", metavar="414M", help="Overrides the budget's compute."),
    click.option("--updates-per-sample", metavar="1/16", help="The same, in unfrozen updates."),
    click.option("--memory", metavar="16MiB", help="Overrides the budget's bytes; or 'unlimited'."),
    click.option(
        "--seed",
        type=click.IntRange(min=0),
        default=DEFAULTS.seed,
        metavar="N",
        help="Fixes the stream and the learner.",
    ),
    device_option,
]


def learner_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def typed(options: dict[str, Any]) -> dict[str, Any]:
    """Those that the user gave."""
    source_of = click.get_current_context().get_parameter_source
    return {n: value for n, value in options.items() if source_of(n) != ParameterSource.DEFAULT}
