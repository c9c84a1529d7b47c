"""Everything a learner was created with, and building its state from that."""

import warnings
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from streamcl.adapters.layers import NothingToAdaptError, adapted
from streamcl.backbones.builtin import Size
from streamcl.backbones.catalog import LINEAR, Backbone, make_backbone
from streamcl.backbones.trace import (
    Trace,
    trace_backbone,
    trace_feature_backbone,
    trace_text_backbone,
)
from streamcl.budget.ledger import Ledger
from streamcl.budget.spec import Budget, as_arguments
from streamcl.core.errors import check_integer
from streamcl.core.features import ENTRY
from streamcl.core.runtime import keep_freed_memory, uses_bf16
from streamcl.engine.adapt import AdapterTrainer
from streamcl.engine.base import Engine
from streamcl.engine.columns import Columns, KeyedColumns, columns_for
from streamcl.engine.distill import Distiller
from streamcl.engine.feature_state import FeatureState
from streamcl.engine.grow import Grower
from streamcl.engine.grow_state import GrowingState
from streamcl.engine.network import FeatureNetwork, Network, TextNetwork
from streamcl.engine.refit import Refitter
from streamcl.engine.solver import Solver
from streamcl.engine.state import Demand, LearnerState
from streamcl.engine.step import Trainer
from streamcl.growth.placement import with_experts
from streamcl.heads.closed_form import ClosedForm
from streamcl.planning import (
    AUTO,
    FEATURE_BATCH_SIZE,
    choose_batch_size,
    choose_kept_segments,
    choose_mlp,
    choose_network,
    pays_for_adapters,
)
from streamcl.recipes import ADAPTER_DEFAULT, RECIPES, Model
from streamcl.settings import (
    AdapterSettings,
    GrowthSettings,
    KeepingSettings,
    Settings,
    StepSettings,
)

MAX_INPUT_SIDE = 1024
#: Stands for `auto` until the input's size is known.
UNCHOSEN = Backbone(nn.Identity(), (32, 32), channels_last=True)
#: Where no batch size is set; batch norm needs two rows.
_TRACE_ROWS = 2
_traces_by_name: dict[tuple[str, Size, int], Trace] = {}


