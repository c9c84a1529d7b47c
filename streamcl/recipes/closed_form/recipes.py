"""The nearest class mean, streaming LDA, and ridge regression."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from streamcl.budget.spec import Budget
from streamcl.core.errors import check_integer, check_number
from streamcl.engine.kit import Parts
from streamcl.recipes.closed_form.heads import ClosedForm, LinearDiscriminant, NearestMean, Ridge
from streamcl.recipes.closed_form.schedule import WAITING_SLOTS, Lifted, SolvedHead, Solves
from streamcl.recipes.recipe import Model, Recipe, Toy
from streamcl.recipes.settings import Settings, setting


@dataclass(frozen=True)
class ShrinkageSettings(Settings):
    shrinkage: float = setting(1.0, check_number, least=1e-6)


@dataclass(frozen=True)
class RidgeSettings(ShrinkageSettings):
    random_features: int = setting(0, check_integer, least=0, most=20_000)


def ncm(model: Model, settings: Settings) -> Parts:
    return _solving(NearestMean(model.trace.feature_width))


def slda(model: Model, settings: ShrinkageSettings) -> Parts:
    return _solving(LinearDiscriminant(model.trace.feature_width, settings.shrinkage))


def ridge(model: Model, settings: RidgeSettings) -> Parts:
    width = model.trace.feature_width
    return _solving(Ridge(width, settings.shrinkage, settings.random_features, model.rng))


def _solving(form: ClosedForm) -> Parts:
    schedule, readout = partial(Solves, form), Lifted(form)
    return Parts(schedule, SolvedHead, form.width, stream_rows=WAITING_SLOTS, readout=readout)


def _frozen(parts: Callable[[Model, Any], Parts], settings: Settings, **toy: int) -> Recipe:
    usual = "timm:resnet18.a1_in1k", Budget(updates_per_sample=1)
    return Recipe(parts, settings, *usual, replaceable=(), freezes=False, toy=Toy(toy, 30_000))


RECIPES = {
    "ncm": _frozen(ncm, Settings()),
    "slda": _frozen(slda, ShrinkageSettings(shrinkage=3.0)),
    "ridge": _frozen(ridge, RidgeSettings(), random_features=24),
}
