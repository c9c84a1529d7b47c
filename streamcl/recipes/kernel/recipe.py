"""The kernel head on a backbone that stays frozen."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from pydantic import StrictBool
from torch import nn

from streamcl.core.shape import Shape
from streamcl.engine.components import Parts, TrainContext
from streamcl.memory.admission import Proportional
from streamcl.memory.codecs import Raw
from streamcl.memory.store import Codecs
from streamcl.networks.heads import ZeroedHead
from streamcl.recipes.closed_form.frozen import WAITING_SLOTS
from streamcl.recipes.closed_form.memory import FeatureMemory
from streamcl.recipes.kernel.local import LocalFit
from streamcl.recipes.kernel.points import COLUMNS
from streamcl.recipes.kernel.schedule import KernelSchedule
from streamcl.recipes.recipe import ModelSpec, Recipe, Toy
from streamcl.recipes.settings import MonitorSettings, PriorSettings, Problem, Reasons
from streamcl.samples.kind import INPUTS


@dataclass(frozen=True)
class KernelSettings(PriorSettings, MonitorSettings):
    watching: StrictBool = True
    label_names: StrictBool = True

    monitors_inline: ClassVar[bool] = True

    @property
    def keeps_a_memory(self) -> bool:
        return True

    def without_effect(self, problem: Problem) -> Reasons:
        reasons = super().without_effect(problem)
        if not (
            problem.target.has_labels() and any(kind.name == "texts" for kind in problem.inputs)
        ):
            reasons["label_names"] = "only labels of texts are read as examples"
        return reasons


def kernel(model: ModelSpec, settings: KernelSettings) -> Parts:
    inputs, target = model.inputs, model.target
    reads_names = settings.label_names and inputs.has_words and target.has_labels()
    return Parts(
        ZeroedHead,
        partial(FeatureMemory, codecs_for(model)),
        Proportional(),
        stream_rows=WAITING_SLOTS,
        readout=LocalFit(model.trace.feature_width, target, reads_names),
    )


def codecs_for(model: ModelSpec) -> Codecs:
    inputs, target, width = model.inputs, model.target, model.trace.feature_width
    fields = {INPUTS: (torch.float32, Shape(width + 1, 1, 1)), **target.fields}
    if (frozen := inputs.frozen_values) is not None:
        fields[COLUMNS] = inputs.dtype, Shape(inputs.shape.height - frozen, 1, 1)
    return {name: Raw(*form) for name, form in fields.items()}


def _schedule(context: TrainContext, settings: KernelSettings) -> KernelSchedule:
    return KernelSchedule(context)


def _frozen(backbone: nn.Module, settings: KernelSettings, kind: object) -> nn.Module:
    """It spares the trace a backward pass at every depth."""
    return backbone.requires_grad_(False)


RECIPES = {
    "kernel": Recipe(
        kernel,
        KernelSettings(drift=True, prior="stream"),
        schedule=_schedule,
        alter=_frozen,
        replaceable=(),
        freezes=False,
        fits_any_target=True,
        is_frozen=True,
        weighs=True,
        reads_whole=True,
        toy=Toy({}, 60_000),
    )
}
