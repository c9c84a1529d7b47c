"""What every adapter method shares, and the two plain ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import AfterValidator, Field, StrictBool, StrictStr
from torch import nn

from streamcl.budget.spec import Budget
from streamcl.core.devices import PRECISIONS, uses_bf16
from streamcl.core.errors import InvalidValueError
from streamcl.core.validation import (
    Auto,
    Count,
    NonNegative,
    one_of,
)
from streamcl.engine.components import Parts
from streamcl.engine.segments import SEGMENTS
from streamcl.memory.retrieval import FreshFirst
from streamcl.networks.heads import CosineHead
from streamcl.networks.low_rank import Form, adapted, halve_frozen_layers
from streamcl.recipes.al_sar.recipes import (
    FINDINGS,
    SarSettings,
    SimilaritySettings,
    adaptive_freezer,
    sar,
)
from streamcl.recipes.lora.adapter import Adapter, Incremental, sites_of
from streamcl.recipes.lora.discriminant import Discriminant
from streamcl.recipes.lora.schedule import AdapterSchedule
from streamcl.recipes.planning import Plan, weight_nbytes
from streamcl.recipes.recipe import ModelSpec, Recipe, Toy
from streamcl.recipes.replay import balanced_er, finetune
from streamcl.recipes.settings import (
    AUTO,
    FreshnessSettings,
    LowRankSettings,
    MemorySettings,
    PriorSettings,
    Problem,
    Reasons,
    SegmentSettings,
    Settings,
    TwoOrMore,
    all_of,
)
from streamcl.samples.prompts import Prompts

#: The most of the bytes beside the backbone that stored segments may take.
SEGMENT_SHARE = 0.2
#: Stored segments where the cap is not a number, and the most where it is.
USUAL_SEGMENTS, MAX_SEGMENTS = 16, 64


def _named_layers(layers: str) -> str:
    if not layers.strip(", "):
        raise InvalidValueError(f"layers must be attention, all, or names with commas: {layers!r}")
    return layers


@dataclass(frozen=True)
class GenerationSettings(Settings):
    answer_tokens: Annotated[TwoOrMore, Field(le=4096)] = 64
    max_images: Annotated[Count, Field(le=32)] = 2
    recompute: StrictBool = False

    def without_effect(self, problem: Problem) -> Reasons:
        reasons = super().without_effect(problem)
        if not problem.target.generative:
            reasons |= all_of(GenerationSettings, "its target is not text")
        elif problem.backbone and not problem.backbone.has_vision_tower:
            reasons["max_images"] = "its backbone takes no images"
        return reasons


@dataclass(frozen=True)
class AdapterSettings(
    PriorSettings,
    GenerationSettings,
    SegmentSettings,
    LowRankSettings,
    FreshnessSettings,
    SarSettings,
):
    layers: Annotated[StrictStr, AfterValidator(_named_layers)] = "attention"
    replay: Annotated[str, one_of(("none", "uniform", "fresh", "sar"))] = "none"
    freezing: StrictBool = False
    base_precision: Annotated[str, one_of(PRECISIONS)] = AUTO
    readout: Annotated[str, one_of(("discriminant", "head"))] = "discriminant"

    @property
    def keeps_a_memory(self) -> bool:
        return self.replay != "none"

    def without_effect(self, problem: Problem) -> Reasons:
        reasons, because = super().without_effect(problem), f"replay is {self.replay}"
        reasons |= {"readout": because} if self.keeps_a_memory else all_of(MemorySettings, because)
        for replay, part in (("fresh", FreshnessSettings), ("sar", SimilaritySettings)):
            reasons |= {} if self.replay == replay else all_of(part, because)
        if not problem.target.classifies:
            reasons["readout"] = "it has no classes"
        if problem.target.generative:
            reasons["head_rate"] = "a generative learner has no head"
        return reasons


@dataclass(frozen=True)
class KeepingSettings(AdapterSettings):
    kept_segments: Annotated[TwoOrMore, Field(le=256)] | Auto = 8
    penalty: NonNegative = 0.5


def adapting(model: ModelSpec, settings: AdapterSettings, adapter: Adapter) -> Parts:
    """Any adapter, with any replay and freezing."""
    parts = {"none": finetune, "sar": sar}.get(settings.replay, balanced_er)(model, settings)
    if settings.replay == "fresh":
        parts = replace(parts, retriever=FreshFirst(settings.freshness))
    if settings.replay == "none" and settings.readout == "discriminant" and model.target.classifies:
        parts = replace(parts, readout=Discriminant(model.trace.feature_width))
    rates = replace(parts.optimization.rates, head=settings.head_rate)
    return replace(
        parts,
        head=CosineHead,
        adapter=adapter,
        optimization=replace(parts.optimization, rates=rates),
        segments=SEGMENTS[settings.segments](settings.segment_samples),
        freezer=adaptive_freezer(model) if settings.freezing else None,
    )


def seq_lora(model: ModelSpec, settings: AdapterSettings) -> Parts:
    return adapting(model, settings, Adapter(sites_of(model), model.rng))


def inc_lora(model: ModelSpec, settings: AdapterSettings) -> Parts:
    return adapting(model, settings, Incremental(sites_of(model), model.rng))


def with_pairs(
    backbone: nn.Module, settings: AdapterSettings, kind: object, singular_values: bool = False
) -> nn.Module:
    scale = settings.alpha / settings.rank
    module = adapted(backbone, Form(settings.layers, settings.rank, scale, singular_values))
    if (
        settings.base_precision == "bf16" and kind is not Prompts
    ):  # A language model is loaded in it.
        halve_frozen_layers(module, backbone)
    return module


def _resolve(settings: AdapterSettings, plan: Plan) -> Settings:
    if settings.base_precision == AUTO:
        # A language model's whole pass would have to be in bf16, wherever it is loaded later.
        gains = not (plan.inputs.has_cheap_passes or plan.target.generative)
        in_bf16 = gains and uses_bf16(settings.precision, plan.device)
        settings = replace(settings, base_precision="bf16" if in_bf16 else "fp32")
    if plan.target.generative and settings.base_precision == "bf16":
        if settings.precision == "fp32":
            raise InvalidValueError("base_precision=bf16 needs precision bf16 or auto")
        settings = replace(settings, precision="bf16")
    if not (isinstance(settings, KeepingSettings) and settings.kept_segments == AUTO):
        return settings
    kept = USUAL_SEGMENTS
    if isinstance(plan.budget.memory, int):
        # A stored segment is at most its weights and their mean gradient.
        fixed, trained = weight_nbytes(plan.module(settings))
        kept = int(SEGMENT_SHARE * (plan.budget.memory - fixed) / (2 * trained))
    return replace(settings, kept_segments=min(max(2, kept), MAX_SEGMENTS))


def adapter_recipe(
    parts: Callable[[ModelSpec, Any], Parts], settings: AdapterSettings, **changes: Any
) -> Recipe:
    toy = Toy(short_rate=300_000).changed(layers="all", rank=2, segment_samples=30)
    usual = Recipe(
        parts,
        replace(settings, learning_rate=5e-4, weight_average=0.0),
        "hf:facebook/dinov2-small",
        Budget(updates_per_sample="1/16"),  # one pass over the stream
        schedule=AdapterSchedule,
        alter=with_pairs,
        resolve=_resolve,
        findings=FINDINGS,
        replaceable=("retriever", "admission", "objective", "freezer", "adapter"),
        toy=toy.changed(kept_segments=3) if isinstance(settings, KeepingSettings) else toy,
    )
    return replace(usual, **changes)


RECIPES = {
    "seq-lora": adapter_recipe(seq_lora, AdapterSettings()),
    "inc-lora": adapter_recipe(inc_lora, AdapterSettings()),
}
