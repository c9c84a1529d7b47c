"""A learner as far as it has been built. Its engine comes once the input's size is known."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import nn

from streamcl.core.errors import CheckpointError, UnusedSettingError
from streamcl.core.host import own_modes
from streamcl.core.state import State, load_module
from streamcl.engine.loop import Engine
from streamcl.learner.blueprint import Blueprint
from streamcl.learner.build import build
from streamcl.learner.resolve import resolve
from streamcl.networks.builtin import Size
from streamcl.networks.catalog import Backbone
from streamcl.recipes.registry import methods
from streamcl.recipes.settings import Problem
from streamcl.samples.kind import InputKind, TargetKind
from streamcl.samples.registry import INPUT_KINDS, InputReader


@dataclass(frozen=True)
class Built:
    blueprint: Blueprint
    backbone: Backbone
    device: torch.device
    engine: Engine | None = None
    #: The settings and arguments that the user gave. A stored learner has none, so never refuses.
    given: tuple[str, ...] = ()

    @cached_property
    def kinds(self) -> tuple[type[InputKind], ...]:
        """What it takes. Among several, the first sample decides."""
        if self.engine and not self.blueprint.features:
            return (type(self.engine.inputs),)
        return self.blueprint.input_kinds(self.backbone)

    @cached_property
    def inputs(self) -> InputReader:
        return InputReader(self.kinds, self.backbone)

    @cached_property
    def target(self) -> TargetKind:
        """For reading. The engine has its own, which keeps any state."""
        return self.blueprint.target_kind(self.backbone)

    @own_modes()
    def materialize(self, kind: type[InputKind], first: np.ndarray) -> Self:
        """With an engine for this first input."""
        size = kind.size_for(first, self.blueprint.max_features)
        blueprint = replace(self.blueprint, features=kind.variant)
        refuse_unused(blueprint, self.given, (kind,), self.backbone)
        built = replace(self, blueprint=blueprint).with_engine(size)
        refuse_unused(built.blueprint, self.given, (kind,), built.backbone)
        return built

    def with_engine(self, size: Size) -> Self:
        blueprint, backbone = resolve(self.blueprint, self.backbone, size, self.device)
        engine = build(blueprint, backbone, size, self.device)
        return replace(self, blueprint=blueprint, backbone=backbone, engine=engine)

    def snapshot(self) -> State:
        """What a checkpoint holds. It shares tensors with the live learner."""
        saved: State = {"config": self.blueprint.as_data()}
        if description := self.backbone.description:
            saved["description"] = description
        if not (engine := self.engine):
            return saved | {"backbone": dict(self.backbone.module.state_dict())}
        return saved | {"input_size": engine.inputs.shape[:2], "state": engine.state_dict()}


def refuse_unused(
    blueprint: Blueprint,
    given: Collection[str],
    inputs: tuple[type[InputKind], ...] = INPUT_KINDS,
    backbone: Backbone | None = None,
) -> None:
    """Refuse whatever was given and, as far as is known yet, would not be read."""
    problem = Problem(inputs, blueprint.target_kind, blueprint.budget, backbone)
    reasons = blueprint.settings.without_effect(problem)
    if not (blueprint.method.freezes or blueprint.may_adapt):
        reasons["freeze_depth"] = "it freezes no blocks by depth"
    if blueprint.features == "vectors":
        reasons["max_features"] = "a vector's length is its width"
    if unused := {name: reasons[name] for name in given if name in reasons}:
        raise UnusedSettingError(blueprint.recipe, unused)


@own_modes()
def restore(saved: State, device: torch.device, module: nn.Module | None = None) -> Built:
    """From a `snapshot` that has been through a file, and so shares nothing."""
    if (recipe := saved["config"]["recipe"]) not in methods():
        raise CheckpointError(f"this learner's method is {recipe!r}; load its plugin first")
    blueprint = Blueprint.from_data(saved["config"])
    source = blueprint.backbone or module
    if source is None:
        raise CheckpointError("this learner was made with your own module; pass it as backbone=")
    if module is not None and module != source:
        raise CheckpointError(f"this learner's backbone is {source!r}; leave out backbone=")
    size = tuple(saved["input_size"]) if "state" in saved else None
    backbone = blueprint.make_backbone(source, size, saved)
    engine = build(blueprint, backbone, size, device) if size else None
    try:
        if engine:
            engine.load_state_dict(saved["state"])
        else:
            load_module(backbone.module, saved["backbone"])
    except KeyError as error:
        raise CheckpointError(f"the backbone is not the one that was saved: {error}") from error
    return Built(blueprint, backbone, device, engine)
