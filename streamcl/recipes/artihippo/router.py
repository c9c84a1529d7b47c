"""Telling a sample's task from its pretrained features, by linear discriminant analysis."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from streamcl.core.linalg import factor_of
from streamcl.core.state import Part
from streamcl.recipes.artihippo.tasks import Task

#: The weight of a sphere in the covariance.
SHRINKAGE = 0.3
#: The discriminant is surer of itself than it is right.
TEMPERATURE = 4


class Router(Part):
    """One covariance within classes, shared by all tasks. Each task keeps its classes' means."""

    arrays = ("scatter", "samples", "factor")

    def __init__(self, width: int) -> None:
        self.scatter, self.samples = torch.zeros(width, width), torch.zeros(())
        #: The Cholesky factor of the shrunk covariance.
        self.factor = torch.eye(width)

    def observe(self, offsets: Tensor) -> None:
        """Unit features, less their classes' means."""
        self.scatter.addmm_(offsets.T, offsets)
        self.samples += len(offsets)
        ridge = (SHRINKAGE * self.scatter.diagonal().mean() + 1e-6) / self.samples
        self.factor.copy_(factor_of((1 - SHRINKAGE) * self.scatter / self.samples, ridge))

    def flops(self, rows: int) -> int:
        """Of one `observe`."""
        return len(self.scatter) ** 3 // 3 + (2 * rows + 3) * self.scatter.numel()

    def scorer(self, tasks: Sequence[Task]) -> Callable[[Tensor], Tensor]:
        """From unit features to the logits of all these tasks' classes."""
        means = torch.cat([t.centroids * t.lengths for t in tasks if t.lengths is not None])
        weights = torch.cholesky_solve(means.T, self.factor).T / TEMPERATURE
        return partial(linear, weight=weights, bias=-(weights * means).sum(1) / 2)
