"""The adapter that the tree guides."""

from collections.abc import Collection, Sequence
from typing import ClassVar

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from streamcl.core.devices import upload
from streamcl.core.torch_private import foreach_add_
from streamcl.engine.interfaces import Gradients
from streamcl.recipes.lora.adapter import Adapter, Site, Trial
from streamcl.recipes.lora.tree_lora.tree import drawing, grow_tree, search, search_flops

ARMS = ("search", "random")
#: A segment's penalty reaches its full weight after this many updates.
RAMP_UPDATES = 50
_TINY = 1e-12


def distance(first: Tensor, second: Tensor) -> Tensor:
    """The L1 distance along the last axis, scaled to lie from 0 to 1."""
    return (first - second).abs().sum(-1) / (first.abs().sum(-1) + second.abs().sum(-1) + _TINY)


class TreeGuided(Adapter):
    """One running pair for each layer, pulled towards the stored segment most like this one.

    A layer's two factors are flattened into one row, and rows are padded to one width.
    """

    arrays: ClassVar[tuple[str, ...]] = (
        *("weights", "signatures", "stored", "samples", "segments", "newest", "cells", "deltas"),
        *("signature", "updates", "costs", "pulls", "sizes"),
    )

    def __init__(
        self, sites: Sequence[Site], rng: Generator, kept: int, penalty: float, depth: int, arm: str
    ) -> None:
        super().__init__(sites, rng)
        self.penalty = penalty
        self.depth = depth
        self.arm = arm
        self.sizes = torch.tensor([float(_size(site)) for site in sites])
        shape = len(sites), max(map(_size, sites))
        # For each leaf: its last weights, its mean gradient, and the segments that it stands for.
        self.weights = torch.zeros(kept, *shape)
        self.signatures = torch.zeros(kept, *shape)
        self.stored = torch.zeros(kept, dtype=torch.bool)
        self.samples = np.zeros(kept, np.int64)
        self.segments = np.zeros(kept, np.int64)
        self.newest = np.zeros(kept, np.int64)
        self.cells = torch.zeros(kept, dtype=torch.int64)
        self.deltas = torch.zeros(2 ** (depth + 1))
        # For the open segment, by layer: its mean gradient so far, and the bandit's sums.
        self.signature = torch.zeros(shape)
        self.updates = torch.zeros(len(sites), 1)
        self.costs = torch.zeros(len(sites), kept)
        self.pulls = torch.zeros(len(sites), kept)

    @torch.no_grad()
    def steer(self, gradients: Gradients) -> None:
        """Add the gradient of `penalty` × Σ mean|θ − θ_k|, where each layer chooses its own k."""
        if not (sites := self.live(gradients)):
            return
        live = slice(-len(sites), None)
        found = [(gradients[site.down_name], gradients[site.up_name]) for site in sites]
        signature, updates = self.signature[live], self.updates[live].add_(1)
        signature.lerp_(self._rows(found), 1 / updates)

        arms = self._choose(live)
        chosen = arms, torch.arange(len(arms), device=arms.device)
        counts = self.stored[arms].float()[:, None]  # 0 while nothing is stored
        costs = distance(signature, self.signatures[:, live][chosen])[:, None]
        self.costs[live].scatter_add_(1, arms[:, None], counts * costs)
        self.pulls[live].scatter_add_(1, arms[:, None], counts)

        strength = self.penalty * counts * (updates / RAMP_UPDATES).clamp(max=1)
        pull = self._rows(_factors_of(sites)).sub_(self.weights[:, live][chosen]).sign_()
        pull *= strength / self.sizes[live, None]
        flat = [gradient.view(-1) for pair in found for gradient in pair]
        pieces = pull.view(-1).split([n for pair in found for n in self._lengths(pair)])
        foreach_add_(flat, [piece for n, piece in enumerate(pieces) if n % 3 < 2])

    def flops(self, names: Collection[str]) -> int:
        layers, (kept, _, width) = len(self.live(names)), self.weights.shape
        return 14 * layers * width + search_flops(layers, kept, len(self.deltas))

    @torch.no_grad()
    def renew(self, samples: int, rng: Generator, trial: Trial) -> None:
        closed, leaf = self.segments.sum(), self._place_segment()
        self.weights[leaf] = self._rows(_factors_of(self.sites))
        self.signatures[leaf] = self.signature
        self.stored[leaf].fill_(True)
        self.samples[leaf] += samples
        self.segments[leaf] += 1
        self.newest[leaf] = closed + 1
        cells, deltas = grow_tree(self.signatures[: np.count_nonzero(self.segments)], self.depth)
        self.cells[: len(cells)] = upload(cells, self.cells.device)
        self.deltas.copy_(upload(deltas, self.deltas.device))
        for table in (self.signature, self.updates, self.costs, self.pulls):
            table.zero_()

    def _place_segment(self) -> int:
        """The leaf for the segment that is ending."""
        leaves = int(np.count_nonzero(self.segments))
        return leaves if leaves < len(self.segments) else self._fuse_closest()

    def renewal_flops(self) -> int:
        (kept, layers, width), leaves = self.weights.shape, int(np.count_nonzero(self.segments))
        fusing = (3 * kept**2 + 2 * kept + 6) * layers * width if leaves == kept else 0
        return fusing + 6 * (self.depth + 1) * min(leaves + 1, kept) * width

    def draw(self) -> str:
        names = [
            f"segment {newest}{f', fused with {count - 1} older' if count > 1 else ''}: "
            f"{samples:,} samples"
            for newest, count, samples in zip(self.newest, self.segments, self.samples, strict=True)
            if count
        ]
        return drawing(names, self.cells.cpu().numpy(), self.deltas.cpu().numpy())

    def _choose(self, live: slice) -> Tensor:
        if self.arm == "random":
            return (torch.rand_like(self.costs[live]) + self.stored).argmax(1)
        return search(self.costs[live], self.pulls[live], self.stored, self.cells, self.deltas)

    def _fuse_closest(self) -> int:
        """Replace the two leaves of closest signatures by their mean. Returns the freed one."""
        flat = self.signatures.flatten(1)
        lengths = flat.abs().sum(1)
        distances = torch.cdist(flat, flat, 1) / (lengths + lengths[:, None] + _TINY)
        kept, freed = divmod(int(distances.fill_diagonal_(torch.inf).argmin()), len(flat))
        share = self.samples[freed] / (self.samples[kept] + self.samples[freed])
        for table in (self.weights, self.signatures):
            table[kept].lerp_(table[freed], float(share))
        self.samples[kept] += self.samples[freed]
        self.segments[kept] += self.segments[freed]
        self.newest[kept] = max(self.newest[kept], self.newest[freed])
        self.samples[freed] = self.segments[freed] = 0
        return freed

    def _rows(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        padding = self.signature.new_zeros(self.signature.shape[1])
        pieces = [
            piece
            for down, up in pairs
            for piece in (down.view(-1), up.view(-1), padding[down.numel() + up.numel() :])
        ]
        return torch.cat(pieces).view(len(pairs), -1)

    def _lengths(self, pair: tuple[Tensor, Tensor]) -> tuple[int, int, int]:
        down, up = pair[0].numel(), pair[1].numel()
        return down, up, self.signature.shape[1] - down - up


def _factors_of(sites: Sequence[Site]) -> list[tuple[Tensor, Tensor]]:
    return [(site.pair.down.weight, site.pair.up.weight) for site in sites]


def _size(site: Site) -> int:
    return site.pair.down.weight.numel() + site.pair.up.weight.numel()
