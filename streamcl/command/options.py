"""Options that several commands take. Those of a run are made from the fields of `RunConfig`."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import Field, fields
from typing import Any

import click
from click.core import ParameterSource

from streamcl.core.errors import StreamclError
from streamcl.core.plugins import load_plugin
from streamcl.core.validation import validated
from streamcl.experiment.config import RunConfig, option_name

COUNT = click.IntRange(min=1)
Command = Callable[..., None]


def _parse(_: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    name = str(parameter.name)
    try:
        return (
            text
            if text is None
            else getattr(validated(RunConfig, {name: text}, "option", from_text=True), name)
        )
    except StreamclError as error:
        raise click.BadParameter(str(error)) from error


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
        settings[option_name(name)] = value
    return settings


def json_or_text(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text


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


def _flag(option: Field[Any]) -> Callable[[Command], Command]:
    flag, facts = f"--{option.name.replace('_', '-')}", option.metadata
    shown = {"metavar": facts["metavar"], "help": facts["help"]}
    if option.name == "data":
        return click.option(flag, multiple=True, **shown)
    if option.name == "method_settings":
        return click.option("--set", option.name, multiple=True, callback=_parse_settings, **shown)
    if isinstance(option.default, bool):
        return click.option(f"{flag}/--no{flag[1:]}", default=option.default, help=facts["help"])
    default = None if option.default is None else str(option.default)
    return click.option(flag, default=default, callback=_parse, **shown)


def config_options(learner_only: bool) -> Callable[[Command], Command]:
    def add(command: Command) -> Command:
        command = plugin_option(device_option(command))
        for option in reversed(fields(RunConfig)):
            if option.metadata["of_learner"] or not learner_only:
                command = _flag(option)(command)
        return command

    return add


def typed(options: dict[str, Any]) -> dict[str, Any]:
    """Those that the user gave."""
    source_of = click.get_current_context().get_parameter_source
    return {n: value for n, value in options.items() if source_of(n) != ParameterSource.DEFAULT}
