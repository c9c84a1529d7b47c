"""DER++ (Buzzega et al., 2020): half the replays match old logits, and half their labels."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from streamcl.core.validation import NonNegative
from streamcl.engine.components import Parts
from streamcl.engine.interfaces import Objective
from streamcl.memory.episodic import NOT_STORED, Batch
from streamcl.memory.store import Columns, Store
from streamcl.recipes.recipe import ModelSpec, Recipe
from streamcl.recipes.replay import er
from streamcl.recipes.settings import ReplaySettings


class DarkExperience(Objective):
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

    def renumber(self, store: Store, dropped: int) -> None:
        counts = store.columns["logit_count"]
        counts -= (counts > dropped).int()

    def _keep_first_logits(
        self, logits: Tensor, active: Tensor, slots: Tensor, store: Store
    ) -> None:
        """A slot's logits start at zero, so adding sets them, and every other row adds zero."""
        counts, places = store.columns["logit_count"], slots.clamp(min=0)
        comes_again = (slots[:, None] == slots).triu(1).any(1)
        first = (slots != NOT_STORED) & (counts[places] == 0) & ~comes_again
        store.columns["logits"].index_add_(0, places, logits.where(first[:, None] & active, 0))
        counts.index_add_(0, places, (first * active.sum()).int())


@dataclass(frozen=True)
class DarkSettings(ReplaySettings):
    logit_weight: NonNegative = 0.1
    label_weight: NonNegative = 1.0


def der_plus_plus(model: ModelSpec, settings: DarkSettings) -> Parts:
    objective = DarkExperience(settings.logit_weight, settings.label_weight)
    return replace(er(model, settings), stream_rows=model.one_part_in(3), objective=objective)


RECIPES = {"der++": Recipe(der_plus_plus, DarkSettings(admission="reservoir"))}
