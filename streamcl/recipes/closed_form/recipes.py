"""The nearest class mean, streaming LDA, and ridge regression."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field, StrictBool
from torch import nn

from streamcl.budget.spec import Budget
from streamcl.core.shape import Shape
from streamcl.core.validation import (
    Index,
    Number,
)
from streamcl.engine.components import Parts, TrainContext
from streamcl.memory.admission import Balanced
from streamcl.memory.codecs import Raw
from streamcl.recipes.closed_form.embedding import ColumnEmbedder, Embedder, Lifted
from streamcl.recipes.closed_form.frozen import WAITING_SLOTS
from streamcl.recipes.closed_form.heads import ClosedForm, LinearDiscriminant, NearestMean, Ridge
from streamcl.recipes.closed_form.memory import FeatureMemory
from streamcl.recipes.closed_form.schedule import ClosedFormSchedule, SolvedHead
from streamcl.recipes.closed_form.tables import NearestOnColumns, OnColumns, RidgeOnColumns
from streamcl.recipes.recipe import ModelSpec, Recipe, Toy
from streamcl.recipes.settings import MonitorSettings, PriorSettings, Problem, Reasons, Settings
from streamcl.samples.kind import INPUTS
from streamcl.samples.vectors import Vectors


@dataclass(frozen=True)
class SolvedSettings(PriorSettings, MonitorSettings):
    watching: StrictBool = True
    keeps_features: StrictBool = True
    standardise: StrictBool = True

    monitors_inline: ClassVar[bool] = True

    @property
    def keeps_a_memory(self) -> bool:
        return self.keeps_features

    def without_effect(self, problem: Problem) -> Reasons:
        reasons = super().without_effect(problem)
        if not any(issubclass(kind, Vectors) for kind in problem.inputs):
            reasons["standardise"] = "only vectors and dicts are standardised"
        return reasons


@dataclass(frozen=True)
class ShrinkageSettings(SolvedSettings):
    shrinkage: Annotated[Number, Field(ge=1e-6)] = 1.0


@dataclass(frozen=True)
class RidgeSettings(ShrinkageSettings):
    random_features: Annotated[Index, Field(le=20_000)] = 0

    def without_effect(self, problem: Problem) -> Reasons:
        return super().without_effect(problem) | {"prior": "least squares learns the shares itself"}


def ncm(model: ModelSpec, settings: SolvedSettings) -> Parts:
    kind = NearestOnColumns if _is_table(model, settings) else NearestMean
    return _solving(model, settings, kind(model.trace.feature_width))


def slda(model: ModelSpec, settings: ShrinkageSettings) -> Parts:
    kind = OnColumns if _is_table(model, settings) else LinearDiscriminant
    return _solving(model, settings, kind(model.trace.feature_width, settings.shrinkage))


def ridge(model: ModelSpec, settings: RidgeSettings) -> Parts:
    width, shrinkage = model.trace.feature_width, settings.shrinkage
    if _is_table(model, settings) and not settings.random_features:
        return _solving(model, settings, RidgeOnColumns(width, shrinkage))
    return _solving(model, settings, Ridge(width, shrinkage, settings.random_features, model.rng))


def _is_table(model: ModelSpec, settings: SolvedSettings) -> bool:
    """Whether the head is to standardise a table's own columns."""
    is_bare = isinstance(model.backbone, nn.Identity)
    return is_bare and settings.standardise and isinstance(model.inputs, Vectors)


def _solving(model: ModelSpec, settings: SolvedSettings, form: ClosedForm) -> Parts:
    parts = Parts(SolvedHead, stream_rows=WAITING_SLOTS, readout=Lifted(form))
    if not settings.keeps_features:
        return parts
    dtype = torch.float64 if isinstance(form, OnColumns) else torch.float32
    memory = partial(FeatureMemory, {INPUTS: Raw(dtype, Shape(model.trace.feature_width, 1, 1))})
    return replace(parts, memory=memory, admission=Balanced())


def _schedule(context: TrainContext, settings: SolvedSettings) -> ClosedFormSchedule:
    inputs, readout = context.weights.network.inputs, context.parts.readout
    assert isinstance(readout, Lifted)
    if isinstance(inputs, Vectors) and isinstance(readout.form, OnColumns):
        return ClosedFormSchedule(context, ColumnEmbedder(context, readout.form, inputs))
    if isinstance(inputs, Vectors) and not settings.standardise:
        inputs.scaling_is_given = True
        inputs.standardisation[1].fill_(1)
    return ClosedFormSchedule(context, Embedder(context, readout.form))


def _frozen(parts: Callable[[ModelSpec, Any], Parts], settings: Settings, **toy: int) -> Recipe:
    usual = "timm:resnet18.a1_in1k", Budget(updates_per_sample=1), _schedule
    facts: dict[str, Any] = {"replaceable": (), "freezes": False, "is_frozen": True}
    return Recipe(parts, settings, *usual, **facts, toy=Toy(toy, 30_000))


RECIPES = {
    "ncm": _frozen(ncm, SolvedSettings()),
    "slda": _frozen(slda, ShrinkageSettings(shrinkage=3.0)),
    "ridge": _frozen(ridge, RidgeSettings(), random_features=24),
}
