"""How a trained network's features become its answer, where the linear head alone is not it."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from streamcl.core.part import Part
from streamcl.heads.closed_form import LOGIT_SCALE

#: The weight of one sample in its class's moving mean.
MEAN_RATE = 0.02


def cosine_logits(features: Tensor, rows: Tensor) -> Tensor:
    return LOGIT_SCALE * normalize(features) @ normalize(rows).T


class Readout(Part):
    """The linear head's own logits."""

    def logits(self, head: nn.Module, features: Tensor) -> Tensor:
        return head(features)

    def observe(self, features: Tensor, labels: Tensor) -> None:
        """Learn from a training batch."""

    def flops(self, rows: int) -> int:
        """The cost of one `observe`."""
        return 0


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
        self.means.index_add_(0, labels, normalize(features))

    def flops(self, rows: int) -> int:
        return 5 * rows * self.means.shape[1]
