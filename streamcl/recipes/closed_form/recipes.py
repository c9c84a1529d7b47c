"""The nearest class mean, streaming LDA, and ridge regression."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from streamcl.budget.spec import Budget
from streamcl.core.errors import check_integer, check_number
from streamcl.engine.kit import Parts
from streamcl.memory.admission import Balanced
from streamcl.recipes.closed_form.heads import ClosedForm, LinearDiscriminant, NearestMean, Ridge
from streamcl.recipes.closed_form.memory import FeatureMemory
from streamcl.recipes.closed_form.schedule import WAITING_SLOTS, Lifted, SolvedHead, Solves
from streamcl.recipes.closed_form.tables import NearestOnColumns, OnColumns, RidgeOnColumns
from streamcl.recipes.recipe import Model, Recipe, Toy
from streamcl.recipes.replay import watched
from streamcl.recipes.settings import Settings, check_switch, setting


@dataclass(frozen=True)
class SolvedSettings(Settings):
    keeps_features: bool = setting(True, check_switch)
    watching: bool = setting(True, check_switch)
    drift: bool = setting(False, check_switch)


@dataclass(frozen=True)
class ShrinkageSettings(SolvedSettings):
    shrinkage: float = setting(1.0, check_number, least=1e-6)


@dataclass(frozen=True)
class RidgeSettings(ShrinkageSettings):
    random_features: int = setting(0, check_integer, least=0, most=20_000)


def ncm(model: Model, settings: SolvedSettings) -> Parts:
    kind = NearestOnColumns if model.is_table else NearestMean
    return _solving(model, settings, kind(model.trace.feature_width))


def slda(model: Model, settings: ShrinkageSettings) -> Parts:
    kind = OnColumns if model.is_table else LinearDiscriminant
    return _solving(model, settings, kind(model.trace.feature_width, settings.shrinkage))


def ridge(model: Model, settings: RidgeSettings) -> Parts:
    width, shrinkage = model.trace.feature_width, settings.shrinkage
    if model.is_table and not settings.random_features:
        return _solving(model, settings, RidgeOnColumns(width, shrinkage))
    return _solving(model, settings, Ridge(width, shrinkage, settings.random_features, model.rng))


def _solving(model: Model, settings: SolvedSettings, form: ClosedForm) -> Parts:
    schedule, readout = partial(Solves, form), Lifted(form)
    parts = Parts(schedule, SolvedHead, form.width, stream_rows=WAITING_SLOTS, readout=readout)
    if settings.keeps_features:
        dtype = torch.float64 if isinstance(form, OnColumns) else torch.float32
        memory = partial(FeatureMemory, model.trace.feature_width, dtype)
        parts = replace(parts, memory=memory, admission=Balanced())
    return watched(parts, settings.watching, settings.drift)


def _frozen(parts: Callable[[Model, Any], Parts], settings: Settings, **toy: int) -> Recipe:
    usual = "timm:resnet18.a1_in1k", Budget(updates_per_sample=1)
    return Recipe(parts, settings, *usual, replaceable=(), freezes=False, toy=Toy(toy, 30_000))


RECIPES = {
    "ncm": _frozen(ncm, SolvedSettings()),
    "slda": _frozen(slda, ShrinkageSettings(shrinkage=3.0)),
    "ridge": _frozen(ridge, RidgeSettings(), random_features=24),
}
