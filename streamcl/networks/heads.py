"""Heads that gain a row for each new class."""

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn.functional import normalize

from streamcl.core.devices import add_rows_, upload
from streamcl.core.state import drop_row

#: Turns cosines and least-squares scores, which lie near [0, 1], into usable logits.
LOGIT_SCALE = 20
#: Gives a spare row no probability. Unlike -inf, it can be multiplied by a mask.
_SPARE_LOGIT = -1e9
#: The mirror, two offsets, and the mirror times each.
_MOVE_TERMS = 5


def cosine_logits(features: Tensor, rows: Tensor) -> Tensor:
    return LOGIT_SCALE * normalize(features) @ normalize(rows).T


class GrowingHead(nn.Module):
    """Has spare rows, so that most new classes change no shapes. Spare rows give no logits."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.classes = 0
        self.weight = nn.Parameter(torch.zeros(0, width))
        self.bias = nn.Parameter(torch.zeros(0))

    def forward(self, features: Tensor) -> Tensor:
        return nn.functional.linear(features, self.weight, self.bias)[:, : self.classes]

    def padded(self, features: Tensor, active: Tensor) -> Tensor:
        """A logit for every row, so that a new class changes the mask and no shape."""
        return nn.functional.linear(features, self.weight, self.bias).where(active, _SPARE_LOGIT)

    def add_augment_head(self) -> None:
        """A second linear head, for training alone, which takes up what augmentation changes."""
        self.augment_weight = nn.Parameter(torch.zeros(0, self.weight.shape[1] + _MOVE_TERMS))

    def augment_logits(self, features: Tensor, moves: Tensor) -> Tensor:
        """They are 0 for an image that was neither mirrored nor moved, as any question is."""
        mirrored, offsets = moves[:, :1], moves[:, 1:]
        terms = torch.cat([mirrored * features, moves, mirrored * offsets], 1)
        return nn.functional.linear(terms, self.augment_weight)

    def start_rows(self, features: Tensor, labels: Tensor) -> None:
        """See a training batch's features, before its loss."""

    def grow(self, rows: int) -> None:
        for name, old in list(self.named_parameters()):
            spare = old.new_zeros(rows - len(old), *old.shape[1:])
            setattr(self, name, nn.Parameter(torch.cat([old.detach(), spare])))

    @torch.no_grad()
    def drop_class(self, index: int, into: int | None) -> None:
        """A merged class starts from the mean of the two rows."""
        for table in self.parameters():
            if into is not None:
                table[into].lerp_(table[index], 0.5)
            drop_row(table, index)
        self.classes -= 1

    def add_class(self, rng: Generator) -> None:
        width = self.weight.shape[1]
        row = rng.uniform(-1, 1, width) / np.sqrt(width)
        self.weight.detach()[self.classes] = upload(row, self.weight.device)
        self.classes += 1


class ZeroedHead(GrowingHead):
    def add_class(self, rng: Generator) -> None:
        self.classes += 1


class SphereHead(ZeroedHead):
    """For training on features of any length. At unit length, its steps would be too short."""

    def __init__(self, width: int, radius: float) -> None:
        super().__init__(width)
        self.radius = radius

    def padded(self, features: Tensor, active: Tensor) -> Tensor:
        return super().padded(self.radius * normalize(features), active)


class CosineHead(GrowingHead):
    """Scores by angle, with no bias. A class's row is zero until a batch first holds the class."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        del self.bias

    def forward(self, features: Tensor) -> Tensor:
        return cosine_logits(features, self.weight)[:, : self.classes]

    def padded(self, features: Tensor, active: Tensor) -> Tensor:
        logits = cosine_logits(features, self.weight)
        return logits.where(active & self.weight.any(1), _SPARE_LOGIT)

    def add_class(self, rng: Generator) -> None:
        self.classes += 1

    @torch.no_grad()
    def start_rows(self, features: Tensor, labels: Tensor) -> None:
        """Set each zero row to the mean unit feature of its class in this batch."""
        shares = ~self.weight[labels].any(1) / (labels[:, None] == labels).sum(1)
        add_rows_(self.weight, labels, shares[:, None] * normalize(features))


class NoHead(CosineHead):
    """For a backbone that gives logits itself. Its rows have no width, and count the groups."""

    def padded(self, features: Tensor, active: Tensor) -> Tensor:
        return features

    def start_rows(self, features: Tensor, labels: Tensor) -> None:
        pass
