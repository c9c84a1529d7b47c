"""Everything that a learner was created with."""

import math
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import nn

from streamcl.budget.spec import Budget, as_arguments
from streamcl.core.errors import InvalidValueError, check_integer
from streamcl.core.state import State
from streamcl.networks.builtin import Size
from streamcl.networks.catalog import Backbone, is_pretrained, make_backbone
from streamcl.networks.generation.loading import GenerationOptions, make_language_model
from streamcl.networks.trace import Trace
from streamcl.recipes.recipe import Recipe
from streamcl.recipes.registry import RECIPES
from streamcl.recipes.settings import (
    AUTO,
    BatchSettings,
    MonitorSettings,
    PriorSettings,
    Problem,
    Settings,
)
from streamcl.samples.images import Images
from streamcl.samples.kind import InputKind
from streamcl.samples.prompts import Prompts
from streamcl.samples.records import Records
from streamcl.samples.registry import FEATURE_KINDS, TARGET_KINDS
from streamcl.samples.sparse import SparseDicts, Words
from streamcl.samples.target_kind import TargetKind
from streamcl.samples.texts import Texts
from streamcl.samples.vectors import Dicts

#: Stands for `auto` until the input's size is known.
UNCHOSEN = Backbone(nn.Identity(), (32, 32), channels_last=True)
#: Where no batch size is set; batch norm needs two rows.
_TRACE_ROWS = 2
_traces_by_name: dict[object, Trace] = {}


class Adapting(NamedTuple):
    rank: int
    #: The adapters' input: an image, or one window of a text.
    height: int
    width: int
    merges: bool


