"""Maximally interfered retrieval (Aljundi et al., 2019): replay what the next step would harm."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn.functional import cross_entropy

from streamcl.engine.network import Network
from streamcl.memory.episodic import Batch


@dataclass(frozen=True)
class TrialStep:
    """A plain gradient step on the arrivals, taken on copies and then thrown away."""

    candidates: int
    rate: float

    def most_interfered(
        self, network: Network, trained: Mapping[str, Tensor], new: Batch, old: Batch, count: int
    ) -> Batch:
        """The `count` rows of `old` whose loss rises most."""
        buffers = {name: buffer.clone() for name, buffer in network.named_buffers()}
        # Stand-ins, so that this pass shares no autograd node with a CUDA graph's stream.
        weights = {name: weight.detach().requires_grad_() for name, weight in trained.items()}

        def losses(weights: Mapping[str, Tensor], batch: Batch) -> Tensor:
            logits = functional_call(network, {**weights, **buffers}, batch.images)
            return cross_entropy(logits, batch.targets, reduction="none")

        gradients = torch.autograd.grad(
            losses(weights, new).mean(), list(weights.values()), materialize_grads=True
        )
        with torch.no_grad():
            stepped = torch._foreach_add(list(weights.values()), gradients, alpha=-self.rate)
            rise = losses(dict(zip(weights, stepped, strict=True)), old) - losses(weights, old)
        return old.take(rise.argsort(descending=True, stable=True)[:count])
