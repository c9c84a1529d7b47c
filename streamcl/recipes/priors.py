"""A loss that explains away the skew of the draws."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from streamcl.engine.interfaces import Objective, one_hot
from streamcl.memory.episodic import Batch
from streamcl.memory.store import Store
from streamcl.samples.kind import WEIGHTS

#: The weight of one batch in the moving average of each class's share.
SHARE_RATE = 0.02


class PriorAdjusted(Objective):
    """Logit adjustment (Menon et al., 2021) by each class's share of the recent batches.

    The offsets explain the skew of the draws, so the network learns as if classes were even.
    Labels are smoothed towards the same shares. Even smoothing would ask more for a rare class
    than its offset explains, and so raise its logit on every input.
    """

    class_arrays = ("shares",)

    def __init__(self, smoothing: float) -> None:
        self.smoothing = smoothing
        self.shares = torch.zeros(0, dtype=torch.float64)

    def loss(self, logits: Tensor, active: Tensor, batch: Batch, store: Store) -> Tensor:
        hot, even = one_hot(batch.targets, logits), active / active.sum()
        self.shares.lerp_(hot.mean(0, dtype=torch.float64), SHARE_RATE)
        prior = self.shares.float().add_(even, alpha=SHARE_RATE)
        offsets = prior.log().nan_to_num_(neginf=0)
        wanted = hot.lerp_(prior / prior.sum(), self.smoothing)
        if WEIGHTS in batch.fields:
            wanted *= batch.fields[WEIGHTS][:, None]
        return cross_entropy(logits + offsets, wanted)
