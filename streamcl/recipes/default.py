"""The default: spend the updates on little-used samples, and adjust the loss for that skew."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from streamcl.core.errors import check_number
from streamcl.engine.kit import Parts
from streamcl.engine.roles import Objective, one_hot
from streamcl.memory.episodic import Batch
from streamcl.memory.retrieval import FreshFirst
from streamcl.memory.store import Store
from streamcl.recipes.recipe import Model, Recipe
from streamcl.recipes.replay import balanced_er
from streamcl.recipes.settings import ReplaySettings, check_share, setting

#: What it stands for on a pretrained backbone: on a short budget, and on one that pays for updates.
PRETRAINED_DEFAULT, ADAPTER_DEFAULT = "slda", "tree-sar"
#: The weight of one batch in the moving average of each class's share.
SHARE_RATE = 0.02


class PriorAdjusted(Objective):
    """Logit adjustment (Menon et al., 2021) by each class's share of the recent batches.

    The offsets explain the skew of the draws, so the network learns as if classes were even.
    """

    class_arrays = ("shares",)

    def __init__(self, smoothing: float) -> None:
        self.smoothing = smoothing
        self.shares = torch.zeros(0, dtype=torch.float64)

    def loss(self, logits: Tensor, active: Tensor, batch: Batch, store: Store) -> Tensor:
        hot, even = one_hot(batch.targets, logits), active / active.sum()
        self.shares.lerp_(hot.mean(0, dtype=torch.float64), SHARE_RATE)
        offsets = self.shares.float().add_(even, alpha=SHARE_RATE).log_().nan_to_num_(neginf=0)
        # torch's own smoothing would spread over the spare rows too.
        return cross_entropy(logits + offsets, hot.lerp_(even, self.smoothing))


@dataclass(frozen=True)
class DefaultSettings(ReplaySettings):
    freshness: float = setting(0.5, check_number, "retriever", least=0)
    smoothing: float = setting(0.1, check_share, "objective")


def default(model: Model, settings: DefaultSettings) -> Parts:
    retriever, objective = FreshFirst(settings.freshness), PriorAdjusted(settings.smoothing)
    return replace(balanced_er(model, settings), retriever=retriever, objective=objective)


_SETTINGS = DefaultSettings(
    batch_size="auto",
    learning_rate=3e-3,
    muon_rate=0.03,
    weight_average=0.995,
    average_span=0.2,
    admission="balanced-fresh",
)
RECIPES = {"default": Recipe(default, _SETTINGS)}
