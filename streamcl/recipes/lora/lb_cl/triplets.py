"""Starting new triplets from the old ones, and keeping their steps out of the old subspaces.

A triplet is one singular value with its left and right vectors. Here each vector is a row.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from numpy.random import Generator
from torch import Tensor
from torch.linalg import vector_norm

from streamcl.core.errors import InvalidValueError
from streamcl.engine.interfaces import Gradients
from streamcl.recipes.lora.adapter import Incremental, Site, Trial

#: How a new segment's triplets start: at random, from the old vectors, or from their values too.
INJECTIONS = ("none", "vectors", "triplets")
_SIDES = ("left", "right")
#: Directions weaker than this share of the strongest are rounding.
_RANK_TOLERANCE = 1e-6


class Triplets(NamedTuple):
    """Segments × rank, and for the vectors × width."""

    left: Tensor
    values: Tensor
    right: Tensor


def sensitivity(old: Triplets, inputs: Tensor, gradients: Tensor) -> Tensor:
    """Each triplet's Σ|θ·∂loss/∂θ| over the samples: its value's, plus each vector's mean."""
    left, right = old.left.flatten(0, 1), old.right.flatten(0, 1)
    along_left, along_right = gradients @ left.T, inputs @ right.T
    of_value = (along_left * along_right).sum(1).abs()
    of_left = (along_right.mT @ gradients * left).abs().mean(2)
    of_right = (along_left.mT @ inputs * right).abs().mean(2)
    return (of_value + of_left + of_right).sum(0).view_as(old.values) * old.values.abs()


def mixture(old: Triplets, scores: Tensor) -> Triplets:
    """For each slot, the segments' triplets weighted by score, with vectors of unit length."""
    totals = scores.sum(0)
    weights = torch.where(totals > 0, scores / totals, 1 / len(scores))
    # Flipping both vectors leaves a triplet as it is, and keeps two like ones from cancelling.
    leaders = old.left.take_along_dim(scores.argmax(0)[None, :, None], 0)
    signed = weights * torch.where((old.left * leaders).sum(2) < 0, -1, 1)
    left, right = ((signed[..., None] * vectors).sum(0) for vectors in (old.left, old.right))
    left_norms, right_norms = (vector_norm(v, dim=1).clamp(min=1e-12) for v in (left, right))
    values = (weights * old.values).sum(0) * left_norms * right_norms
    return Triplets(left / left_norms[:, None], values, right / right_norms[:, None])


def leading_basis(vectors: Tensor, maximum: int) -> Tensor:
    """Orthonormal rows that span the vectors' `maximum` strongest directions."""
    _, strengths, directions = torch.linalg.svd(vectors, full_matrices=False)
    return directions[strengths > _RANK_TOLERANCE * strengths[0]][:maximum]


