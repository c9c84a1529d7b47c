"""What every adapter method shares, and the two plain ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import nn

from streamcl.budget.spec import Budget
from streamcl.core.devices import PRECISIONS
from streamcl.core.errors import (
    InvalidTypeError,
    InvalidValueError,
    check_choice,
    check_integer,
    check_number,
    check_positive,
)
from streamcl.engine.kit import Parts
from streamcl.engine.segments import SEGMENTS
from streamcl.memory.retrieval import FreshFirst
from streamcl.networks.heads import CosineHead
from streamcl.networks.low_rank import MAX_RANK, Form, adapted, halve_frozen_layers
from streamcl.recipes.al_sar.recipes import FINDINGS, SarSettings, adaptive_freezer, sar
from streamcl.recipes.lora.adapter import Adapter, Incremental, sites_of
from streamcl.recipes.lora.discriminant import Discriminant
from streamcl.recipes.lora.prefix import FixedPrefix
from streamcl.recipes.lora.schedule import Renewals
from streamcl.recipes.planning import weight_nbytes
from streamcl.recipes.recipe import AUTO, Model, Recipe, Toy
from streamcl.recipes.replay import balanced_er, finetune
from streamcl.recipes.settings import Settings, check_count_or_auto, check_switch, setting
from streamcl.samples.prompts import Prompts

#: The most of the bytes beside the backbone that stored segments may take.
SEGMENT_SHARE = 0.2
#: Stored segments where the cap is not a number, and the most where it is.
USUAL_SEGMENTS, MOST_SEGMENTS = 16, 64
#: Likewise for the outputs of fixed blocks.
CACHE_SHARE, USUAL_CACHE_NBYTES = 0.55, 64 * 2**20


def _check_layers(name: str, value: object) -> None:
    if not (isinstance(value, str) and value.strip(", ")):
        raise InvalidTypeError(
            f"{name} must be attention, all, or names with commas: {value!r:.80}"
        )


@dataclass(frozen=True)
class AdapterSettings(SarSettings):
    layers: str = setting("attention", _check_layers)
    rank: int = setting(8, check_integer, least=1, most=MAX_RANK)
    alpha: float = setting(16.0, check_positive)
    head_rate: float = setting(3e-3, check_positive)
    segments: str = setting("length", check_choice, choices=SEGMENTS)
    segment_samples: int = setting(500, check_integer, least=1)
    replay: str = setting("none", check_choice, choices=("none", "uniform", "fresh", "sar"))
    freshness: float = setting(0.5, check_number, "retriever", least=0)
    freezing: bool = setting(False, check_switch, "freezer")
    base_precision: str = setting("auto", check_choice, choices=PRECISIONS)
    readout: str = setting("discriminant", check_choice, choices=("discriminant", "head"))
    fix_after: int = setting(0, check_integer, least=0)
    cache_bytes: int | Literal["auto"] = setting("auto", check_count_or_auto)
    # For a learner that writes.
    answer_tokens: int = setting(64, check_integer, least=2, most=4096)
    max_images: int = setting(2, check_integer, least=1, most=32)
    recompute: bool = setting(False, check_switch)


@dataclass(frozen=True)
class KeepingSettings(AdapterSettings):
    kept_segments: int | Literal["auto"] = setting(8, check_count_or_auto, "adapter", most=256)
    penalty: float = setting(0.5, check_number, "adapter", least=0)


def adapting(model: Model, settings: AdapterSettings, adapter: Adapter) -> Parts:
    """Any adapter, with any replay and freezing."""
    parts = {"none": finetune, "sar": sar}.get(settings.replay, balanced_er)(model, settings)
    if settings.replay == "fresh":
        parts = replace(parts, retriever=FreshFirst(settings.freshness))
    if settings.replay == "none" and settings.readout == "discriminant" and model.classifies:
        parts = replace(parts, readout=Discriminant(model.trace.feature_width))
    if settings.fix_after:
        if settings.replay == "none" or not settings.freezing or adapter.restarts:
            raise InvalidValueError(
                "fix_after needs replay and freezing, and a method that merges no adapters"
            )
        prefix = FixedPrefix(model, settings.fix_after, int(settings.cache_bytes))
        parts = replace(parts, shortcut=prefix)
    return replace(
        parts,
        schedule=Renewals,
        head=CosineHead,
        adapter=adapter,
        rates=replace(parts.rates, head=settings.head_rate),
        segments=SEGMENTS[settings.segments](settings.segment_samples),
        freezer=adaptive_freezer(model) if settings.freezing else None,
    )


def seq_lora(model: Model, settings: AdapterSettings) -> Parts:
    return adapting(model, settings, Adapter(sites_of(model), model.rng))


def inc_lora(model: Model, settings: AdapterSettings) -> Parts:
    return adapting(model, settings, Incremental(sites_of(model), model.rng))


def with_pairs(
    backbone: nn.Module, settings: AdapterSettings, kind: object, singular_values: bool = False
) -> nn.Module:
    scale = settings.alpha / settings.rank
    module = adapted(backbone, Form(settings.layers, settings.rank, scale, singular_values))
    if settings.base_precision == "bf16" and kind is not Prompts:  # A writer is loaded in it.
        halve_frozen_layers(module, backbone)
    return module


def unread_by_replay(settings: AdapterSettings) -> dict[str, str]:
    readers = {"admission": ("uniform", "fresh", "sar"), "freshness": ("fresh",)}
    readers |= dict.fromkeys(("frequency", "temperature", "similarity_groups"), ("sar",))
    readers |= {"prior_adjusted": ("sar",), "storage": readers["admission"]}
    readers["readout"], reason = ("none",), f"replay is {settings.replay}"
    unread = {name: reason for name in readers if settings.replay not in readers[name]}
    return unread | ({} if settings.fix_after else {"cache_bytes": "fix_after is 0"})


def _fit(settings: AdapterSettings, budget: Budget, module: nn.Module) -> Settings:
    """A stored segment is at most its weights and their mean gradient."""
    kept, cache = USUAL_SEGMENTS, USUAL_CACHE_NBYTES
    if isinstance(budget.memory, int):
        fixed, trained = weight_nbytes(module)
        kept = int(SEGMENT_SHARE * (budget.memory - fixed) / (2 * trained))
        cache = max(2, int(CACHE_SHARE * (budget.memory - fixed)))
    if isinstance(settings, KeepingSettings) and settings.kept_segments == AUTO:
        settings = replace(settings, kept_segments=min(max(2, kept), MOST_SEGMENTS))
    if settings.fix_after and settings.cache_bytes == AUTO:
        settings = replace(settings, cache_bytes=cache)
    return settings


def adapter_recipe(
    parts: Callable[[Model, Any], Parts], settings: AdapterSettings, **changes: Any
) -> Recipe:
    toy = Toy(short_rate=300_000).changed(layers="all", rank=2, segment_samples=30)
    usual = Recipe(
        parts,
        replace(settings, learning_rate=5e-4, weight_average=0.0),
        "hf:facebook/dinov2-small",
        Budget(updates_per_sample="1/16"),  # one pass over the stream
        alter=with_pairs,
        fit=_fit,
        unread=unread_by_replay,
        findings=FINDINGS,
        replaceable=("retriever", "objective", "freezer", "adapter"),
        toy=toy.changed(kept_segments=3) if isinstance(settings, KeepingSettings) else toy,
    )
    return replace(usual, **changes)


RECIPES = {
    "seq-lora": adapter_recipe(seq_lora, AdapterSettings()),
    "inc-lora": adapter_recipe(inc_lora, AdapterSettings()),
}
