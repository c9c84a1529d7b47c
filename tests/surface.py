"""The public surface as plain data. `python tests/surface.py` prints it, for a new fixture."""

import inspect
import json
import re
import tempfile
from dataclasses import fields, is_dataclass
from pathlib import Path

import click
import numpy as np
from fastapi.testclient import TestClient

import streamcl
import streamcl.parts
from streamcl.command.cli import main
from streamcl.server.app import make_app
from streamcl.server.serve import opened

#: Of `streamcl.parts`, only what the manual lists is public.
PART_MEMBERS = {
    "Retriever": ["log_weights"],
    "Objective": ["loss", "flops"],
    "Freezer": ["depth", "observe", "flops"],
    "Adapter": ["__init__", "steer", "settle", "renew", "live", "flops", "renewal_flops"],
    "Incremental": ["__init__", "renew", "renewal_flops"],
    "Setup": ["__init__"],
}
#: The library makes these, so their constructors are not public.
MADE_FOR_YOU = ("Learner", "Usage")


def shown(default):
    return re.sub(" at 0x[0-9a-f]+", "", repr(default))


def arguments(function):
    """Each one's name, how it is passed, and its default."""
    if not callable(function):
        return []
    found = inspect.signature(function).parameters.values()
    return [
        [p.name, p.kind.name, None if p.default is p.empty else shown(p.default)] for p in found
    ]


def python():
    found = {}
    for name in streamcl.__all__:
        value = getattr(streamcl, name)
        if not isinstance(value, type):
            found[name] = arguments(value)
            continue
        own = {
            m: None for base in value.__mro__ if "streamcl" in base.__module__ for m in vars(base)
        }
        members = [member for member in own if not member.startswith("_")]
        members += ["__init__"] * ("__init__" in own and name not in MADE_FOR_YOU)
        found |= {f"{name}.{m}": arguments(getattr(value, m)) for m in members}
        found |= {f"{name}.{f.name}": [] for f in (fields(value) if is_dataclass(value) else ())}
        found |= {
            f"{name} is a {b.__name__}": [] for b in value.__mro__ if b.__module__ == "builtins"
        }
    for name, members in PART_MEMBERS.items():
        part = getattr(streamcl.parts, name)
        found |= {f"parts.{name}.{m}": arguments(getattr(part, m)) for m in members}
    return found


def names():
    """All that must still be there, beside the signatures."""
    from helpers import network_for

    found = []
    for name, command in main.commands.items():
        for parameter in command.params:
            found += [f"{name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts)]
            if isinstance(parameter.type, click.Choice):
                found += [f"{name} {parameter.opts[0]} {c}" for c in parameter.type.choices]
    for method in streamcl.methods():
        has_layers = "lora" in method or method in ("lb-cl", "tree-sar")
        backbone = network_for("artihippo" if has_layers else method)
        settings = streamcl.create(method, backbone=backbone).settings
        found += [f"method {method} has {name}={value!r}" for name, value in settings.items()]
    with (
        tempfile.TemporaryDirectory() as folder,
        opened(Path(folder), {}, "cpu", 10, {}) as (runner, intake),
        TestClient(make_app(runner, intake, None)) as client,
    ):
        paths = client.get("/openapi.json").json()["paths"]
        found += [f"route {verb} {path}" for path in paths for verb in paths[path]]
        found += [f"status {key}" for key in runner.status()]
        found += [line for line in runner.metrics().splitlines() if line.startswith("# TYPE")]
    result = streamcl.evaluate([(np.array([n % 2, 1.0]), n % 2) for n in range(40)])
    found += [f"result {key}" for key in result]
    found += [
        f"result {k}.{key}" for k in result if isinstance(result[k], dict) for key in result[k]
    ]
    return found


if __name__ == "__main__":
    print(json.dumps({"python": python(), "names": names()}, indent=0))
