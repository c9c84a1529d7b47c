"""aL, SAR, and both."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import StrictBool

from streamcl.core.validation import Index, Positive, one_of
from streamcl.engine.components import Parts
from streamcl.engine.loop import Engine
from streamcl.recipes.al_sar.freezing import AdaptiveFreezer
from streamcl.recipes.al_sar.probe import GradientProbe
from streamcl.recipes.al_sar.retrieval import FREQUENCIES, SimilarityAware
from streamcl.recipes.priors import PriorAdjusted
from streamcl.recipes.recipe import ModelSpec, Recipe
from streamcl.recipes.replay import balanced_er
from streamcl.recipes.settings import ReplaySettings, Settings

#: The report shows the similarity of this many classes, the first to arrive.
MAX_SHOWN = 30


@dataclass(frozen=True)
class SimilaritySettings(Settings):
    frequency: Annotated[str, one_of(FREQUENCIES)] = "stratified"
    temperature: Positive = 1.0
    similarity_groups: Index = 128
    prior_adjusted: StrictBool = False


@dataclass(frozen=True)
class SarSettings(SimilaritySettings, ReplaySettings):
    pass


def sar(model: ModelSpec, settings: SarSettings) -> Parts:
    probe = GradientProbe(model.backbone, model.trace, model.rng)
    retriever = SimilarityAware(
        probe.coordinates, settings.similarity_groups, settings.frequency, settings.temperature
    )
    objective = PriorAdjusted(smoothing=0) if settings.prior_adjusted else None
    parts = balanced_er(model, settings)
    return replace(parts, retriever=retriever, probe=probe, objective=objective)


def al(model: ModelSpec, settings: ReplaySettings) -> Parts:
    return replace(balanced_er(model, settings), freezer=adaptive_freezer(model))


def al_sar(model: ModelSpec, settings: SarSettings) -> Parts:
    return replace(sar(model, settings), freezer=adaptive_freezer(model))


def adaptive_freezer(model: ModelSpec) -> AdaptiveFreezer | None:
    return AdaptiveFreezer(len(model.trace.blocks)) if model.trace.blocks else None


def _fisher(engine: Engine | None) -> dict[str, float] | None:
    if not (engine and isinstance(freezer := engine.parts.freezer, AdaptiveFreezer)):
        return None
    names = (f"{n} {block.name}" for n, block in enumerate(engine.network.trace.blocks, start=1))
    return dict(zip(names, freezer.fisher().tolist(), strict=True))


def _similarity(engine: Engine | None) -> dict[str, Any] | None:
    """The mean cosine of two classes' gradients."""
    if not (engine and isinstance(retriever := engine.parts.retriever, SimilarityAware)):
        return None
    labels = engine.labels
    means = retriever.means[: min(len(labels), MAX_SHOWN)].double()
    return {"labels": labels[: len(means)], "matrix": (means @ means.T).round(decimals=5).tolist()}


FINDINGS = {"fisher": _fisher, "similarity": _similarity}
RECIPES = {
    "al-sar": Recipe(al_sar, SarSettings(), findings=FINDINGS),
    "al": Recipe(al, ReplaySettings(), findings=FINDINGS),
    "sar": Recipe(sar, SarSettings(), findings=FINDINGS),
}
