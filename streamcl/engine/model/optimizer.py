"""An optimizer whose state exists from the start, so that it can be billed, and can grow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from streamcl.core.state import State, copy_saved, drop_row
from streamcl.core.torch_private import foreach_add_, fused_adam_
from streamcl.engine.model.muon import muon_flops, muon_step, takes_muon
from streamcl.networks.backward import gradients_of

#: Two moment updates, the bias corrections, a root, a division and the step.
ADAM_FLOPS_PER_WEIGHT = 12
MUON_DECAY = 0.03
ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "eps": 1e-8}
ADAM |= {"amsgrad": False, "maximize": False}


@dataclass(frozen=True)
class Rates:
    adam: float = 0.0
    #: For the backbone's matrices; with 0, Adam takes them too.
    muon: float = 0.0
    #: Adam's for the head; with 0, it is `adam`.
    head: float = 0.0


class Optimizer:
    """Fused Adam, and optionally Muon."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], rates: Rates) -> None:
        self.rates = rates
        self.parameters = dict(parameters)
        for_adam = {
            name: p
            for name, p in parameters.items()
            if not (rates.muon and name.startswith("backbone.") and takes_muon(p))
        }
        self.means = {name: torch.zeros_like(p) for name, p in parameters.items()}
        self.squares = {name: torch.zeros_like(p) for name, p in for_adam.items()}
        self.steps = {name: p.new_zeros(()) for name, p in for_adam.items()}

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for table in self.state_dict().values() for t in table.values())

    def flops(self, name: str) -> int:
        weight = self.parameters[name]
        return ADAM_FLOPS_PER_WEIGHT * weight.numel() if name in self.steps else muon_flops(weight)

    def gradients(
        self, loss: Tensor, names: Sequence[str], keep_graph: bool, reenters: bool = False
    ) -> dict[str, Tensor]:
        """Of those weights that the loss reaches, each in its weight's memory layout.

        The fused kernels pair values by address, and would silently mix up two layouts.
        """
        weights = [self.parameters[name] for name in names]
        found = gradients_of(loss, weights, keep_graph, reenters)
        for frozen in self.parameters.values() if reenters else ():
            frozen.grad = None
        return {
            name: g if g.stride() == weight.stride() else torch.empty_like(weight).copy_(g)
            for name, weight, g in zip(names, weights, found, strict=True)
            if g is not None
        }

    @torch.no_grad()
    def step(self, gradients: Mapping[str, Tensor], rate_scale: Tensor | float) -> None:
        """Update the weights that have a gradient. Frozen ones do not coast."""
        tables = (self.parameters, gradients, self.means, self.squares, self.steps)
        by_rate: dict[float, list[str]] = {}
        for name in filter(self.steps.__contains__, gradients):
            rate = self.rates.head if name.startswith("head.") else 0
            by_rate.setdefault(rate or self.rates.adam, []).append(name)
        for rate, names in by_rate.items():
            weights, found, means, squares, steps = ([t[n] for n in names] for t in tables)
            # torch.optim's wrapper takes longer than a small step, and so does adding a number.
            foreach_add_(steps, [steps[0].new_ones(())] * len(steps))
            scaled: Any = rate * rate_scale
            fused_adam_(weights, found, means, squares, [], steps, lr=scaled, **ADAM)
        if names := [name for name in gradients if name not in self.steps]:
            weights, found, means = ([t[n] for n in names] for t in tables[:3])
            muon_step(weights, found, means, self.rates.muon * rate_scale, MUON_DECAY)

    def reset(self) -> None:
        for table in self.state_dict().values():
            for tensor in table.values():
                tensor.zero_()

    def drop_class(self, index: int) -> None:
        for table in (self.means, self.squares):
            for name in table:
                if name.startswith("head."):
                    drop_row(table[name], index)

    def adopt(self, name: str, parameter: nn.Parameter) -> None:
        """Follow a parameter that gained rows: old rows keep their moments, new ones start at 0."""
        self.parameters[name] = parameter
        for table in (self.means, self.squares):
            old, table[name] = table[name], torch.zeros_like(parameter)
            table[name][: len(old)] = old

    def state_dict(self) -> State:
        return {"means": self.means, "squares": self.squares, "steps": self.steps}

    def load_state_dict(self, state: State) -> None:
        # Copying keeps each moment in its parameter's memory layout, as the fused kernel needs.
        for kind, table in self.state_dict().items():
            for name, tensor in table.items():
                copy_saved(tensor, state[kind][name], name)