@dataclass(frozen=True)
class LearnerConfig:
    """Once resolved it holds no `auto` choice, so a checkpoint outlives a change of defaults."""

    recipe: str
    #: None for the user's own module.
    backbone: str | None
    budget: Budget
    image_size: int | None
    freeze_depth: int | None
    seed: int
    settings: Settings
    max_tokens: int | None = None
    max_features: int | None = None
    #: The `variant` of the first sample's kind, where it has one.
    features: str | None = None
    target: str = "class"
    horizon: int | None = None
    #: Whether the first sample may still exchange `auto` for a pretrained backbone.
    picks: bool = False
    text_fields: tuple[str, ...] = ()
    #: Whether a small first image is learned from scratch, where it might pick a backbone.
    small_from_scratch: bool = False
    #: Whether the backbone was picked for texts, so that later ones may exchange it.
    switches: bool = False
    #: For a recipe that `keeps_inputs`, where the backbone and the budget allow adapters.
    adapting: Adapting | None = None
    #: The pool of bins of an `mlp`, for a recipe that is `sparse`.
    bins: int = 0
    #: Whether an adapter may be merged into a copy of the weights. In a pool, none is.
    may_merge: bool = True
    #: Whether its encoder may run in int8. One whose features came from floats keeps to them.
    may_quantise: bool = True

    @property
    def method(self) -> Recipe:
        return RECIPES[self.recipe]

    @property
    def target_kind(self) -> type[TargetKind]:
        return TARGET_KINDS[self.target]

    @property
    def takes_a_horizon(self) -> bool:
        return self.method.correctable and (
            self.target_kind.classifies or self.target_kind.has_amounts
        )

    def require_watching(self, action: str) -> None:
        target, settings = self.target_kind, self.settings
        if target.generative or not isinstance(settings, MonitorSettings):
            subject = target.subject if target.generative else self.recipe
            raise InvalidValueError(f"{subject} cannot {action}")
        if not settings.watching:
            raise InvalidValueError(
                f"this {self.recipe} learner does not watch its stream, so it cannot {action}; "
                f"make one with the setting watching={settings.monitors_inline or 0.05}"
            )

    def with_horizon(self, horizon: object) -> Self:
        horizon = check_integer("horizon", horizon, 1, 2**31)
        if not self.takes_a_horizon:
            subject = self.target_kind.subject if self.method.correctable else self.recipe
            raise InvalidValueError(f"{subject} has no quick readers, and so takes no horizon")
        return replace(self, horizon=horizon)

    def with_first(self, kind: type[InputKind], first: np.ndarray) -> Self:
        """Once the first sample has shown its kind, and the bins that it would fill."""
        is_sparse = kind is Dicts and self.method.sparse
        variant = (SparseDicts if is_sparse else kind).variant
        return replace(self, features=variant, bins=self.bins_for(kind, first))

    def bins_for(self, kind: type[InputKind], values: np.ndarray) -> int:
        """With a horizon, the quick readers add the finest detail, and half as many do."""
        return self.method.sparse * kind.bins_for(values) // (2 if self.horizon else 1)

    def prior(self, backbone: Backbone) -> str | None:
        """None where the method has no such setting, or nothing reads it."""
        if not isinstance(settings := self.settings, PriorSettings):
            return None
        problem = Problem(self.input_kinds(backbone), self.target_kind, self.budget, backbone)
        return None if "prior" in settings.without_effect(problem) else settings.prior

    def make_backbone(self, source: Any, size: Size | None, saved: State | None = None) -> Backbone:
        """For a `saved` learner nothing is downloaded."""
        description = saved and saved.get("description")
        if self.target_kind.generative:
            given = vars(self) | vars(self.settings)
            chosen = GenerationOptions(
                **{own.name: given[own.name] for own in fields(GenerationOptions)}
            )
            return make_language_model(source, chosen, self.seed, description)
        if source == AUTO:
            return UNCHOSEN
        flops = (self.budget.flops_per_sample or math.inf) / max(1, len(self.text_fields))
        reading = self.max_tokens, flops if self.method.reads_whole and not saved else None
        backbone = make_backbone(
            source,
            size,
            self.seed,
            not saved,
            description,
            *reading,
            self.bins,
            self.method.is_frozen,
            saved.get("encoder") if saved else None,
        )
        if self.text_fields and not backbone.reader:
            raise InvalidValueError("text_fields needs a backbone of texts, or none")
        return replace(backbone, text_fields=self.text_fields)

    def input_kinds(self, backbone: Backbone) -> tuple[type[InputKind], ...]:
        """What it may take. Among several, the first sample decides."""
        if self.text_fields:
            return (Records,)
        if self.features == Words.variant:
            return (Words,)
        if self.features or self.max_features or backbone.takes_features:
            return FEATURE_KINDS
        if backbone.reader:
            return (Prompts if self.target_kind.generative else Texts,)
        is_open = self.backbone in (AUTO, None) and not self.image_size
        words = (Words,) if self.backbone == AUTO and (self.picks or self.method.sparse) else ()
        return (Images, *words, *FEATURE_KINDS) if is_open else (Images,)

    def input_kind(self, backbone: Backbone) -> type[InputKind]:
        """The likeliest, until a first sample says otherwise."""
        kinds: list[type[InputKind]] = [*self.input_kinds(backbone), SparseDicts]
        return next((kind for kind in kinds if kind.variant == self.features), kinds[0])

    def input_size(self, backbone: Backbone) -> Size | None:
        """Where no sample is needed to tell it. It refuses sizes that do not suit the backbone."""
        if backbone.reader and self.image_size and not self.target_kind.generative:
            raise InvalidValueError(
                f"{self.backbone} takes text, so give max_tokens and not image_size"
            )
        if self.max_tokens is not None and not backbone.reader:
            raise InvalidValueError("max_tokens is for text backbones, and this one takes none")
        if self.text_fields:
            return None
        may_take_features = backbone.takes_features or self.backbone in (AUTO, None)
        takes_features = backbone.takes_features or self.max_features
        if takes_features and (self.image_size or not may_take_features):
            raise InvalidValueError(
                "a learner of vectors or dicts has no image_size, and its backbone is auto, "
                "mlp:WIDTH, linear or your own module"
            )
        if backbone.reader:
            return backbone.native_size
        return (self.image_size, self.image_size) if self.image_size else None

    def with_token_limit(self, backbone: Backbone) -> Self:
        return replace(self, max_tokens=backbone.reader.max_tokens) if backbone.reader else self

    def shares_weights(self, device: torch.device) -> bool:
        """Whether its backbone's are held once in the process, and never change."""
        return self.method.is_frozen and is_pretrained(self.backbone or "") and device.type == "cpu"

    def trainable(self, backbone: Backbone) -> Backbone:
        """As the recipe alters it."""
        if not (alter := self.method.alter):
            return backbone
        module = alter(backbone.module, self.settings, self.input_kind(backbone))
        return replace(backbone, module=module)

    def trace(self, trainable: Backbone, size: Size, usual_rows: int = _TRACE_ROWS) -> Trace:
        rows = self.settings.batch_size if isinstance(self.settings, BatchSettings) else AUTO
        rows, tracer = usual_rows if rows == AUTO else int(rows), self.input_kind(trainable).trace
        # An `hf:` name may be a folder, whose contents can change.
        config = trainable.description and [
            trainable.description.get(part) for part in ("config", "pooling", "windows")
        ]
        trained = ((n, p.shape) for n, p in trainable.module.named_parameters() if p.requires_grad)
        altered = self.method.alter and (self.method.alter, self.target, self.settings, *trained)
        key = (
            self.backbone,
            repr(config),
            altered,
            size,
            rows,
            self.text_fields,
            self.max_tokens,
            self.bins,
        )
        trace = (self.backbone and _traces_by_name.get(key)) or tracer(trainable, size, rows)
        if self.backbone and not trace.exact:  # That would keep the model alive.
            _traces_by_name[key] = trace
        return trace.in_order(trainable.stored_order) if trainable.stored_order else trace

    def as_data(self) -> dict[str, Any]:
        plain = {"budget": as_arguments(self.budget), "settings": asdict(self.settings)}
        return vars(self) | plain

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        settings = RECIPES[data["recipe"]].settings.updated(data["settings"])
        config, budget = cls(**data), Budget(**data["budget"])
        adapting = config.adapting and Adapting(*config.adapting)
        config = replace(config, adapting=adapting, text_fields=tuple(config.text_fields))
        return replace(config, budget=budget, settings=settings)
