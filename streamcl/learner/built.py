"""A learner as far as it has been built. Its engine comes once the input's size is known."""

import warnings
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from streamcl.core.host import own_modes
from streamcl.engine.loop import Engine
from streamcl.learner.blueprint import Blueprint
from streamcl.networks.catalog import Backbone
from streamcl.recipes.registry import RECIPES
from streamcl.samples.features import holds_plain_values, read_features
from streamcl.samples.frames import from_row
from streamcl.samples.images import Images
from streamcl.samples.kind import InputKind, TargetKind
from streamcl.samples.registry import TARGET_KINDS, kind_of
from streamcl.samples.vectors import Dicts, Vectors


@dataclass(frozen=True)
class Built:
    blueprint: Blueprint
    backbone: Backbone
    device: torch.device
    engine: Engine | None = None
    #: The settings and arguments that the user gave, and has not been warned of.
    given: tuple[str, ...] = ()

    @cached_property
    def kinds(self) -> tuple[type[InputKind], ...]:
        """What it takes. Among several, the first sample decides."""
        blueprint, backbone = self.blueprint, self.backbone
        if blueprint.features or blueprint.max_features or backbone.takes_features:
            return Vectors, Dicts
        if not self.engine and blueprint.may_take_features(backbone):
            return Images, Vectors, Dicts
        return (blueprint.kind(backbone),)

    @cached_property
    def target(self) -> TargetKind:
        """For reading. The engine has its own, which keeps any state."""
        return TARGET_KINDS[self.blueprint.target](self.backbone)

    def read(self, x: object) -> tuple[type[InputKind], np.ndarray, bool]:
        """Its kind, its values, and whether they were cut. The caller may reuse its buffer."""
        if type(x) is dict and self.kinds[-1] is Dicts:
            return Dicts, self._read_dict(x), False
        x = from_row(x, of_text=bool(self.backbone.reader))
        kind = kind_of(x, self.kinds)
        values, cut = kind.read(x, self.backbone)
        return kind, values.copy(), cut

    def _read_dict(self, x: dict[Any, Any]) -> np.ndarray:
        """A dict that was just predicted on is not encoded again, to be learned."""
        last = self._last_dict
        if last and holds_plain_values(x) and x == last[0]:
            return last[1]
        entries = read_features(x)
        last[:] = (dict(x), entries) if holds_plain_values(x) else ()
        return entries

    @cached_property
    def _last_dict(self) -> list[Any]:
        return []

    @own_modes()
    def settled(self, kind: type[InputKind], first: np.ndarray) -> Self:
        """With an engine for this first input."""
        size = kind.size_for(first, self.blueprint.max_features)
        blueprint = replace(self.blueprint, features=kind.variant)
        blueprint, backbone = blueprint.fitted(self.backbone, size, self.device)
        engine = blueprint.build(backbone, size, self.device)
        return replace(self, blueprint=blueprint, backbone=backbone, engine=engine).warned(engine)

    def warned(self, engine: Engine | None) -> Self:
        """Name what was given and is not read. Refusing it would break released programs."""
        reasons = {} if self.blueprint.may_adapt else self._unread(engine)
        for name in filter(reasons.__contains__, self.given):
            message = f"{name} has no effect on {self.blueprint.recipe}, since {reasons[name]}"
            warnings.warn(message, stacklevel=4)
        return replace(self, given=tuple(name for name in self.given if name not in reasons))

    def _unread(self, engine: Engine | None) -> dict[str, str]:
        recipe, settings = RECIPES[self.blueprint.recipe], self.blueprint.settings
        reasons = dict(recipe.unread(settings) if recipe.unread else {})
        reasons |= engine.parts.unread if engine else {}
        if not recipe.freezes:
            reasons["freeze_depth"] = "it freezes no blocks by depth"
        if getattr(settings, "weight_average", None) == 0:
            reasons["average_span"] = "weight_average is 0"
        if not any(kind.augments for kind in self.kinds):
            reasons["augment"] = "only images are augmented"
        if not any(kind.compresses for kind in self.kinds):
            reasons["compression"] = "only images are compressed"
            if getattr(settings, "storage", "raw") != "raw":
                reasons["storage"] = reasons["compression"]
        elif getattr(settings, "storage", None) == "raw":
            reasons["compression"] = "storage is raw"
        if self.blueprint.features == Vectors.variant:
            reasons["max_features"] = "a vector's length is its width"
        if self.target.writes:
            reasons |= dict.fromkeys(("watching", "drift", "readout"), "it writes its answers")
            reasons["head_rate"] = "a learner that writes has no head"
            if engine and not engine.inputs.fields:
                reasons["max_images"] = "its backbone takes no images"
        else:
            writing = ("answer_tokens", "max_images", "recompute")
            own = [
                field
                for field in fields(settings)
                if field.name in writing and not field.metadata["part"]
            ]
            reasons |= {field.name: "its target is not text" for field in own}
        return reasons
