"""Linear heads solved from running sums. The result does not depend on the samples' order.

The sums are float64 tensors on the device. The counts stay on the host, which schedules by them.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import normalize

from streamcl.core.devices import upload
from streamcl.core.linalg import divided
from streamcl.core.state import Part
from streamcl.networks.heads import LOGIT_SCALE

#: Gives a class no probability.
UNSOLVED_BIAS = -1e30


class ClosedForm(Part, ABC):
    class_arrays = ("counts", "sums")

    def __init__(self, width: int) -> None:
        #: Of the vectors that `lift` gives.
        self.width = width
        self.counts = np.zeros(0, np.int64)
        self.sums = torch.zeros(0, width, dtype=torch.float64)
        #: The classes of the last solve. The head's biases say the same, but on the device.
        self.solved: set[int] = set()

    def lift(self, features: Tensor) -> Tensor:
        """What the head sees of the backbone's features."""
        return features

    def lift_flops(self) -> int:
        return 0

    def embeddings(self, features: Tensor) -> Tensor:
        """The vectors between which distances are measured."""
        return normalize(features)

    def observe(self, lifted: Tensor, label: int, sign: int = 1) -> None:
        """With a `sign` of -1, it takes out a sample that it has seen."""
        self.counts[label] += sign
        self.sums[label].add_(lifted, alpha=sign)
        if not self.counts[label]:
            self.sums[label].zero_()

    def clear(self) -> None:
        self.counts[:] = 0
        self.sums.zero_()

    def drop_class(self, index: int, into: int | None) -> None:
        if into is not None:
            self.counts[into] += self.counts[index]
            self.sums[into] += self.sums[index]
        super().drop_class(index, into)

    def observe_flops(self) -> int:
        return self.width

    @abstractmethod
    def solve(self, classes: np.ndarray) -> tuple[Tensor, Tensor]:
        """The weight rows and biases of these classes, which all have a sample."""

    @abstractmethod
    def solve_flops(self, classes: int) -> int: ...

    def unsolved(self) -> set[int]:
        """The classes that have samples, and that the last solve did not see."""
        return set(np.flatnonzero(self.counts).tolist()) - self.solved

    def with_means(self, logits: Tensor, lifted: Tensor) -> Tensor:
        """An unsolved class leads the solved ones by as much as its mean is nearer than theirs."""
        classes = logits.shape[1]
        counts = upload(self.counts[:classes, None].copy(), logits.device)
        unsolved = upload(np.isin(np.arange(classes), list(self.unsolved())), logits.device)
        means = self._as_lifted(self.sums[:classes] / counts.clamp(min=1))
        present = counts > 0
        centre = (means * present).sum(0) / present.sum()
        means = ((means - centre) * present).float()
        lengths = means.square().sum(1)
        nearness = (lifted - centre.float()) @ means.T - lengths / 2
        nearness = nearness * (LOGIT_SCALE * present.sum() / (2 * lengths.sum() + 1e-20))
        if self.solved:
            best = nearness.where(present.T & ~unsolved, UNSOLVED_BIAS).amax(1, keepdim=True)
            nearness = nearness - best + logits.amax(1, keepdim=True)
        return nearness.where(unsolved, logits)

    def means_flops(self) -> int:
        """Of `with_means`, for one sample."""
        return 8 * len(self.counts) * self.width

    def prepare_means(self) -> None:
        """Before the first solve, whatever `with_means` needs."""

    def preparing_flops(self) -> int:
        return 0

    def _as_lifted(self, means: Tensor) -> Tensor:
        return means

    def _sums_of(self, classes: np.ndarray) -> Tensor:
        return self.sums[upload(classes, self.sums.device)]


class NearestMean(ClosedForm):
    """The class whose mean unit feature has the highest cosine."""

    def lift(self, features: Tensor) -> Tensor:
        return normalize(features)

    def lift_flops(self) -> int:
        return 3 * self.width

    def solve(self, classes: np.ndarray) -> tuple[Tensor, Tensor]:
        weights = LOGIT_SCALE * normalize(self._sums_of(classes))
        return weights, weights.new_zeros(len(classes))

    def solve_flops(self, classes: int) -> int:
        return 4 * classes * self.width


class _SecondMoments(ClosedForm):
    """Shrinkage is a prior worth `shrinkage` × width samples, so it fades as data arrives."""

    arrays: ClassVar[tuple[str, ...]] = ("products",)

    def __init__(self, width: int, shrinkage: float) -> None:
        super().__init__(width)
        self.shrinkage = shrinkage
        self.products = torch.zeros(width, width, dtype=torch.float64)

    def clear(self) -> None:
        super().clear()
        self.products.zero_()

    def observe_flops(self) -> int:
        return 2 * self.width**2 + 4 * self.width

    def solve_flops(self, classes: int) -> int:
        """A Cholesky factor, two triangular solves for each class, and scaling."""
        return self.width**3 // 3 + (2 * classes + 1) * self.width**2 + 4 * classes * self.width

    def _divide(self, rows: Tensor, matrix: Tensor | None = None) -> Tensor:
        """rows @ inverse(products + prior). A `matrix` in place of the products is used up."""
        matrix = self.products.clone() if matrix is None else matrix
        prior = self.shrinkage * matrix.trace() / int(self.counts.sum())
        return divided(rows, matrix, prior.where(prior > 0, 1))


class LinearDiscriminant(_SecondMoments):
    """Streaming LDA (Hayes and Kanan, 2020): class means, one pooled covariance, equal priors."""

    def observe(self, lifted: Tensor, label: int, sign: int = 1) -> None:
        """Welford's update of the scatter within classes, or its inverse."""
        if (count := int(self.counts[label])) and count + sign:
            offset = lifted - self.sums[label] / count
            self._scatter(offset, sign * count / (count + sign))
        super().observe(lifted, label, sign)

    def drop_class(self, index: int, into: int | None) -> None:
        own, other = int(self.counts[index]), 0 if into is None else int(self.counts[into])
        if own and other:
            gap = self.sums[index] / own - self.sums[into] / other
            self._scatter(gap, own * other / (own + other))
        super().drop_class(index, into)

    def _scatter(self, offset: Tensor, weight: float) -> None:
        self.products.addr_(offset, offset, alpha=weight)

    def solve(self, classes: np.ndarray) -> tuple[Tensor, Tensor]:
        means = self._sums_of(classes) / upload(self.counts[classes, None], self.sums.device)
        weights = self._divide(means) * (self.counts.sum() + self.shrinkage * self.width)
        return weights, -(weights * means).sum(1) / 2


class Ridge(_SecondMoments):
    """Least squares on one-hot labels, optionally over random ReLU features as in RanPAC."""

    arrays = (*_SecondMoments.arrays, "projection")

    def __init__(self, width: int, shrinkage: float, random_features: int, rng: Generator) -> None:
        super().__init__(random_features or width, shrinkage)
        self.projection = torch.tensor(rng.standard_normal((width, random_features), np.float32))

    def lift(self, features: Tensor) -> Tensor:
        if not self.projection.numel():
            return features
        return (features @ self.projection.to(features)).relu_()

    def lift_flops(self) -> int:
        return 2 * self.projection.numel()

    def observe(self, lifted: Tensor, label: int, sign: int = 1) -> None:
        self.products.addr_(lifted, lifted, alpha=sign)
        super().observe(lifted, label, sign)

    def solve(self, classes: np.ndarray) -> tuple[Tensor, Tensor]:
        weights = LOGIT_SCALE * self._divide(self._sums_of(classes))
        return weights, weights.new_zeros(len(classes))
