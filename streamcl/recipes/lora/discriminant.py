"""A head that sets all classes against each other, though no loss did. It stores no samples."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import normalize

from streamcl.core.devices import add_rows_
from streamcl.core.linalg import divided
from streamcl.engine.interfaces import Readout
from streamcl.networks.heads import cosine_logits

#: Old statistics go stale as the adapters move, so the covariance is mostly replaced by a sphere.
SHRINKAGE = 0.85
#: A class's mean, and the covariance, reach back over about this many training rows.
MEAN_ROWS, COVARIANCE_ROWS = 500, 5000


class Discriminant(Readout):
    """The cosine to each class's mean unit feature, whitened by the covariance within classes."""

    arrays = ("covariance",)
    class_arrays: ClassVar[tuple[str, ...]] = ("counts", "means", "whitened")

    def __init__(self, width: int) -> None:
        self.covariance, self.counts = torch.zeros(width, width), torch.zeros(0)
        self.means, self.whitened = torch.zeros(0, width), torch.zeros(0, width)

    def head_rows(self, head: Any) -> Tensor:
        return self.whitened[: head.classes]

    def logits(self, head: Any, features: Tensor) -> Tensor:
        return cosine_logits(features, self.head_rows(head))

    def observe(self, features: Tensor, labels: Tensor) -> None:
        units, same = normalize(features), (labels[:, None] == labels).sum(1)
        self.counts.index_add_(0, labels, torch.ones_like(units[:, 0]))
        rates = 1 / self.counts[labels].clamp(max=MEAN_ROWS).maximum(same)
        add_rows_(self.means, labels, rates[:, None] * (units - self.means[labels]))
        offsets = units - self.means[labels]
        rate = (len(units) / self.counts.sum().clamp(max=COVARIANCE_ROWS)).clamp(max=1)
        self.covariance.lerp_(offsets.T @ offsets / len(units), rate)
        ridge = SHRINKAGE * self.covariance.diagonal().mean() + 1e-9
        self.whitened.copy_(divided(self.means, (1 - SHRINKAGE) * self.covariance, ridge))

    def drop_class(self, index: int, into: int | None) -> None:
        if into is not None:
            self.counts[into] += self.counts[index]
            for table in (self.means, self.whitened):
                table[into].lerp_(table[index], self.counts[index] / self.counts[into].clamp(min=1))
        super().drop_class(index, into)

    def flops(self, rows: int, class_rows: int) -> int:
        width = len(self.covariance)
        return width**3 // 3 + (2 * rows + 2 * class_rows + 5) * width**2
