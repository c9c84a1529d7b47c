"""Maximally interfered retrieval (Aljundi et al., 2019): replay what the next step would harm."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn.functional import cross_entropy

from streamcl.core.errors import check_integer
from streamcl.core.torch_private import foreach_add
from streamcl.core.validation import Positive
from streamcl.engine.components import Parts
from streamcl.engine.model.network import Network
from streamcl.memory.episodic import Batch
from streamcl.networks.backward import gradients_of
from streamcl.networks.trace import Trace
from streamcl.recipes.recipe import ModelSpec, Recipe, Toy
from streamcl.recipes.replay import er
from streamcl.recipes.settings import ReplaySettings, TwoOrMore


@dataclass(frozen=True)
class TrialStep:
    """A plain gradient step on the arrivals, taken on copies and then thrown away."""

    candidates: int
    rate: float

    def pick(
        self, network: Network, trained: Mapping[str, Tensor], new: Batch, old: Batch, count: int
    ) -> Batch:
        """The `count` rows of `old` whose loss rises most."""
        buffers = {name: buffer.clone() for name, buffer in network.named_buffers()}
        # Stand-ins, so that this pass shares no autograd node with a CUDA graph's stream.
        weights = {name: weight.detach().requires_grad_() for name, weight in trained.items()}

        def losses(weights: Mapping[str, Tensor], batch: Batch) -> Tensor:
            logits = functional_call(network, {**weights, **buffers}, (batch.fields,))
            return cross_entropy(logits, batch.targets, reduction="none")

        # A checkpoint recomputes with the network's own weights, so it needs those.
        reenters = network.trace.reenters
        weights = dict(trained) if reenters else weights
        found = gradients_of(losses(weights, new).mean(), list(weights.values()), False, reenters)
        gradients = [
            torch.zeros_like(weight) if gradient is None else gradient
            for weight, gradient in zip(weights.values(), found, strict=True)
        ]
        with torch.no_grad():
            stepped = foreach_add(list(weights.values()), gradients, alpha=-self.rate)
            rise = losses(dict(zip(weights, stepped, strict=True)), old) - losses(weights, old)
        return old.take(rise.argsort(descending=True, stable=True)[:count])

    def flops(self, trace: Trace, trained: Mapping[str, Tensor], new_rows: int) -> int:
        return (
            trace.forward_flops_of(new_rows)
            + trace.backward_flops_of(new_rows)
            + 2 * sum(weight.numel() for weight in trained.values())
            + 2 * trace.forward_flops_of(self.candidates)
            + (3 * new_rows + 2 * self.candidates) * 2 * trained["head.weight"].numel()
        )


@dataclass(frozen=True)
class TrialSettings(ReplaySettings):
    candidates: TwoOrMore = 50
    trial_rate: Positive = 0.05


def mir(model: ModelSpec, settings: TrialSettings) -> Parts:
    parts = er(model, settings)
    check_integer("candidates", settings.candidates, model.trace.rows - parts.stream_rows)
    return replace(parts, selector=TrialStep(settings.candidates, settings.trial_rate))


_TOY = Toy().changed(candidates=12)
RECIPES = {"mir": Recipe(mir, TrialSettings(admission="reservoir"), toy=_TOY)}
