"""The default: spend the updates on little-used samples, and adjust the loss for that skew."""

from dataclasses import dataclass, replace
from typing import Any

from streamcl.core.errors import check_number
from streamcl.engine.kit import Parts
from streamcl.memory.retrieval import FreshFirst
from streamcl.recipes.al_sar.resting import LeastGain
from streamcl.recipes.priors import PriorAdjusted
from streamcl.recipes.recipe import Model, Recipe
from streamcl.recipes.replay import balanced_er
from streamcl.recipes.settings import ReplaySettings, check_share, setting

#: What it stands for on a pretrained backbone: on a short budget, and on one that pays for updates.
PRETRAINED_DEFAULT, ADAPTER_DEFAULT = "slda", "tree-sar"
#: What the default adds to whichever recipe it stands for.
WATCHFUL: dict[str, Any] = {"watching": 0.03, "drift": True}
_FOR_NUMBERS = dict.fromkeys(("smoothing", "resting"), "its targets are numbers")


@dataclass(frozen=True)
class DefaultSettings(ReplaySettings):
    freshness: float = setting(0.5, check_number, "retriever", least=0)
    balance: float = setting(0.5, check_number, "retriever", least=0)
    smoothing: float = setting(0.1, check_share, "objective")
    resting: float = setting(0.0, check_share)


def default(model: Model, settings: DefaultSettings) -> Parts:
    retriever, objective = (
        FreshFirst(settings.freshness, settings.balance),
        PriorAdjusted(settings.smoothing),
    )
    if not model.classifies:
        return replace(balanced_er(model, settings), retriever=retriever, unread=_FOR_NUMBERS)
    rester = LeastGain(model, settings.resting) if settings.resting else None
    parts = balanced_er(model, settings)
    return replace(parts, retriever=retriever, objective=objective, rester=rester)


_SETTINGS = DefaultSettings(
    batch_size="auto",
    learning_rate=3e-3,
    muon_rate=0.03,
    weight_average=0.995,
    average_span=0.2,
    admission="balanced-fresh",
    storage="auto",
    **WATCHFUL,
)
#: On the features' small network, Muon would take six times the FLOPs of the passes.
FEATURE_RATES = {"muon_rate": 0.0, "learning_rate": 0.01}
#: There a prediction is so cheap that this share watches every sample.
FEATURE_WATCHING = 0.1
#: What it chooses by its inputs and its budget, unless told.
FREE = ("augment", "watching", *FEATURE_RATES)
RECIPES = {"default": Recipe(default, _SETTINGS)}
