"""Losses. Each takes the logits of one batch, whose rows are arrivals and then replays.

There is a logit for every class row. Rows that are not `active` have a very low one.
"""

from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from streamcl.memory.episodic import NOT_STORED, Batch
from streamcl.memory.store import Columns, Store, StorePart

#: The weight of one batch in the moving average of each class's share.
SHARE_RATE = 0.02


class Objective(StorePart):
    """Cross-entropy over every class seen."""

    def loss(self, logits: Tensor, active: Tensor, batch: Batch, store: Store) -> Tensor:
        return cross_entropy(logits, batch.targets)

    def flops(self, rows: int, class_rows: int) -> int:
        """Of matrix products in one `loss` and its gradient. Elementwise work is not billed."""
        return 0


class PriorAdjusted(Objective):
    """Logit adjustment (Menon et al., 2021) by each class's share of the recent batches.

    The offsets explain the skew of the draws, so the network learns as if classes were even.
    """

    class_arrays = ("shares",)

    def __init__(self, smoothing: float) -> None:
        self.smoothing = smoothing
        self.shares = torch.zeros(0, dtype=torch.float64)

    def loss(self, logits: Tensor, active: Tensor, batch: Batch, store: Store) -> Tensor:
        hot, even = _one_hot(batch.targets, logits), active / active.sum()
        self.shares.lerp_(hot.mean(0, dtype=torch.float64), SHARE_RATE)
        offsets = self.shares.float().add_(even, alpha=SHARE_RATE).log_().nan_to_num_(neginf=0)
        # torch's own smoothing would spread over the spare rows too.
        return cross_entropy(logits + offsets, hot.lerp_(even, self.smoothing))


class Asymmetric(Objective):
    """ER-ACE (Caccia et al., 2022): arrivals compete only with each other's classes."""

    def loss(self, logits: Tensor, active: Tensor, batch: Batch, store: Store) -> Tensor:
        split, targets = batch.stream_rows, batch.targets
        absent = torch.ones_like(active).index_fill_(0, targets[:split], False)
        arrivals = cross_entropy(logits[:split].masked_fill(absent, -torch.inf), targets[:split])
        return arrivals + cross_entropy(logits[split:], targets[split:])


class DarkExperience(Objective):
    """DER++ (Buzzega et al., 2020): half the replays match old logits, and half their labels."""

    #: How many classes there were when the slot's logits were kept; 0 until then.
    columns: ClassVar[Columns] = {"logit_count": torch.int32}
    class_columns = ("logits",)

    def __init__(self, logit_weight: float, label_weight: float) -> None:
        self.logit_weight = logit_weight
        self.label_weight = label_weight

    def loss(self, logits: Tensor, active: Tensor, batch: Batch, store: Store) -> Tensor:
        split, targets = batch.stream_rows, batch.targets
        half = (split + len(logits)) // 2
        slots = batch.slots[split:half]
        classes = torch.arange(len(active), device=active.device)
        known = classes < store.columns["logit_count"][slots, None]
        errors = ((logits[split:half] - store.columns["logits"][slots]) * known).square()
        self._keep_first_logits(logits.detach(), active, batch.slots, store)
        return (
            cross_entropy(logits[:split], targets[:split])
            + self.logit_weight * errors.sum() / known.sum().clamp(min=1)
            + self.label_weight * cross_entropy(logits[half:], targets[half:])
        )

    def _keep_first_logits(
        self, logits: Tensor, active: Tensor, slots: Tensor, store: Store
    ) -> None:
        """A slot's logits start at zero, so adding sets them, and every other row adds zero."""
        counts, places = store.columns["logit_count"], slots.clamp(min=0)
        comes_again = (slots[:, None] == slots).triu(1).any(1)
        first = (slots != NOT_STORED) & (counts[places] == 0) & ~comes_again
        store.columns["logits"].index_add_(0, places, logits.where(first[:, None] & active, 0))
        counts.index_add_(0, places, (first * active.sum()).int())


def sigmoid_distillation(logits: Tensor, targets: Tensor, teacher: Tensor, old: Tensor) -> Tensor:
    """iCaRL's loss: each class is its own yes or no, and the teacher answers for `old` ones."""
    wanted = torch.where(old, teacher.sigmoid(), _one_hot(targets, logits))
    return binary_cross_entropy_with_logits(logits, wanted, reduction="sum") / len(logits)


def _one_hot(targets: Tensor, logits: Tensor) -> Tensor:
    return torch.zeros_like(logits).scatter_(1, targets[:, None], 1)
