"""What each method stands for when the answers are texts. All of them train adapters."""

from dataclasses import replace
from typing import Any

from streamcl.budget.spec import Budget
from streamcl.core.errors import InvalidValueError
from streamcl.recipes.catalog import METHODS
from streamcl.recipes.recipe import Recipe
from streamcl.recipes.registry import RECIPES, methods

BACKBONE = "hf:google/flan-t5-small"
_SHARED = {"batch_size": 8, "learning_rate": 1e-3, "alpha": 32.0}
_AVERAGED = {"weight_average": 0.98, "average_span": 0.2}
#: These train a whole network when they classify.
_OVER_ONE_LORA: dict[str, dict[str, Any]] = {
    "default": {"replay": "fresh", "admission": "balanced-fresh", "layers": "all", **_AVERAGED},
    "al-sar": {"replay": "sar", "freezing": True, **_AVERAGED},
    "sar": {"replay": "sar", **_AVERAGED},
    "al": {"replay": "uniform", "freezing": True, **_AVERAGED},
    "balanced-er": {"replay": "uniform", **_AVERAGED},
}


def for_generation(method: str) -> tuple[str, Recipe]:
    """The recipe's name, and the recipe with its defaults for text."""
    name = "seq-lora" if method in _OVER_ONE_LORA else method
    if "adapter" not in (recipe := RECIPES[name]).replaceable:
        able = (m for m in methods() if m in _OVER_ONE_LORA or "adapter" in RECIPES[m].replaceable)
        raise InvalidValueError(f"{method} cannot generate text. Choose from: {', '.join(able)}")
    settings = recipe.settings
    if method in METHODS:  # A plugin keeps the defaults that it was given.
        settings = settings.updated(
            _SHARED | _OVER_ONE_LORA.get(method, {}) | {**recipe.generative_settings}
        )
    # Without replay, this is a little over one pass over the stream.
    updates = "1/3" if settings.keeps_a_memory else "1/7"
    return name, replace(
        recipe, settings=settings, backbone=BACKBONE, budget=Budget(updates_per_sample=updates)
    )
