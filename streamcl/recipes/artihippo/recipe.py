"""Search each task's path through a growing bank of experts."""

from dataclasses import dataclass, fields
from functools import partial
from typing import Annotated, Any

from pydantic import Field, StrictBool
from torch import nn

from streamcl.core.errors import check_integer
from streamcl.core.validation import Count, Positive, Share, one_of
from streamcl.engine.augment import AUGMENTS
from streamcl.engine.components import Optimization, Parts, TrainContext
from streamcl.engine.loop import Engine
from streamcl.engine.model.optimizer import Rates
from streamcl.engine.segments import SEGMENTS
from streamcl.memory.admission import BalancedFresh
from streamcl.memory.retrieval import FreshFirst
from streamcl.networks.heads import CosineHead
from streamcl.networks.low_rank import Form
from streamcl.recipes.artihippo.bank import Bank
from streamcl.recipes.artihippo.buffer import TaskBuffer
from streamcl.recipes.artihippo.placement import PLACEMENTS, with_experts
from streamcl.recipes.artihippo.plan import PATH_RULES, GrowthRules
from streamcl.recipes.artihippo.schedule import Grower
from streamcl.recipes.artihippo.search import SAMPLINGS
from streamcl.recipes.artihippo.tasks import CENTROID_SAMPLES, describe
from streamcl.recipes.recipe import ModelSpec, Recipe, Toy
from streamcl.recipes.settings import (
    BatchSettings,
    FreshnessSettings,
    LowRankSettings,
    Problem,
    Reasons,
    SegmentSettings,
    TwoOrMore,
)
from streamcl.samples.kind import InputKind


@dataclass(frozen=True)
class GrowthSettings(SegmentSettings, LowRankSettings, FreshnessSettings, BatchSettings):
    batch_size: TwoOrMore = 16
    learning_rate: Positive = 1e-3
    placement: Annotated[str, one_of(PLACEMENTS)] = "projection"
    path: Annotated[str, one_of(PATH_RULES)] = "search"
    sampling: Annotated[str, one_of(SAMPLINGS)] = "prior"
    prompts: StrictBool = False
    buffer: TwoOrMore = 512
    validation_samples: Annotated[Count, Field(le=1024)] = 32
    search_samples: Count = 130
    tolerance: Share = 0.01
    router: Annotated[str, one_of(CENTROID_SAMPLES)] = "discriminant"

    def __post_init__(self) -> None:
        check_integer(f"with a batch of {self.batch_size}, buffer", self.buffer, self.batch_size)

    @property
    def rules(self) -> GrowthRules:
        return GrowthRules(**{rule.name: getattr(self, rule.name) for rule in fields(GrowthRules)})

    def without_effect(self, problem: Problem) -> Reasons:
        names = [] if self.path == "search" else ["sampling", "search_samples", "tolerance"]
        names += ["rank", "alpha"] if self.path == "reuse" else []
        return super().without_effect(problem) | dict.fromkeys(names, f"path is {self.path}")


def artihippo(model: ModelSpec, settings: GrowthSettings) -> Parts:
    return Parts(
        CosineHead,
        memory=partial(TaskBuffer, settings.rules),
        admission=BalancedFresh(),
        retriever=FreshFirst(settings.freshness),
        augment=AUGMENTS[settings.augment],
        segments=SEGMENTS[settings.segments](settings.segment_samples),
        optimization=Optimization(Rates(settings.learning_rate, head=settings.head_rate)),
    )


def _schedule(context: TrainContext, settings: GrowthSettings) -> Grower:
    form, network = (
        Form(settings.placement, settings.rank, settings.alpha / settings.rank),
        context.weights.network,
    )
    return Grower(Bank(network.backbone, network.trace, form), settings.rules, context)


def _alter(backbone: nn.Module, settings: GrowthSettings, kind: type[InputKind]) -> nn.Module:
    kind.require_images("artihippo")
    return with_experts(backbone, settings.placement)


def _grown(engine: Engine | None) -> list[dict[str, Any]]:
    if not (engine and engine.byte_budget.labels and isinstance(grower := engine.schedule, Grower)):
        return []
    return describe(grower.tasks(), grower.bank)


_TOY = Toy(short_rate=60_000, needs_attention=True).changed(
    rank=2, segment_samples=70, batch_size=8, buffer=24, validation_samples=6, search_samples=30
)
RECIPES = {
    "artihippo": Recipe(
        artihippo,
        GrowthSettings(augment="shift", segment_samples=1000),
        "hf:facebook/dinov2-small",
        schedule=_schedule,
        alter=_alter,
        findings={"growth": _grown},
        replaceable=(),
        freezes=False,
        correctable=False,
        toy=_TOY,
    )
}
