"""Ridge regression with an intercept, from float64 sums over all samples."""

import numpy as np
import torch
from torch import Tensor

from streamcl.core.devices import download, upload
from streamcl.core.linalg import divided
from streamcl.core.state import Part, State, copy_saved

#: The ridge, in units of the points' total variance.
RIDGE = 2


class Trend(Part):
    arrays = ("products", "total", "count", "variance")
    class_arrays = ("sums", "masses")

    def __init__(self, width: int) -> None:
        self.width = width
        self.products = torch.zeros(width, width, dtype=torch.float64)
        self.total, self.count = torch.zeros(width, dtype=torch.float64), np.zeros(())
        #: For each output: the points weighted by their targets, and the targets.
        self.sums = torch.zeros(0, width, dtype=torch.float64)
        self.masses = torch.zeros(0, dtype=torch.float64)
        #: Of the points, as of the last solve. It sets the kernel's width too.
        self.variance = torch.ones(())

    def add(
        self, points: Tensor, targets: Tensor, sign: int = 1, weights: np.ndarray | None = None
    ) -> None:
        """With a `sign` of -1, it takes out samples that it has seen."""
        points, targets = points.double(), targets.double()
        weighted, mass = points, len(points)
        if weights is not None and (weights != 1).any():
            column, mass = upload(weights[:, None], points.device), weights.sum()
            weighted, targets = points * column, targets * column
        self.products.addmm_(points.T, weighted, alpha=sign)
        self.sums.addmm_(targets.T, points, alpha=sign)
        self.total.add_(weighted.sum(0), alpha=sign)
        self.masses.add_(targets.sum(0), alpha=sign)
        self.count += sign * mass
        if self.count <= 1e-12 * mass:
            self.clear()

    def add_flops(self) -> int:
        return 2 * self.width * (self.width + len(self.sums) + 1)

    def clear(self) -> None:
        self.count[...] = 0
        for table in (self.products, self.total, self.sums, self.masses):
            table.zero_()

    def drop_class(self, index: int, into: int | None) -> None:
        if into is not None:
            self.sums[into] += self.sums[index]
            self.masses[into] += self.masses[index]
        super().drop_class(index, into)

    def state_dict(self) -> State:
        """Nothing reads the upper half of the products, which would be a fifth of a checkpoint."""
        lower = download(self.products)[np.tri(self.width, dtype=bool)]
        return super().state_dict() | {"products": lower}

    def load_state_dict(self, state: State) -> None:
        products, is_lower = np.empty((self.width, self.width)), np.tri(self.width, dtype=bool)
        copy_saved(lower := np.empty(np.count_nonzero(is_lower)), state["products"], "products")
        products[is_lower] = products.T[is_lower] = lower
        super().load_state_dict(state | {"products": torch.from_numpy(products)})

    def solve(self) -> tuple[Tensor, Tensor]:
        """The head's weights and biases."""
        centre, scatter, variance = self._moments()
        self.variance.copy_(variance)
        covariances = torch.addr(self.sums, self.masses, centre, alpha=-1)
        weights = divided(covariances, scatter, RIDGE * variance)
        return weights, self.masses / self._mass - (weights * centre).sum(1)

    def influences(self, points: Tensor, asked: Tensor, masses: Tensor) -> tuple[Tensor, Tensor]:
        """How much of each point's target is in its own estimate, and in that of an `asked` one.

        That is a weighted sum of points, and `masses` are the sums of its weights.
        """
        (centre, scatter, variance), count = self._moments(), self._mass
        pulls = divided(own := points.double() - centre, scatter, RIDGE * variance)
        of_asked = (pulls * (asked - masses * centre)).sum(1, keepdim=True) + masses / count
        return ((pulls * own).sum(1, keepdim=True) + 1 / count).float(), of_asked.float()

    @property
    def _mass(self) -> float:
        return float(self.count) or 1

    def _moments(self) -> tuple[Tensor, Tensor, Tensor]:
        centre = self.total / (count := self._mass)
        scatter = torch.addr(self.products, self.total, centre, alpha=-1)
        # One imagined sample, of the variance of random unit vectors, for when there are few.
        return centre, scatter, (scatter.trace().clamp(min=0) + 1) / count

    def solve_flops(self) -> int:
        return self.width**3 // 3 + (2 * self.width + 4) * self.width * (len(self.sums) + 1)
