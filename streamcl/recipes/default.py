"""The default: spend the updates on little-used samples, and adjust the loss for that skew."""

from dataclasses import dataclass, replace
from typing import Any

from streamcl.core.validation import NonNegative, Share
from streamcl.engine.components import Parts
from streamcl.memory.retrieval import FreshFirst
from streamcl.recipes.catalog import ADAPTIVE
from streamcl.recipes.planning import AUTO_STEPS
from streamcl.recipes.priors import PriorAdjusted
from streamcl.recipes.recipe import ModelSpec, Recipe
from streamcl.recipes.replay import balanced_er
from streamcl.recipes.settings import (
    AUTO,
    FreshnessSettings,
    PriorSettings,
    Problem,
    Reasons,
    ReplaySettings,
)
from streamcl.rules.memory import POOL_SLOTS

#: Those of `seq-lora`, where a user's method on this base picks a pretrained backbone.
ADAPTING: dict[str, Any] = {"watching": AUTO_STEPS["watching"], "augment_head": True}
ADAPTING |= {"replay": "fresh", "admission": "balanced-fresh", "drift": True}
ADAPTING |= {"weight_average": 0.98, "average_span": 0.2, "prior": "stream"}


@dataclass(frozen=True)
class DefaultSettings(PriorSettings, FreshnessSettings, ReplaySettings):
    balance: NonNegative = 0.5
    smoothing: Share = 0.1

    def without_effect(self, problem: Problem) -> Reasons:
        names = () if problem.target.classifies else ("balance", "smoothing")
        return super().without_effect(problem) | dict.fromkeys(names, "it has no classes")


def default(model: ModelSpec, settings: DefaultSettings) -> Parts:
    pool_slots = 0 if model.inputs.has_cheap_passes else POOL_SLOTS
    # Only a loss over classes explains the skew of balanced draws away.
    balance = settings.balance * (not model.target.index_field)
    return replace(
        balanced_er(model, settings),
        retriever=FreshFirst(settings.freshness, balance, pool_slots),
        objective=PriorAdjusted(settings.smoothing) if model.target.classifies else None,
    )


_SETTINGS = DefaultSettings(
    batch_size=AUTO,
    learning_rate=AUTO,
    muon_rate=AUTO,
    augment=AUTO,
    augment_head=True,
    weight_average=0.995,
    average_span=0.2,
    admission="balanced-fresh",
    storage=AUTO,
    watching=AUTO,
    drift=True,
    prior="stream",
)
RECIPES = {"default": Recipe(default, _SETTINGS, sparse=True, weighs=True, when_picked=ADAPTIVE)}
