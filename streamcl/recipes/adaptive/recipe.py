"""What `default` is on a pretrained backbone. docs/methods/adaptive.md gives the reasons."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

import torch
from pydantic import Field

from streamcl.core.shape import Shape
from streamcl.core.validation import Auto, Index, Positive
from streamcl.engine.augment import AUGMENTS
from streamcl.engine.components import Optimization, Parts, TrainContext
from streamcl.engine.model.optimizer import Rates
from streamcl.engine.schedule import Schedule
from streamcl.memory.codecs import Raw
from streamcl.memory.retrieval import FreshFirst
from streamcl.networks.low_rank import MAX_RANK
from streamcl.recipes.adaptive.keeping import KeepingSchedule
from streamcl.recipes.adaptive.memory import InputMemory
from streamcl.recipes.adaptive.schedule import AdaptiveSchedule
from streamcl.recipes.adaptive.trials import CANDIDATE_POINTS, FROZEN_POINTS
from streamcl.recipes.kernel.recipe import RECIPES as KERNEL
from streamcl.recipes.kernel.recipe import KernelSettings, codecs_for, kernel
from streamcl.recipes.planning import Plan
from streamcl.recipes.priors import PriorAdjusted
from streamcl.recipes.recipe import ModelSpec
from streamcl.recipes.settings import AUTO, Problem, Reasons
from streamcl.samples.kind import KeptKind

#: The frozen encoder's passes that the usual budget brings with a text, and with an image.
TEXT_PASSES, IMAGE_PASSES = 16, 4
TEXT_RATE, IMAGE_RATE = 1e-3, 5e-4
BATCH_ROWS = 8
HEAD_RATE, FRESHNESS, SMOOTHING = 3e-3, 2.0, 0.1
AVERAGE_DECAY, AVERAGE_SPAN = 0.99, 0.15


@dataclass(frozen=True)
class AdaptiveSettings(KernelSettings):
    rank: Annotated[Index, Field(le=MAX_RANK)] = 16
    adapter_rate: Positive | Auto = AUTO

    def without_effect(self, problem: Problem) -> Reasons:
        reasons = super().without_effect(problem)
        if not any(issubclass(kind, KeptKind) or kind.name == "texts" for kind in problem.inputs):
            reasons |= dict.fromkeys(("rank", "adapter_rate"), "only an encoder is adapted")
        return reasons | ({} if self.rank else {"adapter_rate": "rank is 0"})


def adaptive(model: ModelSpec, settings: AdaptiveSettings) -> Parts:
    codecs, width = dict(codecs_for(model)), model.trace.feature_width
    if model.adapted:
        rival = Raw(torch.float16, Shape(width - model.inputs.count_columns(width), 1, 1))
        codecs |= dict.fromkeys((FROZEN_POINTS, CANDIDATE_POINTS), rival)
    return replace(kernel(model, settings), memory=partial(InputMemory, codecs))


def training(context: TrainContext, settings: AdaptiveSettings) -> Parts:
    """How the adapter learns."""
    assert context.adapted
    has_classes, augments = not context.target.fields, context.adapted.inputs.augments
    rates = Rates(float(settings.adapter_rate), head=HEAD_RATE)
    return Parts(
        retriever=FreshFirst(FRESHNESS, 0.5 * has_classes),
        augment=AUGMENTS["shift" if augments else "none"],
        objective=PriorAdjusted(SMOOTHING) if has_classes else None,
        optimization=Optimization(rates, AVERAGE_DECAY, AVERAGE_SPAN, cuda_graphs=True),
    )


def _resolve(settings: AdaptiveSettings, plan: Plan) -> AdaptiveSettings:
    rate = IMAGE_RATE if plan.inputs.augments else TEXT_RATE
    return replace(settings, adapter_rate=rate) if settings.adapter_rate == AUTO else settings


def _schedule(context: TrainContext, settings: AdaptiveSettings) -> Schedule:
    if not context.adapted:
        return KeepingSchedule(context)
    passes = IMAGE_PASSES if context.adapted.inputs.augments else TEXT_PASSES
    return AdaptiveSchedule(context, training(context, settings), passes)


RECIPE = replace(
    KERNEL["kernel"],
    parts=adaptive,
    settings=AdaptiveSettings(drift=True, prior="stream"),
    schedule=_schedule,
    resolve=_resolve,
    freezes=True,
    keeps_inputs=True,
)
