"""Freezing by layer: the weight gradients that would teach the least for their cost sit out."""

from collections.abc import Mapping
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from streamcl.engine.roles import Rester
from streamcl.recipes.recipe import Model

GAIN_RATE = 0.1


class LeastGain(Rester):
    """A layer's gain is its gradient times the step that it took: the fall in loss, to first order.

    It counts once for each update since the layer last trained, so that none starves.
    """

    arrays = ("gains", "waits")

    def __init__(self, model: Model, share: float) -> None:
        trace = model.trace
        # Resting the first block would also prune input gradients, at another price.
        later = {name for block in trace.blocks[1:] for name in block.parameters}
        sizes = {name: weight.numel() for name, weight in model.backbone.named_parameters()}
        self.costs = {
            f"backbone.{name}": 2 * trace.rows * positions * sizes[name]
            for layer, positions in trace.probeable.items()
            if (name := f"{layer}.weight") in later
        }
        self.share = share
        self.gains = torch.zeros(len(self.costs))
        self.waits = np.ones(len(self.costs), np.int64)

    def choose(self, gains: np.ndarray) -> dict[str, int]:
        costs = np.array(list(self.costs.values()))
        order = np.argsort(np.where(gains > 0, gains * self.waits / costs, np.inf), kind="stable")
        reached = np.cumsum(costs[order]) - costs[order] / 2
        rests = np.zeros(len(costs), np.bool_)
        rests[order] = (reached < self.share * costs.sum()) & (gains[order] > 0)
        self.waits[:] = rests * self.waits + 1
        return dict(compress(self.costs.items(), rests))

    def observe(self, gradients: Mapping[str, Tensor], steps: Mapping[str, Tensor]) -> None:
        for place, name in enumerate(self.costs):
            if name in steps:
                self.gains[place].lerp_((gradients[name] * steps[name]).sum().abs(), GAIN_RATE)
