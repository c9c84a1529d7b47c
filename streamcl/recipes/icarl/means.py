"""iCaRL's answer: the nearest class mean, in place of the head."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from streamcl.core.devices import add_rows_
from streamcl.engine.interfaces import Readout
from streamcl.networks.heads import cosine_logits

#: The weight of one sample in its class's moving mean.
MEAN_RATE = 0.02


class MovingMeans(Readout):
    """The nearest class mean, by cosine. Means follow the training batches as features drift."""

    class_arrays = ("means",)

    def __init__(self, width: int) -> None:
        self.means = torch.zeros(0, width)

    def logits(self, head: nn.Module, features: Tensor) -> Tensor:
        return cosine_logits(features, self.means[: head.classes])

    def observe(self, features: Tensor, labels: Tensor) -> None:
        counts = (labels[:, None] == labels).sum(1, keepdim=True)
        # Rows of one class write the same values.
        self.means[labels] = self.means[labels] * (1 - MEAN_RATE) ** counts
        # Only a mean's direction is used, so its start-up bias needs no correction.
        add_rows_(self.means, labels, normalize(features))

    def drop_class(self, index: int, into: int | None) -> None:
        if into is not None:
            self.means[into] += self.means[index]
        super().drop_class(index, into)

    def flops(self, rows: int, class_rows: int) -> int:
        return 5 * rows * self.means.shape[1]
