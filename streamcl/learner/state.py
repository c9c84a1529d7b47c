"""A learner as far as it has been built. Its engine comes once the input's size is known."""

import warnings
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import nn

from streamcl.compiled.suits import suits
from streamcl.core.devices import CPU, best_device
from streamcl.core.errors import CheckpointError, UnusedSettingError
from streamcl.core.host import default_torch_modes
from streamcl.core.state import State, load_module
from streamcl.engine.loop import Engine
from streamcl.engine.schedule import Standing
from streamcl.learner.build import build
from streamcl.learner.choice import picked
from streamcl.learner.config import LearnerConfig
from streamcl.learner.resolve import resolve
from streamcl.learner.weight_names import adopt_stored, library_of
from streamcl.networks.builtin import Size
from streamcl.networks.catalog import Backbone
from streamcl.recipes.catalog import ADAPTIVE
from streamcl.recipes.registry import ON_ADAPTERS, methods
from streamcl.recipes.settings import Problem
from streamcl.samples.kind import InputKind
from streamcl.samples.registry import INPUT_KINDS, InputReader
from streamcl.samples.target_kind import TargetKind

if TYPE_CHECKING:
    from streamcl.compiled.table_path import TablePath


@dataclass(frozen=True)
class LearnerState:
    config: LearnerConfig
    backbone: Backbone
    #: The device that the user named; None for "auto".
    named_device: torch.device | None
    engine: Engine | None = None
    #: The settings and arguments that the user gave. A stored learner has none, so never refuses.
    given: tuple[str, ...] = ()
    #: What predicts and learns in the engine's place, where it can.
    compiled: "TablePath | None" = None

    @cached_property
    def kinds(self) -> tuple[type[InputKind], ...]:
        """What it takes. Among several, the first sample decides."""
        if self.engine and not self.config.features:
            return (type(self.engine.inputs),)
        return self.config.input_kinds(self.backbone)

    @cached_property
    def inputs(self) -> InputReader:
        return InputReader(self.kinds, self.backbone)

    @cached_property
    def target(self) -> TargetKind:
        """For reading. The engine has its own, which keeps any state."""
        return self.config.target_kind(self.backbone)

    def device(self, takes_features: bool = False) -> torch.device:
        """Where it runs or, before it has an engine, where it will."""
        if self.engine:
            return self.engine.network.device
        config = self.config
        is_built_in = config.backbone and not config.text_fields
        # These networks are so small that a CPU is done before a GPU has been given its work.
        stays = is_built_in and (takes_features or config.features or self.backbone.takes_features)
        return self.named_device or (CPU if stays else best_device())

    @default_torch_modes()
    def for_first(self, x: object) -> Self:
        """With the backbone that this first input picks."""
        if not (self.config.picks or self.config.method.keeps_inputs):
            return self
        config, backbone = picked(self.config, self.backbone, x, *self.inputs.read(x)[:2])
        return replace(self, config=config, backbone=backbone or self.backbone)

    @default_torch_modes()
    def materialize(self, kind: type[InputKind], first: np.ndarray) -> Self:
        """With an engine for this first input."""
        size = self.config.input_size(self.backbone) or kind.size_for(
            first, self.config.max_features
        )
        config = self.config.with_first(kind, first)
        refuse_unused(config, self.given, (kind,), self.backbone)
        state = replace(self, config=config).with_engine(size)
        refuse_unused(state.config, self.given, (kind,), state.backbone)
        return state

    def with_engine(self, size: Size) -> Self:
        device = self.device()
        config, backbone = resolve(self.config, self.backbone, size, device)
        state = replace(self, config=config, backbone=backbone)
        return state.running(build(config, backbone, size, device))

    def running(self, engine: Engine) -> Self:
        """With an engine that is ready for its next sample."""
        state = replace(self, engine=engine, compiled=_compiled(engine))
        if self.config.shares_weights(engine.network.device) and not self.backbone.encoder:
            return replace(state, backbone=self.backbone.shared())
        return state

    def standing(self) -> Standing | None:
        return self.engine.schedule.standing() if self.engine else None

    def snapshot(self) -> State:
        """What a checkpoint holds. It shares tensors with the live learner."""
        saved: State = {"config": self.config.as_data()}
        if description := self.backbone.description:
            saved |= {"description": description, "library": library_of(self.backbone)}
        if not (engine := self.engine):
            return saved | {"backbone": dict(self.backbone.module.state_dict())}
        return saved | {"input_size": engine.inputs.shape[:2], "state": engine.state_dict()}


def refuse_unused(
    config: LearnerConfig,
    given: Collection[str],
    inputs: tuple[type[InputKind], ...] = INPUT_KINDS,
    backbone: Backbone | None = None,
) -> None:
    """Refuse whatever was given and, as far as is known yet, would not be read."""
    problem = Problem(inputs, config.target_kind, config.budget, backbone)
    reasons = config.settings.without_effect(problem)
    if not config.method.freezes:
        reasons["freeze_depth"] = "it freezes no blocks by depth"
    if config.features == "vectors":
        reasons["max_features"] = "a vector's length is its width"
    if unused := {name: reasons[name] for name in given if name in reasons}:
        raise UnusedSettingError(config.recipe, unused)


@default_torch_modes()
def restore(
    saved: State, device: torch.device | None, module: nn.Module | None = None
) -> LearnerState:
    """From a `snapshot` that has been through a file, and so shares nothing."""
    if (recipe := saved["config"]["recipe"].removesuffix(ON_ADAPTERS)) not in (
        *methods(),
        ADAPTIVE,
    ):
        raise CheckpointError(f"this learner's method is {recipe!r}; load its plugin first")
    config = LearnerConfig.from_data(saved["config"])
    source = config.backbone or module
    if source is None:
        raise CheckpointError("this learner was made with your own module; pass it as backbone=")
    if module is not None and module != source:
        raise CheckpointError(f"this learner's backbone is {source!r}; leave out backbone=")
    size = tuple(saved["input_size"]) if "state" in saved else None
    backbone = adopt_stored(saved, config.make_backbone(source, size, saved))
    state = LearnerState(config, backbone, device)
    engine = build(config, backbone, size, state.device()) if size else None
    try:
        if engine:
            engine.load_state_dict(saved["state"])
        else:
            load_module(backbone.module, saved["backbone"])
    except KeyError as error:
        raise CheckpointError(f"the backbone is not the one that was saved: {error}") from error
    return state.running(engine) if engine else state


def _compiled(engine: Engine) -> "TablePath | None":
    if not suits(engine):
        return None
    try:
        from streamcl.compiled.table_path import TablePath  # numba is slow to import.

        return TablePath(engine)
    except Exception as error:  # It stands on numba's private interfaces.
        cause = str(error).strip().partition("\n")[0]
        warnings.warn(
            f"streamcl learns features more slowly, since its fused loop does not compile: {cause}",
            stacklevel=2,
        )
        return None
