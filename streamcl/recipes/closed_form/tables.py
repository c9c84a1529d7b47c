"""The three heads on a table's own columns, where no offset or unit of a column may matter.

Their sums are of the raw values. Each solve standardises those, by the mean and the spread that the
same sums give, so the result is still exact and in no way depends on the samples' order.
"""

import numpy as np
import torch
from torch import Tensor

from streamcl.core.devices import upload
from streamcl.networks.heads import LOGIT_SCALE
from streamcl.recipes.closed_form.heads import LinearDiscriminant
from streamcl.samples.vectors import Vectors


class OnColumns(LinearDiscriminant):
    """`slda`. Its rows are values less their columns' origins, with 0 for the missing."""

    inputs: Vectors

    def embeddings(self, features: Tensor) -> Tensor:
        return features

    def solve(self, classes: np.ndarray) -> tuple[Tensor, Tensor]:
        _, means, scales = self._standardised(classes)
        samples = int(self.counts.sum()) + self.shrinkage * self.width
        weights = self._divide(means, self.products * scales * scales[:, None]) * samples
        return weights, -(weights * means).sum(1) / 2

    def solve_flops(self, classes: int) -> int:
        return super().solve_flops(classes) + 2 * self.products.numel() + 8 * classes * self.width

    def prepare_means(self) -> None:
        self._standardised(np.flatnonzero(self.counts))

    def preparing_flops(self) -> int:
        return self.means_flops()

    def _as_lifted(self, means: Tensor) -> Tensor:
        centres, scales, origins = self.inputs.standardisation
        return (means + origins - centres) * scales

    def _standardised(self, classes: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        """The classes' counts and means, and the columns' scales, which the network then takes."""
        device, columns = self.sums.device, self.inputs.columns
        counts, sums = upload(self.counts[classes, None], device).double(), self._sums_of(classes)
        centre = sums.sum(0) / counts.sum()
        means, within = sums / counts - centre, self._within()
        spreads = ((within + (counts * means**2).sum(0)).clamp(min=0) / counts.sum()).sqrt()
        # A rare category is not made large.
        minimum = np.abs(columns.means - columns.origins) / 2 * (columns.squares == 0)
        spreads, origins = spreads.maximum(upload(minimum, device)), upload(columns.origins, device)
        scales = torch.where(spreads > 1e-30 + 1e-9 * centre.abs(), 1 / spreads, 0)
        self.inputs.standardisation.copy_(torch.stack([origins + centre, scales, origins]))
        return counts, means * scales, scales

    def _within(self) -> Tensor:
        return self.products.diagonal()


class RidgeOnColumns(OnColumns):
    """With an intercept, which is not shrunk."""

    def solve(self, classes: np.ndarray) -> tuple[Tensor, Tensor]:
        counts, means, scales = self._standardised(classes)
        total = torch.addmm(self.products * scales * scales[:, None], means.T, counts * means)
        weights = self._divide(counts * means, total)
        return LOGIT_SCALE * weights, LOGIT_SCALE * counts[:, 0] / counts.sum()

    def solve_flops(self, classes: int) -> int:
        return super().solve_flops(classes) + 2 * classes * self.products.numel()


class NearestOnColumns(OnColumns):
    """By distance, since a cosine would depend on where 0 is. Its scatter is a diagonal."""

    def __init__(self, width: int) -> None:
        super().__init__(0, 0)
        self.width, self.sums = width, torch.zeros(0, width, dtype=torch.float64)
        self.products = torch.zeros(width, dtype=torch.float64)

    def solve(self, classes: np.ndarray) -> tuple[Tensor, Tensor]:
        _, means, _ = self._standardised(classes)
        return means, -means.square().sum(1) / 2

    def observe_flops(self) -> int:
        return 6 * self.width

    def solve_flops(self, classes: int) -> int:
        return 10 * (classes + 1) * self.width

    def _scatter(self, offset: Tensor, weight: float) -> None:
        self.products.addcmul_(offset, offset, value=weight)

    def _within(self) -> Tensor:
        return self.products
