"""Adaptive layer freezing: freeze the blocks that a batch would teach less than they cost."""

import torch
from torch import Tensor

from streamcl.engine.interfaces import Freezer

FISHER_RATE = 0.01
#: Every this many updates nothing is frozen, which keeps every block's estimate fresh.
REFRESH_PERIOD = 4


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
