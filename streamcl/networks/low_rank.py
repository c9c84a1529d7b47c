"""Giving a backbone's linear layers a trainable low-rank update, and fixing all else."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from streamcl.core.copying import deep_copy
from streamcl.core.devices import upload
from streamcl.core.errors import InvalidValueError
from streamcl.core.rng import seeded
from streamcl.networks.structure import attention_layers, linear_layers, linear_maps

#: For a module whose input is not known: the usual names of the query and value projections.
ATTENTION_NAMES = frozenset(
    "q v query value q_proj v_proj q_lin v_lin qkv qkv_proj query_key_value".split()
)
#: The sides of the images that are tried on one that has none of those.
_GUESSED_SIDES = (224, 32)
MAX_RANK = 256


class NothingToAdaptError(InvalidValueError):
    """The backbone has none of the layers that were asked for."""


@dataclass(frozen=True)
class Form:
    #: "attention", "all", or the ends of layers' names with commas between them.
    layers: str
    rank: int
    scale: float
    #: Whether a trained value for each rank stands between the two factors.
    singular_values: bool = False


class LowRank(nn.Module):
    """Its factors are plain linear layers, so the trace prices them and the probe reads them."""

    #: The sum of the updates that were folded into the layer's weight, where any can be.
    merged: Tensor

    def __init__(self, inputs: int, outputs: int, form: Form) -> None:
        super().__init__()
        self.scale = form.scale
        self.down = nn.Linear(inputs, form.rank, bias=False)
        self.up = nn.Linear(form.rank, outputs, bias=False)
        self.values = nn.Parameter(torch.zeros(form.rank)) if form.singular_values else None
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.up(self.down(x) * self._gains())

    def factors(self) -> tuple[Tensor, Tensor]:
        """Two matrices whose product is the update."""
        return self.up.weight * self._gains(), self.down.weight

    def arrays(self) -> tuple[np.ndarray, np.ndarray, float]:
        """On a CPU, and with no `values`: views of the two weights, and their product's factor."""
        return self.up.weight.numpy(force=True), self.down.weight.numpy(force=True), self.scale

    @torch.no_grad()
    def restart(self, rng: Generator) -> None:
        """A random start, at which the update is zero."""
        up, down = self.up.weight, self.down.weight
        if self.values is None:
            up.zero_()
            down.copy_(upload(rng.uniform(-1, 1, down.shape) / down.shape[1] ** 0.5, down.device))
            return
        self.values.zero_()
        for vectors in (up.T, down):
            drawn = rng.standard_normal(vectors.shape)
            vectors.copy_(upload(drawn / np.linalg.norm(drawn, axis=1, keepdims=True), up.device))

    def _gains(self) -> Tensor | float:
        return self.scale if self.values is None else self.scale * self.values


class AdaptedLinear(nn.Linear):
    """Keeps the layer's own weight and bias, under their own names."""

    def __init__(self, layer: Any, form: Form, transposed: bool = False) -> None:
        weight = nn.Parameter(layer.weight.T, False) if transposed else layer.weight
        super().__init__(*reversed(weight.shape), device="meta")  # type: ignore[misc]
        self.weight, self.bias = weight, getattr(layer, "bias", None)  # type: ignore[assignment]
        #: Whether the layer that it stands for holds its weight as inputs × outputs.
        self.transposed = transposed
        self.adapter = LowRank(self.in_features, self.out_features, form)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + self.adapter(x)


def adapted(backbone: nn.Module, form: Form) -> nn.Module:
    """A copy that shares the backbone's tensors, in which only the adapters train."""
    layers = matching_layers(backbone, form.layers)
    module = frozen_copy(backbone)
    with seeded(0):  # The recipe draws the real start.
        for name, transposed in layers.items():
            module.set_submodule(name, AdaptedLinear(module.get_submodule(name), form, transposed))
    module.eval()
    if ready := getattr(module, "ready_to_adapt", None):
        ready()
    return module


class HalvedLinear(nn.Linear):
    """A frozen layer in bf16, as autocast would round it on every call. It runs in fp32 too."""

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.bfloat16 if torch.is_autocast_enabled(x.device.type) else x.dtype
        return nn.functional.linear(x, self.weight.to(dtype), self.bias)


def halve_frozen_layers(module: nn.Module, backbone: nn.Module) -> None:
    """In place, since `module` shares the tensors of the `backbone` that it was adapted from."""
    users = Counter(id(weight) for _, weight in backbone.named_parameters(remove_duplicate=False))
    for name, layer in linear_layers(module).items():
        own = ".adapter." not in name and users[id(layer.weight)] == 1
        # A subclass may be one whose weight its owner reads, as multi-head attention does.
        if own and type(layer) is nn.Linear:
            layer.weight.data, layer.__class__ = layer.weight.data.bfloat16(), HalvedLinear


def frozen_copy(backbone: nn.Module) -> nn.Module:
    shared = {id(tensor): tensor for tensor in (*backbone.parameters(), *backbone.buffers())}
    return deep_copy(backbone, shared).requires_grad_(False)


def matching_layers(backbone: nn.Module, wanted: str) -> dict[str, bool]:
    """Each with whether its weight is transposed. A stored learner keeps those that it had."""
    maps = linear_maps(backbone)
    if stored := getattr(backbone, "stored_adapters", None):
        return {name: transposed for name, transposed in maps.items() if name in stored}
    fixed = tuple(f"{name}." for name in getattr(backbone, "unadapted", ()))
    names = [name for name in maps if not f"{name}.".startswith(fixed)]
    found: set[str] = set()
    for part in filter(None, map(str.strip, wanted.split(","))):
        if part == "attention":
            matches = _attention(backbone, names)
        else:
            matches = {name for name in names if part == "all" or f".{name}".endswith(f".{part}")}
        if not matches:
            kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
            hint = f"Set layers to all, or to some of: {kinds}" if names else "It has none"
            raise NothingToAdaptError(
                f"layers={part!r} matches no linear layer of the backbone. {hint}"
            )
        found.update(matches)
    return {name: maps[name] for name in names if name in found}


def _attention(backbone: Any, names: list[str]) -> set[str]:
    named = {name for name in names if name.rpartition(".")[2] in ATTENTION_NAMES}
    if example := getattr(backbone, "example", None):
        examples = [example()]
    else:
        examples = [] if named else [torch.zeros(1, 3, side, side) for side in _GUESSED_SIDES]
    for given in examples if names else ():
        module = frozen_copy(backbone).eval()
        with suppress(Exception):  # It is foreign code, and may fail in any way.
            return (
                attention_layers(module, names, given.to(next(module.parameters()).device)) or named
            )
    return named
