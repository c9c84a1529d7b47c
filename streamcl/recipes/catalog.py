"""Where each method lives. It imports no torch, so that `--help` and the report start quickly."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

#: Each module has a `RECIPES` that holds the name.
METHODS = {
    "default": "default",
    **dict.fromkeys(("al-sar", "al", "sar"), "al_sar.recipes"),
    **dict.fromkeys(("balanced-er", "er"), "replay"),
    "er-ace": "baselines.er_ace",
    "der++": "baselines.der",
    "mir": "baselines.mir",
    "gdumb": "baselines.gdumb",
    "icarl": "icarl.recipe",
    "finetune": "replay",
    "kernel": "kernel.recipe",
    **dict.fromkeys(("ncm", "slda", "ridge"), "closed_form.recipes"),
    **dict.fromkeys(("seq-lora", "inc-lora"), "lora.recipes"),
    "o-lora": "lora.o_lora",
    "lb-cl": "lora.lb_cl.recipe",
    **dict.fromkeys(("tree-lora", "tree-sar"), "lora.tree_lora.recipe"),
    "artihippo": "artihippo.recipe",
}
#: What `default` stands for on a pretrained backbone. No user names it.
ADAPTIVE = "adaptive"
#: Findings with a key of their own in a result. Each module has `CAPTION`, `figure` and `summary`.
PICTURED = {"growth": "artihippo.picture"}


def module(name: str) -> Any:
    return import_module(f"streamcl.recipes.{name}")


def pictured(result: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The keys that this result has, each with its module."""
    return ((key, module(name)) for key, name in PICTURED.items() if result.get(key))
