"""Search each task's path through a growing bank of experts."""

from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from torch import nn

from streamcl.core.errors import (
    WrongKindError,
    check_choice,
    check_integer,
    check_number,
    check_positive,
)
from streamcl.engine.augment import AUGMENTS
from streamcl.engine.kit import Parts
from streamcl.engine.loop import Engine
from streamcl.engine.optimizer import Rates
from streamcl.engine.segments import SEGMENTS
from streamcl.memory.admission import BalancedFresh
from streamcl.memory.retrieval import FreshFirst
from streamcl.networks.heads import CosineHead
from streamcl.networks.low_rank import MAX_RANK, Form
from streamcl.recipes.artihippo.bank import Bank
from streamcl.recipes.artihippo.buffer import TaskBuffer
from streamcl.recipes.artihippo.placement import PLACEMENTS, with_experts
from streamcl.recipes.artihippo.plan import PATH_RULES, GrowthRules
from streamcl.recipes.artihippo.schedule import Grower
from streamcl.recipes.artihippo.search import SAMPLINGS
from streamcl.recipes.artihippo.tasks import CENTROID_SAMPLES, describe
from streamcl.recipes.recipe import Model, Recipe, Toy
from streamcl.recipes.settings import Settings, check_share, check_switch, setting
from streamcl.samples.images import Images
from streamcl.samples.kind import InputKind


@dataclass(frozen=True)
class GrowthSettings(Settings):
    batch_size: int = setting(16, check_integer, least=2)
    learning_rate: float = setting(1e-3, check_positive)
    head_rate: float = setting(3e-3, check_positive)
    augment: str = setting("shift", check_choice, choices=AUGMENTS)
    freshness: float = setting(0.5, check_number, least=0)
    rank: int = setting(8, check_integer, least=1, most=MAX_RANK)
    alpha: float = setting(16.0, check_positive)
    segments: str = setting("length", check_choice, choices=SEGMENTS)
    segment_samples: int = setting(1000, check_integer, least=1)
    placement: str = setting("projection", check_choice, choices=PLACEMENTS)
    path: str = setting("search", check_choice, choices=PATH_RULES)
    sampling: str = setting("prior", check_choice, choices=SAMPLINGS)
    prompts: bool = setting(False, check_switch)
    buffer: int = setting(512, check_integer, least=2)
    validation_samples: int = setting(32, check_integer, least=1, most=1024)
    search_samples: int = setting(130, check_integer, least=1)
    tolerance: float = setting(0.01, check_share)
    router: str = setting("discriminant", check_choice, choices=CENTROID_SAMPLES)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer(f"with a batch of {self.batch_size}, buffer", self.buffer, self.batch_size)


def artihippo(model: Model, settings: GrowthSettings) -> Parts:
    form = Form(settings.placement, settings.rank, settings.alpha / settings.rank)
    rules = GrowthRules(**{rule.name: getattr(settings, rule.name) for rule in fields(GrowthRules)})
    return Parts(
        partial(Grower, Bank(model.backbone, model.trace, form), rules),
        CosineHead,
        memory=partial(TaskBuffer, rules),
        admission=BalancedFresh(),
        retriever=FreshFirst(settings.freshness),
        augment=AUGMENTS[settings.augment],
        segments=SEGMENTS[settings.segments](settings.segment_samples),
        rates=Rates(settings.learning_rate, head=settings.head_rate),
    )


def _alter(backbone: nn.Module, settings: GrowthSettings, kind: type[InputKind]) -> nn.Module:
    if kind is not Images:
        raise WrongKindError(f"artihippo takes images, not {kind.variant or kind.name}")
    return with_experts(backbone, settings.placement)


def _unread(settings: GrowthSettings) -> dict[str, str]:
    names = [] if settings.path == "search" else ["sampling", "search_samples", "tolerance"]
    names += ["rank", "alpha"] if settings.path == "reuse" else []
    return dict.fromkeys(names, f"path is {settings.path}")


def _grown(engine: Engine | None) -> list[dict[str, Any]]:
    if not (engine and engine.space.labels and isinstance(grower := engine.schedule, Grower)):
        return []
    return describe(grower.tasks(), grower.bank)


_TOY = Toy(short_rate=60_000, needs_attention=True).changed(
    rank=2, segment_samples=70, batch_size=8, buffer=24, validation_samples=6, search_samples=30
)
RECIPES = {
    "artihippo": Recipe(
        artihippo,
        GrowthSettings(),
        "hf:facebook/dinov2-small",
        alter=_alter,
        unread=_unread,
        findings={"growth": _grown},
        replaceable=(),
        freezes=False,
        correctable=False,
        toy=_TOY,
    )
}