@dataclass(frozen=True)
class Blueprint:
    """Once fitted it holds resolved values only, so a checkpoint outlives a change of defaults."""

    recipe: str
    #: None for the user's own module.
    backbone: str | None
    budget: Budget
    image_size: int | None
    freeze_depth: int | None
    seed: int
    settings: Settings
    max_tokens: int | None = None
    #: Whether `fitted` may still exchange the closed-form recipe for one with adapters.
    may_adapt: bool = False
    max_features: int | None = None
    #: "vectors" or "dicts", where the first sample was one.
    features: str | None = None

    def may_take_features(self, backbone: Backbone) -> bool:
        return backbone.takes_features or self.backbone in (AUTO, None)

    def for_first(self, sample: np.ndarray) -> tuple[Self, Size]:
        """With what a first sample tells, and the input's size."""
        if sample.ndim > 1:
            return self, (sample.shape[0], sample.shape[1])
        if sample.dtype == ENTRY:
            return replace(self, features="dicts"), (self.max_features or columns_for(sample), 1)
        return replace(self, features="vectors"), (len(sample), 1)

    def fitted(self, backbone: Backbone, size: Size) -> tuple[Self, Backbone]:
        """Settle all that depends on the input's size."""
        if max(size) > MAX_INPUT_SIDE and not (backbone.reader or self.features):
            raise ValueError(
                f"the first image is {size[0]}×{size[1]}, and a network's input is at most "
                f"{MAX_INPUT_SIDE} pixels a side; set image_size to have images reduced"
            )
        fitted, backbone = self, backbone.for_size(size)
        if self.may_adapt:
            return self._best_for_pretrained(backbone, size).fitted(backbone, size)
        if self.backbone == AUTO:
            name = self._choose_network(size)
            fitted, backbone = replace(self, backbone=name), make_backbone(name, size, self.seed)
        settings, trained = self.settings, self.trainable(backbone)
        if backbone.reader:
            fitted = replace(fitted, max_tokens=size[0])
        if isinstance(settings, StepSettings) and (backbone.reader or self.features):
            settings = replace(settings, augment="none")
            if self.features and settings.batch_size == AUTO:
                settings = replace(settings, batch_size=FEATURE_BATCH_SIZE)
        if isinstance(settings, StepSettings) and settings.batch_size == AUTO:
            trace = fitted._trace(trained, size)
            names = (name for block in trace.blocks for name in block.parameters)
            rows = choose_batch_size(self.budget, trace, map(trained.module.get_parameter, names))
            settings = replace(settings, batch_size=rows)
        if isinstance(settings, KeepingSettings) and settings.kept_segments == AUTO:
            kept = choose_kept_segments(self.budget, trained.module)
            settings = replace(settings, kept_segments=kept)
        return replace(fitted, settings=settings), backbone

    def trainable(self, backbone: Backbone) -> Backbone:
        """With its adapters, if the recipe has any."""
        if isinstance(self.settings, GrowthSettings):
            if backbone.reader:
                raise ValueError(f"artihippo takes images, and {self.backbone} takes text")
            if self.features:
                raise TypeError(f"artihippo takes images, not {self.features}")
            return replace(backbone, module=with_experts(backbone.module, self.settings.placement))
        if not isinstance(self.settings, AdapterSettings):
            return backbone
        return replace(backbone, module=adapted(backbone.module, self.settings.form))

    def build(self, backbone: Backbone, size: Size, device: torch.device) -> LearnerState:
        backbone = self.trainable(backbone)
        trace = self._trace(backbone, size)
        if self.freeze_depth is not None:
            check_integer("freeze_depth", self.freeze_depth, 0, len(trace.blocks))
        if trace.unpriced:
            warnings.warn(
                f"these operators have no price, and go unbilled: {', '.join(trace.unpriced)}",
                stacklevel=2,
            )
        keep_freed_memory()
        rng = np.random.default_rng(self.seed)
        kind = TextNetwork if backbone.reader else FeatureNetwork if self.features else Network
        network = kind(backbone, trace, device, uses_bf16(self.settings.precision, device))
        engine = self._engine(network, Model(backbone.module, trace, rng))
        state = self._state(engine, rng)
        state.ledger.size_auto_cap(state.least_nbytes(Demand(1, 0, trace.input_shape)))
        return state

    def _choose_network(self, size: Size) -> str:
        if not self.features:
            return choose_network(self.budget, size)
        steps = isinstance(self.settings, StepSettings)
        return choose_mlp(self.budget, size[0]) if steps else LINEAR

    def _state(self, engine: Engine, rng: np.random.Generator) -> LearnerState:
        ledger, network = Ledger(self.budget), engine.network
        if isinstance(network, FeatureNetwork):
            network.standardises = not isinstance(engine, Solver)
            kind = KeyedColumns if self.features == "dicts" else Columns
            return FeatureState(engine, ledger, rng, kind(network.input_shape.height))
        return (GrowingState if isinstance(engine, Grower) else LearnerState)(engine, ledger, rng)

    def _best_for_pretrained(self, backbone: Backbone, size: Size) -> Self:
        closed_form = replace(self, may_adapt=False)
        settings = replace(RECIPES[ADAPTER_DEFAULT].settings, precision=self.settings.precision)
        adapting = replace(closed_form, recipe=ADAPTER_DEFAULT, settings=settings)
        try:
            trained = adapting.trainable(backbone)
            trace = adapting._trace(trained, size)
        except NothingToAdaptError:
            return closed_form
        return adapting if pays_for_adapters(self.budget, trace, trained.module) else closed_form

    def _engine(self, network: Network, model: Model) -> Engine:
        parts = RECIPES[self.recipe].parts(model, self.settings)
        if isinstance(parts, ClosedForm):
            return Solver(network, model.trace, parts)
        if parts.bank:
            return Grower(network, model.trace, parts)
        if parts.adapter:
            return AdapterTrainer(network, model.trace, parts, self.freeze_depth)
        kind = Refitter if parts.refit_epochs else Distiller if parts.segments else Trainer
        return kind(network, model.trace, parts, self.freeze_depth)

    def _trace(self, backbone: Backbone, size: Size) -> Trace:
        rows = getattr(self.settings, "batch_size", AUTO)
        rows = rows if isinstance(rows, int) else _TRACE_ROWS
        adapts = isinstance(self.settings, AdapterSettings)
        altered = adapts or isinstance(self.settings, GrowthSettings)
        tracer = trace_feature_backbone if self.features else trace_backbone
        if backbone.reader:
            trace = trace_text_backbone(backbone.module, size[0], rows)
        # An `hf:` name may be a folder, whose contents can change.
        elif self.backbone is None or backbone.description or altered:
            trace = tracer(backbone.module, size, rows)
        else:
            key = (self.backbone, size, rows)
            if key not in _traces_by_name:
                _traces_by_name[key] = tracer(backbone.module, size, rows)
            trace = _traces_by_name[key]
        if adapts and not trace.blocks:
            raise NothingToAdaptError(
                "the backbone never calls the layers that the setting layers matches, though it "
                "may read their weights; choose others"
            )
        return trace

    def as_data(self) -> dict[str, Any]:
        return vars(self) | {"budget": as_arguments(self.budget), "settings": asdict(self.settings)}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        settings = RECIPES[data["recipe"]].settings.updated(data["settings"])
        return replace(cls(**data), budget=Budget(**data["budget"]), settings=settings)