class LearnMoreBotherLess(Incremental):
    def __init__(
        self,
        sites: Sequence[Site],
        rng: Generator,
        kept: int,
        penalty: float,
        injection: str,
        projection: bool,
        seed_samples: int,
    ) -> None:
        super().__init__(sites, rng)
        self.kept = kept
        self.penalty = penalty
        self.injection = injection
        self.projection = projection
        self.seed_samples = 0 if injection == "none" else seed_samples
        for site in sites:
            if self.seed_samples and site.positions is None:
                raise InvalidValueError(
                    f"lb-cl cannot score {site.name}, which runs more than once or mixes samples; "
                    "leave it out of layers, or set injection=none"
                )
            site.reserve("old_values", kept, self.rank)
            for side, vectors in _vectors(site).items():
                width = vectors.shape[1]
                site.reserve(f"old_{side}", kept, self.rank, width)
                # A basis of the whole space would leave nothing to learn in.
                directions = min(kept * self.rank, width // 2) if projection else 0
                site.reserve(f"{side}_basis", directions, width)
                site.reserve(f"{side}_anchor", self.rank, directions)

    @torch.no_grad()
    def steer(self, gradients: Gradients) -> None:
        """Add the gradient of `penalty` × ‖XXᵀ − I‖², then take out the old directions."""
        for site in self.live(gradients):
            found = gradients[site.up_name].T, gradients[site.down_name]
            for (side, vectors), gradient in zip(_vectors(site).items(), found, strict=True):
                gradient.add_(vectors @ vectors.T @ vectors - vectors, alpha=4 * self.penalty)
                if self.projection:
                    basis = site.table(f"{side}_basis")
                    gradient.sub_(gradient @ basis.T @ basis)

    @torch.no_grad()
    def settle(self, names: Collection[str]) -> None:
        """Adam rescales each entry, which turns a projected gradient back towards the old."""
        for site in self.live(names) if self.projection else ():
            for side, vectors in _vectors(site).items():
                basis = site.table(f"{side}_basis")
                vectors.sub_((vectors @ basis.T - site.table(f"{side}_anchor")) @ basis)

    def flops(self, names: Collection[str]) -> int:
        return sum(
            (4 * self.rank + 8 * len(site.table(f"{side}_basis")) + 5) * vectors.numel()
            for site in self.live(names)
            for side, vectors in _vectors(site).items()
        )

    def renew(self, samples: int, rng: Generator, trial: Trial) -> None:
        for site in self.sites:
            tables = self._old(site, self.kept)
            for table, tensor in zip(tables, _current(site), strict=True):
                table[int(self.closed) % self.kept] = tensor
        super().renew(samples, rng, trial)
        signals = trial() if self.seed_samples else []
        for index, site in enumerate(self.sites):
            old = self._old(site, int(self.closed))
            if signals:
                start, current = mixture(old, sensitivity(old, *signals[index])), _current(site)
                current.left.copy_(start.left)
                current.right.copy_(start.right)
                if self.injection == "triplets":
                    current.values.copy_(start.values)
            if self.projection:
                self._guard(site, old)

    def sensitivity_by_site(self, signals: list[tuple[Tensor, Tensor]]) -> dict[str, float]:
        """Summed over the stored triplets."""
        return {
            site.name: float(sensitivity(self._old(site, int(self.closed)), *signal).sum())
            for site, signal in zip(self.sites, signals, strict=True)
        }

    def renewal_flops(self) -> int:
        flops, triplets = super().renewal_flops(), self.rank * min(int(self.closed) + 1, self.kept)
        for site in self.sites:
            for side, width in zip(_SIDES, site.layer.weight.shape, strict=True):
                if self.seed_samples:
                    per_sample = 4 * (site.positions or 0) + 4
                    flops += (self.seed_samples * per_sample + 6) * triplets * width
                if self.projection:  # A thin SVD, by Golub and Van Loan's count, and the anchor.
                    short, long = sorted((triplets, width))
                    flops += 6 * long * short**2 + 20 * short**3
                    flops += 2 * self.rank * site.table(f"{side}_basis").numel()
        return flops

    def _old(self, site: Site, count: int) -> Triplets:
        return Triplets(*(site.table(f"old_{name}")[:count] for name in Triplets._fields))

    def _guard(self, site: Site, old: Triplets) -> None:
        """Fix the new vectors' parts along the old ones at what they are now."""
        for side, vectors in _vectors(site).items():
            basis = site.table(f"{side}_basis").zero_()
            found = leading_basis(getattr(old, side).flatten(0, 1), len(basis))
            basis[: len(found)] = found
            site.table(f"{side}_anchor").copy_(vectors @ basis.T)


def _vectors(site: Site) -> dict[str, Tensor]:
    return {"left": site.pair.up.weight.detach().T, "right": site.pair.down.weight.detach()}


def _current(site: Site) -> Triplets:
    assert site.pair.values is not None
    return Triplets(values=site.pair.values.detach(), **_vectors(site))
