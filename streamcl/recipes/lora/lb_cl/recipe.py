"""LB-CL's settings and recipe."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

from pydantic import StrictBool

from streamcl.core.errors import check_integer
from streamcl.core.validation import Count, one_of
from streamcl.engine.components import Parts
from streamcl.engine.loop import Engine
from streamcl.recipes.al_sar.recipes import FINDINGS
from streamcl.recipes.lora.adapter import sites_of
from streamcl.recipes.lora.lb_cl.triplets import INJECTIONS, LearnMoreBotherLess
from streamcl.recipes.lora.recipes import (
    KeepingSettings,
    adapter_recipe,
    adapting,
    with_pairs,
)
from streamcl.recipes.lora.schedule import AdapterSchedule
from streamcl.recipes.recipe import ModelSpec
from streamcl.recipes.settings import Problem, Reasons


@dataclass(frozen=True)
class TripletSettings(KeepingSettings):
    injection: Annotated[str, one_of(INJECTIONS)] = "vectors"
    projection: StrictBool = True
    seed_samples: Count = 8

    def without_effect(self, problem: Problem) -> Reasons:
        own = {"seed_samples": "injection is none"} if self.injection == "none" else {}
        return super().without_effect(problem) | own


def lb_cl(model: ModelSpec, settings: TripletSettings) -> Parts:
    rules = settings.penalty, settings.injection, settings.projection, settings.seed_samples
    adapter = LearnMoreBotherLess(sites_of(model), model.rng, int(settings.kept_segments), *rules)
    parts = adapting(model, settings, adapter)
    if not adapter.seed_samples:
        return parts
    # The seeds come from the window of newest samples, which a replayed batch then needs too.
    rows = parts.stream_rows or model.one_part_in(2)
    check_integer(f"with {rows} new samples a batch, seed_samples", adapter.seed_samples, 1, rows)
    return replace(parts, stream_rows=rows)


def _sensitivity(engine: Engine | None) -> dict[str, float] | None:
    """A trial on the newest samples that changes nothing. It is for reports, and unbilled."""
    if not (engine and isinstance(schedule := engine.schedule, AdapterSchedule)):
        return None
    adapter, rows = schedule.adapter, engine.network.head.weight.detach()
    if not (isinstance(adapter, LearnMoreBotherLess) and adapter.closed and adapter.seed_samples):
        return None
    kept = rows.clone()
    signals = schedule.try_seeds()
    rows.copy_(kept)
    return adapter.sensitivity_by_site(signals)


RECIPES = {
    "lb-cl": adapter_recipe(
        lb_cl,
        TripletSettings(penalty=0.1),
        alter=partial(with_pairs, singular_values=True),
        # A singular value's step changes a layer about a tenth as much as a plain pair's.
        generative_settings={"alpha": 320.0},
        findings=FINDINGS | {"sensitivity": _sensitivity},
    )
}
