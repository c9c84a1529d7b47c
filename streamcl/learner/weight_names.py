"""Opening a learner under another release of transformers, which may have renamed its weights.

The names in a model's files on the hub never change, so the two releases meet at those.
"""

import copy
from dataclasses import replace
from typing import Any

import torch

from streamcl.core.errors import CheckpointError
from streamcl.core.state import State
from streamcl.networks.catalog import Backbone

_IN_NETWORK, _ADAPTER = "backbone.", ".adapter."


def library_of(backbone: Backbone) -> dict[str, Any]:
    """What a checkpoint says of transformers: its version, and the layers that it has renamed."""
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    holder = vars(backbone.encoder or backbone)
    if "library" not in holder:
        model: Any = copy.copy(backbone.module.get_submodule("model"))
        vars(model)["_weight_conversions"] = None  # Those of the family, and not of one file.
        own = {n: torch.empty(t.shape, device="meta") for n, t in model.state_dict().items()}
        names = {id(tensor): name for name, tensor in own.items()}
        on_hub = revert_weight_conversion(model, dict(own))
        renamed = {
            names[id(t)]: name for name, t in on_hub.items() if names.get(id(t), name) != name
        }
        holder["library"] = {"version": transformers.__version__, "hub_names": renamed}
    return holder["library"]


def adopt_stored(saved: State, backbone: Backbone) -> Backbone:
    """Give the saved weights today's names, and have the backbone adapt the same layers."""
    if "state" in saved:
        stored = [name.removeprefix(_IN_NETWORK) for name in saved["state"]["network"]]
    else:
        stored = list(saved["backbone"])
    if backbone.description and (renamed := _renamed(saved, stored, backbone)):
        for part in saved.keys() & {"state", "backbone"}:
            saved[part] = _with_names(saved[part], renamed)
        stored = list(_with_names(dict.fromkeys(stored), renamed))
    adapters = {name.partition(_ADAPTER)[0] for name in stored if f"{_ADAPTER}down." in name}
    vars(backbone.module)["stored_adapters"] = adapters
    trained = saved.get("state", {}).get("optimizer", {}).get("means", ())
    return replace(backbone, stored_order=tuple(name.removeprefix(_IN_NETWORK) for name in trained))


def _renamed(saved: State, stored: list[str], backbone: Backbone) -> dict[str, str]:
    """From a stored weight's or layer's name to today's."""
    own = backbone.module.state_dict().keys()
    if not (unknown := [n for n in stored if n.startswith("model.") and n not in own]) or own <= {
        *stored
    }:
        return {}
    then, now = saved.get("library", {}), library_of(backbone)
    today = {hub: name for name, hub in now["hub_names"].items()}
    renamed = {}
    for name in unknown:
        on_hub = then.get("hub_names", {}).get(inner := name.removeprefix("model."), inner)
        if (new := f"model.{today.get(on_hub, on_hub)}") in own:
            renamed[name] = new
            if name.endswith(".weight"):
                renamed[name.removesuffix(".weight")] = new.removesuffix(".weight")
    if lacking := own - {renamed.get(name, name) for name in stored}:
        stored_with = (
            f"transformers {then['version']}" if then else "another release of transformers"
        )
        raise CheckpointError(
            f"this learner was saved with {stored_with}, and {now['version']} builds its model "
            f"otherwise, with {min(lacking)}; install the release that saved it"
        )
    return renamed


def _with_names(node: Any, renamed: dict[str, str]) -> Any:
    if not isinstance(node, dict):
        return node

    def new(key: str) -> str:
        start = _IN_NETWORK * key.startswith(_IN_NETWORK)
        name, adapter, rest = key.removeprefix(start).partition(_ADAPTER)
        return start + renamed.get(name, name) + adapter + rest

    return {new(key): _with_names(value, renamed) for key, value in node.items()}
