"""TreeLoRA alone, and with SAR's replay and aL's freezing."""

from dataclasses import dataclass, replace

from streamcl.budget.spec import Budget
from streamcl.core.errors import check_choice, check_integer
from streamcl.engine.kit import Parts
from streamcl.engine.loop import Engine
from streamcl.recipes.al_sar.recipes import FINDINGS
from streamcl.recipes.lora.adapter import sites_of
from streamcl.recipes.lora.recipes import (
    KeepingSettings,
    adapter_recipe,
    adapting,
    unread_by_replay,
)
from streamcl.recipes.lora.tree_lora.guidance import ARMS, TreeGuided
from streamcl.recipes.lora.tree_lora.recall import Recalling
from streamcl.recipes.lora.tree_lora.tree import NO_LEAVES
from streamcl.recipes.recipe import Model
from streamcl.recipes.settings import check_switch, setting

RECALL_SAMPLES = 16


@dataclass(frozen=True)
class TreeSettings(KeepingSettings):
    tree_depth: int = setting(5, check_integer, "adapter", least=0, most=8)
    arm: str = setting("search", check_choice, "adapter", choices=ARMS)
    recall: bool = setting(False, check_switch, "adapter")


def tree_lora(model: Model, settings: TreeSettings) -> Parts:
    rules = int(settings.kept_segments), settings.penalty, settings.tree_depth, settings.arm
    if settings.recall and settings.replay == "none":
        seeds = min(RECALL_SAMPLES, model.trace.rows)
        adapter: TreeGuided = Recalling(sites_of(model), model.rng, seeds, *rules)
    else:
        adapter = TreeGuided(sites_of(model), model.rng, *rules)
    return replace(adapting(model, settings, adapter), draws=settings.arm == "random")


def _unread(settings: TreeSettings) -> dict[str, str]:
    recall = {} if settings.replay == "none" else {"recall": "replay keeps every domain alive"}
    return unread_by_replay(settings) | recall


def _drawn(engine: Engine | None) -> str:
    tree = engine and engine.parts.adapter
    return tree.draw() if isinstance(tree, TreeGuided) else NO_LEAVES


_SETTINGS = TreeSettings(kept_segments="auto", penalty=1.0)
_ALONE = adapter_recipe(tree_lora, _SETTINGS, unread=_unread, findings=FINDINGS | {"tree": _drawn})
_WITH_REPLAY = _ALONE.settings.updated({"replay": "sar", "freezing": True, "weight_average": 0.98})
RECIPES = {"tree-lora": _ALONE, "tree-sar": replace(_ALONE, settings=_WITH_REPLAY, budget=Budget())}
