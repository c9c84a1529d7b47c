"""Adaptive layer freezing (Seo, Koh and Choi, ICLR 2025). docs/al-sar.md lists departures."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from streamcl.core.part import Part

FISHER_RATE = 0.01
#: Every this many updates nothing is frozen, which keeps every block's estimate fresh.
REFRESH_PERIOD = 4


class Freezer(Part, ABC):
    @abstractmethod
    def depth(self, signal: Tensor, flops_by_depth: Tensor) -> Tensor:
        """How many blocks to freeze, given the squared norm of the gradient at the features."""

    @abstractmethod
    def observe(self, depth: int, squared_norms: Tensor) -> None:
        """Take the squared gradient norm of each block that was not frozen."""

    @abstractmethod
    def flops(self) -> int:
        """The cost of one `depth` and one `observe`."""


def batch_freezing_criterion(fisher: Tensor, flops: Tensor, informativeness: Tensor) -> Tensor:
    """For each depth, what its saved FLOPs would buy on an average batch, less this one's loss."""
    lost = torch.nn.functional.pad(fisher.cumsum(0), (1, 0))
    best_information_per_flop = ((lost[-1] - lost) / flops).max()
    return best_information_per_flop * (flops[0] - flops) - informativeness * lost


class AdaptiveFreezer(Freezer):
    arrays = ("sums", "weights", "steps")

    def __init__(self, blocks: int) -> None:
        # Moving averages of each block's Fisher trace and, last, of the signal. Dividing by
        # `weights` removes their start-up bias.
        self.sums = torch.zeros(blocks + 1, dtype=torch.float64)
        self.weights = torch.zeros(blocks + 1, dtype=torch.float64)
        self.steps = torch.zeros((), dtype=torch.int64)

    def depth(self, signal: Tensor, flops_by_depth: Tensor) -> Tensor:
        self._blend(slice(-1, None), signal)
        may_freeze = (self.steps % REFRESH_PERIOD > 0) & self.weights.all() & (self.sums[-1] != 0)
        self.steps += 1
        averages = self.sums / self.weights
        criterion = batch_freezing_criterion(averages[:-1], flops_by_depth, signal / averages[-1])
        return criterion.argmax() * may_freeze

    def observe(self, depth: int, squared_norms: Tensor) -> None:
        self._blend(slice(depth, -1), squared_norms)

    def fisher(self) -> Tensor:
        """Each block's estimate; 0 until it has one."""
        return (self.sums / self.weights)[:-1].nan_to_num()

    def flops(self) -> int:
        return 16 * len(self.sums)

    def _blend(self, entries: slice, values: Tensor) -> None:
        self.sums[entries].lerp_(values.double(), FISHER_RATE)
        self.weights[entries].mul_(1 - FISHER_RATE).add_(FISHER_RATE)
