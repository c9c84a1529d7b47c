"""The settings of the parts that many methods share. docs/reference/settings.md describes them.

Each part has a small class, which also says when its settings have no effect. A method's settings
inherit from those of its parts, so the names that users type stay flat.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field, StrictBool, StrictInt

from streamcl.budget.spec import Budget
from streamcl.core.devices import PRECISIONS
from streamcl.core.errors import InvalidTypeError
from streamcl.core.validation import (
    Auto,
    Count,
    NonNegative,
    Number,
    Positive,
    Share,
    field_names,
    one_of,
    validated,
)
from streamcl.engine.augment import AUGMENTS
from streamcl.engine.components import Monitoring
from streamcl.engine.segments import SEGMENTS
from streamcl.memory.admission import ADMISSIONS
from streamcl.networks.catalog import Backbone
from streamcl.networks.low_rank import MAX_RANK
from streamcl.samples.kind import InputKind
from streamcl.samples.target_kind import TargetKind

AUTO: Auto = "auto"
#: By setting, the reason that it has no effect.
Reasons = dict[str, str]
TwoOrMore = Annotated[StrictInt, Field(ge=2)]


@dataclass(frozen=True)
class Problem:
    """What is known so far of what a learner will learn."""

    #: The kinds that its first sample may yet be.
    inputs: tuple[type[InputKind], ...]
    target: type[TargetKind]
    budget: Budget
    #: None until it has been loaded.
    backbone: Backbone | None = None


@dataclass(frozen=True)
class Settings:
    precision: Annotated[str, one_of(PRECISIONS)] = AUTO

    @property
    def keeps_a_memory(self) -> bool:
        return False

    def without_effect(self, problem: Problem) -> Reasons:
        """Each part adds its own to those of `super`."""
        return {}

    def updated(self, changes: Mapping[str, Any]) -> Self:
        if not isinstance(changes, Mapping):
            raise InvalidTypeError(
                f"settings must be a dict of names and values, not {changes!r:.80}"
            )
        # Values from a numpy grid must become plain numbers, or no checkpoint could hold them.
        plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in changes.items()}
        return validated(type(self), vars(self) | plain, "setting")


def all_of(part: type[Settings], reason: str) -> Reasons:
    """For a part that is absent."""
    return {name: reason for name in field_names(part) if name != "precision"}


@dataclass(frozen=True)
class AugmentSettings(Settings):
    augment: Annotated[str, one_of([*AUGMENTS, AUTO])] = "shift-flip"

    def without_effect(self, problem: Problem) -> Reasons:
        reasons = super().without_effect(problem)
        if self.augment not in ("none", AUTO) and not any(k.augments for k in problem.inputs):
            reasons["augment"] = "only images are augmented"
        return reasons


@dataclass(frozen=True)
class AugmentHeadSettings(AugmentSettings):
    augment_head: StrictBool = False

    def without_effect(self, problem: Problem) -> Reasons:
        reasons = super().without_effect(problem)
        if self.augment == "none" or not any(kind.augments for kind in problem.inputs):
            reasons["augment_head"] = "nothing is augmented"
        return reasons


@dataclass(frozen=True)
class BatchSettings(AugmentSettings):
    batch_size: TwoOrMore | Auto = 16


@dataclass(frozen=True)
class MonitorSettings(Settings):
    watching: Share | Auto = 0.0
    drift: StrictBool = False

    #: Whether the method's own work makes the predictions.
    monitors_inline: ClassVar[bool] = False

    def monitoring(self, target: type[TargetKind]) -> Monitoring | None:
        if target.generative or not self.watching:
            return None
        follows_drift = self.drift and self.keeps_a_memory and not target.index_field
        return Monitoring(float(self.watching), follows_drift, self.monitors_inline)

    def without_effect(self, problem: Problem) -> Reasons:
        reasons = super().without_effect(problem)
        if self.drift and not (self.watching and self.keeps_a_memory):
            reasons["drift"] = "it needs watching and a memory"
        if self.drift and problem.target.index_field:
            reasons["drift"] = "it needs one label a sample"
        if problem.target.generative:
            asked = (name for name in ("watching", "drift") if getattr(self, name))
            reasons |= dict.fromkeys(asked, "it generates its answers")
        return reasons


@dataclass(frozen=True)
class StepSettings(MonitorSettings, BatchSettings):
    learning_rate: Positive | Auto = 1e-3
    muon_rate: NonNegative | Auto = 0.0
    cuda_graphs: StrictBool = True


@dataclass(frozen=True)
class AverageSettings(AugmentHeadSettings, StepSettings):
    weight_average: Share = 0.97
    average_span: Positive = 1.0

    def without_effect(self, problem: Problem) -> Reasons:
        own = {} if self.weight_average else {"average_span": "weight_average is 0"}
        return super().without_effect(problem) | own


@dataclass(frozen=True)
class StorageSettings(Settings):
    storage: Annotated[str, one_of((AUTO, "raw", "compressed"))] = "raw"
    compression: Annotated[Number, Field(ge=3)] = 8.0

    @property
    def keeps_a_memory(self) -> bool:
        return True

    @property
    def max_compression(self) -> float:
        return 0 if self.storage == "raw" else self.compression

    def without_effect(self, problem: Problem) -> Reasons:
        reasons = super().without_effect(problem)
        if self.storage == "raw" or (self.storage == AUTO and problem.budget.memory is None):
            reasons["compression"] = "storage is raw"
        if not any(kind.compresses for kind in problem.inputs):
            names = ["compression", "storage"] if self.storage == "compressed" else ["compression"]
            reasons |= dict.fromkeys(names, "only images are compressed")
        return reasons


@dataclass(frozen=True)
class MemorySettings(StorageSettings):
    admission: Annotated[str, one_of(ADMISSIONS)] = "balanced"


@dataclass(frozen=True)
class ReplaySettings(MemorySettings, AverageSettings):
    pass


@dataclass(frozen=True)
class PriorSettings(Settings):
    """For a method whose logits are those of classes with equal shares."""

    prior: Annotated[str, one_of(("stream", "even"))] = "even"

    def without_effect(self, problem: Problem) -> Reasons:
        own = {} if problem.target.classifies else {"prior": "it has no classes"}
        return super().without_effect(problem) | own


@dataclass(frozen=True)
class FreshnessSettings(Settings):
    freshness: NonNegative = 0.5


@dataclass(frozen=True)
class SegmentSettings(Settings):
    segments: Annotated[str, one_of(SEGMENTS)] = "length"
    segment_samples: Count = 500


@dataclass(frozen=True)
class LowRankSettings(Settings):
    rank: Annotated[StrictInt, Field(ge=1, le=MAX_RANK)] = 8
    alpha: Positive = 16.0
    head_rate: Positive = 3e-3
