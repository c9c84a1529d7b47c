"""TreeLoRA alone, and with SAR's replay and aL's freezing."""

from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from streamcl.budget.spec import Budget
from streamcl.core.validation import Index, one_of
from streamcl.engine.components import Parts
from streamcl.engine.loop import Engine
from streamcl.recipes.al_sar.recipes import FINDINGS
from streamcl.recipes.lora.adapter import sites_of
from streamcl.recipes.lora.recipes import (
    KeepingSettings,
    adapter_recipe,
    adapting,
)
from streamcl.recipes.lora.tree_lora.guidance import ARMS, TreeGuided
from streamcl.recipes.lora.tree_lora.tree import NO_LEAVES
from streamcl.recipes.recipe import ModelSpec
from streamcl.recipes.settings import AUTO


@dataclass(frozen=True)
class TreeSettings(KeepingSettings):
    tree_depth: Annotated[Index, Field(le=8)] = 5
    arm: Annotated[str, one_of(ARMS)] = "search"


def tree_lora(model: ModelSpec, settings: TreeSettings) -> Parts:
    rules = int(settings.kept_segments), settings.penalty, settings.tree_depth, settings.arm
    adapter = TreeGuided(sites_of(model), model.rng, *rules)
    return replace(adapting(model, settings, adapter), draws=settings.arm == "random")


def _drawn(engine: Engine | None) -> str:
    tree = engine and engine.parts.adapter
    return tree.draw() if isinstance(tree, TreeGuided) else NO_LEAVES


_SETTINGS = TreeSettings(kept_segments=AUTO, penalty=1.0)
_ALONE = adapter_recipe(tree_lora, _SETTINGS, findings=FINDINGS | {"tree": _drawn})
_WITH_REPLAY = _ALONE.settings.updated({"replay": "sar", "freezing": True, "weight_average": 0.98})
RECIPES = {"tree-lora": _ALONE, "tree-sar": replace(_ALONE, settings=_WITH_REPLAY, budget=Budget())}
