"""A tree whose leaves are used again: a domain that returns starts from its own."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from streamcl.core.devices import download
from streamcl.recipes.lora.adapter import Site
from streamcl.recipes.lora.tree_lora.guidance import TreeGuided, factors_of

#: A boundary tries the newest leaves, up to this many.
MOST_TRIED = 8
#: A leaf is taken only if it cuts the loss to this share of the running pair's.
CLEARLY_LOWER = 0.8


class Recalling(TreeGuided):
    """The nearest leaf is the one with the least loss on a segment's first samples.

    A segment that started from a leaf takes that leaf's place when it ends.
    """

    arrays = (*TreeGuided.arrays, "recalled")

    def __init__(self, sites: Sequence[Site], rng: Generator, seeds: int, *rules: Any) -> None:
        super().__init__(sites, rng, *rules)
        self.seed_samples = seeds
        #: 1 + the open segment's leaf, or 0.
        self.recalled = np.zeros((), np.int64)

    def tried_starts(self) -> int:
        leaves = int(np.count_nonzero(self.segments)) + (not self.recalled)
        return tries if (tries := min(leaves, len(self.segments), MOST_TRIED)) > 1 else 0

    @torch.no_grad()
    def choose_start(self, tries: int, loss: Callable[[], Tensor]) -> bool:
        leaves, losses = np.argsort(-self.newest, kind="stable")[:tries], []
        for leaf in leaves:  # The first is the segment that has just ended.
            self._start_from(leaf)
            losses.append(loss())
        found = download(torch.stack(losses))
        best = found.argmin() if found.min() < CLEARLY_LOWER * found[0] else 0
        self._start_from(leaves[best])
        self.recalled[...] = leaves[best] + 1 if best else 0
        return bool(best)

    def place_segment(self) -> int:
        if not self.recalled:
            return super().place_segment()
        leaf, self.recalled[...] = int(self.recalled) - 1, 0
        return leaf

    def _start_from(self, leaf: int) -> None:
        for (down, up), row in zip(factors_of(self.sites), self.weights[int(leaf)], strict=True):
            down.copy_(row[: down.numel()].view_as(down))
            up.copy_(row[down.numel() :][: up.numel()].view_as(up))
