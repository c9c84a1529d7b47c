"""Everything a learner was created with, and building its engine from that."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from streamcl.budget.spec import AUTO_SAMPLE_NBYTES, Budget, as_arguments
from streamcl.core.devices import keep_freed_memory, move, uses_bf16
from streamcl.core.errors import InvalidValueError, check_integer
from streamcl.core.shape import Shape
from streamcl.core.state import State
from streamcl.engine.kit import Parts, Rig
from streamcl.engine.loop import Engine
from streamcl.engine.network import Network
from streamcl.engine.weights import Weights
from streamcl.networks.builtin import Size
from streamcl.networks.catalog import LINEAR, Backbone, make_backbone
from streamcl.networks.low_rank import NothingToAdaptError
from streamcl.networks.trace import Trace
from streamcl.networks.writing.loading import Writing, make_writer
from streamcl.recipes.default import ADAPTER_DEFAULT, FEATURE_RATES, FEATURE_WATCHING, WATCHFUL
from streamcl.recipes.planning import (
    FEATURE_BATCH_SIZE,
    choose_augment,
    choose_batch_size,
    choose_mlp,
    choose_network,
    choose_storage,
    pays_for_adapters,
    weight_nbytes,
)
from streamcl.recipes.recipe import AUTO, Model
from streamcl.recipes.registry import RECIPES
from streamcl.recipes.replay import watched
from streamcl.recipes.settings import Settings, StepSettings, StorageSettings
from streamcl.samples.images import Images
from streamcl.samples.kind import InputKind
from streamcl.samples.prompts import Prompts
from streamcl.samples.registry import INPUT_KINDS, TARGET_KINDS
from streamcl.samples.texts import Texts

#: Stands for `auto` until the input's size is known.
UNCHOSEN = Backbone(nn.Identity(), (32, 32), channels_last=True)
#: Where no batch size is set; batch norm needs two rows.
_TRACE_ROWS = 2
#: What a checkpoint from before these settings did.
_ONCE_FIXED: dict[str, Any] = {"storage": "raw", "readout": "head", "router": "centroids"}
_ONCE_FIXED |= {"base_precision": "fp32"}
_ONCE_FIXED |= dict.fromkeys(("watching", "drift", "keeps_features"), False)
_traces_by_name: dict[object, Trace] = {}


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
    target: str = "class"
    #: 1 for a learner from before checkpoint version 5, whose bytes must stay laid out as before.
    layout: int = 2
    #: The settings that `fitted` may still choose, since the user left them to the default.
    free: Sequence[str] = ()

    def made(self, source: Any, size: Size | None, saved: State | None = None) -> Backbone:
        """For a `saved` learner nothing is downloaded."""
        description = saved and saved.get("description")
        if TARGET_KINDS[self.target].writes:
            given = vars(self) | vars(self.settings)
            chosen = Writing(**{own.name: given[own.name] for own in fields(Writing)})
            return make_writer(source, chosen, self.seed, description)
        if source == AUTO:
            return UNCHOSEN
        return make_backbone(source, size, self.seed, not saved, description, self.max_tokens)

    def kind(self, backbone: Backbone) -> type[InputKind]:
        """Images, until a first sample says otherwise."""
        if self.features:
            return next(kind for kind in INPUT_KINDS if kind.variant == self.features)
        if TARGET_KINDS[self.target].writes:
            return Prompts
        return Texts if backbone.reader else Images

    def may_take_features(self, backbone: Backbone) -> bool:
        return backbone.takes_features or self.backbone in (AUTO, None)

    def fitted(self, backbone: Backbone, size: Size, device: torch.device) -> tuple[Self, Backbone]:
        """Settle all that depends on the input's size."""
        fitted, backbone = self, backbone.for_size(size)
        if self.may_adapt:
            return self._best_for_pretrained(backbone, size).fitted(backbone, size, device)
        if self.backbone == AUTO:
            name = self._choose_network(size)
            fitted, backbone = replace(self, backbone=name), make_backbone(name, size, self.seed)
        settings, trained, kind = self.settings, self.trainable(backbone), self.kind(backbone)
        if backbone.reader:
            fitted = replace(fitted, max_tokens=backbone.reader.max_tokens)
        if isinstance(settings, StepSettings) and not kind.augments:
            settings = replace(settings, augment="none")
            if self.features and self.backbone and {*FEATURE_RATES} <= {*self.free}:
                settings = settings.updated(FEATURE_RATES)
            if self.features and "watching" in self.free:
                settings = replace(settings, watching=FEATURE_WATCHING)
            if self.features and self.backbone and settings.precision == AUTO:
                settings = replace(settings, precision="fp32")  # Casts would take longer.
            if self.features and settings.batch_size == AUTO:
                settings = replace(settings, batch_size=FEATURE_BATCH_SIZE)
        if isinstance(settings, StepSettings) and settings.batch_size == AUTO:
            trace = fitted._trace(trained, size)
            names = (name for block in trace.blocks for name in block.parameters)
            rows = choose_batch_size(self.budget, trace, map(trained.module.get_parameter, names))
            settings = replace(settings, batch_size=rows)
        if isinstance(settings, StorageSettings) and settings.storage == AUTO:
            storage = choose_storage(self.budget, Shape(*size, 3)) if kind.compresses else "raw"
            settings = replace(settings, storage=storage)
        if isinstance(settings, StepSettings) and "augment" in self.free and kind.augments:
            trace = replace(fitted, settings=settings)._trace(trained, size)
            settings = replace(settings, augment=choose_augment(self.budget, trace, settings))
        if getattr(settings, "base_precision", "") == AUTO:
            # A writer's whole pass would have to be in bf16, wherever it is loaded later.
            halves = uses_bf16(settings.precision, device) and not self.features
            halves = halves and self.target != "text"
            settings = settings.updated({"base_precision": "bf16" if halves else "fp32"})
            trained = replace(fitted, settings=settings).trainable(backbone) if halves else trained
        if self.target == "text" and getattr(settings, "base_precision", "") == "bf16":
            if settings.precision == "fp32":
                raise InvalidValueError("base_precision=bf16 needs precision bf16 or auto")
            settings = replace(settings, precision="bf16")
        if fit := RECIPES[self.recipe].fit:
            settings = fit(settings, self.budget, trained.module)
        return replace(fitted, settings=settings, free=()), backbone

    def trainable(self, backbone: Backbone) -> Backbone:
        """As the recipe alters it."""
        if not (alter := RECIPES[self.recipe].alter):
            return backbone
        return replace(backbone, module=alter(backbone.module, self.settings, self.kind(backbone)))

    def build(self, backbone: Backbone, size: Size, device: torch.device) -> Engine:
        # It moves first, so that an altered copy shares its weights and leaves none on the host.
        move(backbone.module, device)
        recipe, target, backbone = (
            RECIPES[self.recipe],
            TARGET_KINDS[self.target](backbone),
            self.trainable(backbone),
        )
        trace = self._trace(backbone, size)
        if self.freeze_depth is not None:
            check_integer("freeze_depth", self.freeze_depth, 0, len(trace.blocks))
        if trace.unpriced:
            warnings.warn(
                f"these operators have no price, and go unbilled: {', '.join(trace.unpriced)}",
                stacklevel=2,
            )
        keep_freed_memory()
        rng, module = np.random.default_rng(self.seed), backbone.module
        module.to(device, memory_format=backbone.layout)  # type: ignore[call-overload]
        backbone = replace(backbone, rounds_features=self.layout < 2)
        inputs = self.kind(backbone)(backbone, trace.input_shape, device)
        is_table = inputs.dtype == torch.float64 and isinstance(module, nn.Identity)
        parts = self._parts(Model(module, trace, rng, target.classifies, is_table))
        head = target.head(parts.head, parts.head_width or trace.feature_width)
        network = Network(module, head, trace, inputs, uses_bf16(self.settings.precision, device))
        memory, depth = parts.memory_for(inputs, target), self.freeze_depth
        cap = self.budget.memory if isinstance(self.budget.memory, int) else AUTO_SAMPLE_NBYTES
        fixed, trained = weight_nbytes(module)
        batch = max(trace.rows, parts.stream_rows) * memory.recent.sample_nbytes(trace.input_shape)
        spare = max(0, cap - (fixed + 4 * trained + batch) * (cap == self.budget.memory))
        limits = depth if recipe.freezes else None, spare, self.layout > 1
        return Engine(Rig(parts, Weights(network), memory, target, rng, *limits), self.budget)

    def _parts(self, model: Model) -> Parts:
        settings = self.settings
        parts = RECIPES[self.recipe].parts(model, settings)
        needs_classes = parts.objective or parts.screening or not parts.rates.adam
        if not model.classifies and (needs_classes or not RECIPES[self.recipe].freezes):
            wish = "to write" if self.target == "text" else "numbers"
            raise InvalidValueError(
                f"{self.recipe} has a loss for classes, so it cannot learn {wish}"
            )
        if isinstance(settings, StepSettings) and self.target != "text":
            return watched(parts, settings.watching, settings.drift)
        return parts

    def _choose_network(self, size: Size) -> str:
        if not self.features:
            return choose_network(self.budget, size)
        steps = isinstance(self.settings, StepSettings)
        return choose_mlp(self.budget, size[0]) if steps else LINEAR

    def _best_for_pretrained(self, backbone: Backbone, size: Size) -> Self:
        closed_form = replace(self, may_adapt=False)
        kept = {"precision": self.settings.precision, "drift": vars(self.settings)["drift"]}
        settings = RECIPES[ADAPTER_DEFAULT].settings.updated(WATCHFUL | kept)
        adapting = replace(closed_form, recipe=ADAPTER_DEFAULT, settings=settings)
        try:
            trained = adapting.trainable(backbone)
            trace = adapting._trace(trained, size)
        except NothingToAdaptError:
            return closed_form
        pays = trace.blocks and pays_for_adapters(self.budget, trace, trained.module)
        return adapting if pays else closed_form

    def _trace(self, backbone: Backbone, size: Size) -> Trace:
        rows = getattr(self.settings, "batch_size", AUTO)
        rows = rows if isinstance(rows, int) else _TRACE_ROWS
        tracer = self.kind(backbone).trace
        if self.backbone is None:
            return tracer(backbone, size, rows)
        # An `hf:` name may be a folder, whose contents can change.
        config = backbone.description and backbone.description["config"]
        alter = RECIPES[self.recipe].alter
        altered = alter and (alter, self.target, self.settings)
        if (key := (self.backbone, config, altered, size, rows)) not in _traces_by_name:
            _traces_by_name[key] = tracer(backbone, size, rows)
        return _traces_by_name[key]

    def as_data(self) -> dict[str, Any]:
        return vars(self) | {"budget": as_arguments(self.budget), "settings": asdict(self.settings)}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        usual = RECIPES[data["recipe"]].settings
        now = vars(usual)
        lacked = {name: type(now[name])(old) for name, old in _ONCE_FIXED.items() if name in now}
        settings = usual.updated(lacked | data["settings"])
        data = {"layout": 1} | data
        return replace(cls(**data), budget=Budget(**data["budget"]), settings=settings)
