"""A method's adjustable settings. docs/methods.md says what each one does."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np

from streamcl.adapters.layers import Form
from streamcl.adapters.lbcl import INJECTIONS
from streamcl.adapters.treelora import ARMS
from streamcl.core.errors import check_choice, check_integer, check_number, check_positive
from streamcl.core.runtime import PRECISIONS
from streamcl.engine.augment import AUGMENTS
from streamcl.engine.segments import SEGMENTS
from streamcl.growth.placement import PLACEMENTS
from streamcl.growth.plan import PATH_RULES, GrowthRules
from streamcl.growth.search import SAMPLINGS
from streamcl.memory.admission import ADMISSIONS
from streamcl.memory.sar import FREQUENCIES

MAX_RANDOM_FEATURES = 20_000
MAX_RANK = 256
MAX_KEPT_SEGMENTS = 256
MAX_TREE_DEPTH = 8
MAX_VALIDATION_SAMPLES = 1024


def _check_count_or_auto(name: str, value: object, most: float = math.inf) -> None:
    if value != "auto":
        check_integer(name, value, 2, most)


def _check_layers(name: str, value: object) -> None:
    if not (isinstance(value, str) and value.strip(", ")):
        raise TypeError(f"{name} must be attention, all, or names with commas: {value!r:.80}")


def _check_share(name: str, value: Any) -> None:
    check_number(name, value, 0)
    if value >= 1:
        raise ValueError(f"{name} must be below 1, or 0 for none: {value!r}")


def _check_switch(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be true or false, not {value!r:.80}")


def _check_like(default: object, name: str, value: object) -> None:
    """For a plugin's own setting."""
    if type(value) is not type(default) and {type(value), type(default)} != {int, float}:
        raise TypeError(f"{name} must be like its default, {default!r}, not {value!r:.80}")


def _is_ours(settings: object, name: str) -> bool:
    return any(
        kind.__module__ == __name__ and name in vars(kind) for kind in type(settings).__mro__
    )


_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "precision": partial(check_choice, choices=PRECISIONS),
    "shrinkage": partial(check_number, least=1e-6),
    "random_features": partial(check_integer, least=0, most=MAX_RANDOM_FEATURES),
    "batch_size": _check_count_or_auto,
    "learning_rate": check_positive,
    "muon_rate": partial(check_number, least=0),
    "augment": partial(check_choice, choices=AUGMENTS),
    "cuda_graphs": _check_switch,
    "epochs": check_positive,
    "weight_average": _check_share,
    "average_span": check_positive,
    "segment_samples": partial(check_integer, least=1),
    "admission": partial(check_choice, choices=ADMISSIONS),
    "frequency": partial(check_choice, choices=FREQUENCIES),
    "temperature": check_positive,
    "similarity_groups": partial(check_integer, least=0),
    "logit_weight": partial(check_number, least=0),
    "label_weight": partial(check_number, least=0),
    "candidates": partial(check_integer, least=2),
    "trial_rate": check_positive,
    "freshness": partial(check_number, least=0),
    "smoothing": _check_share,
    "layers": _check_layers,
    "rank": partial(check_integer, least=1, most=MAX_RANK),
    "alpha": check_positive,
    "head_rate": check_positive,
    "segments": partial(check_choice, choices=SEGMENTS),
    "replay": partial(check_choice, choices=("none", "uniform", "fresh", "sar")),
    "freezing": _check_switch,
    "kept_segments": partial(_check_count_or_auto, most=MAX_KEPT_SEGMENTS),
    "penalty": partial(check_number, least=0),
    "injection": partial(check_choice, choices=INJECTIONS),
    "projection": _check_switch,
    "seed_samples": partial(check_integer, least=1),
    "tree_depth": partial(check_integer, least=0, most=MAX_TREE_DEPTH),
    "arm": partial(check_choice, choices=ARMS),
    "placement": partial(check_choice, choices=PLACEMENTS),
    "path": partial(check_choice, choices=PATH_RULES),
    "sampling": partial(check_choice, choices=SAMPLINGS),
    "prompts": _check_switch,
    "buffer": partial(check_integer, least=2),
    "validation_samples": partial(check_integer, least=1, most=MAX_VALIDATION_SAMPLES),
    "search_samples": partial(check_integer, least=1),
    "tolerance": _check_share,
}


@dataclass(frozen=True)
class Settings:
    precision: str = "auto"

    def __post_init__(self) -> None:
        for field in fields(self):
            check = (
                _CHECKS[field.name]
                if _is_ours(self, field.name)
                else partial(_check_like, field.default)
            )
            check(field.name, getattr(self, field.name))

    def updated(self, changes: Mapping[str, Any]) -> Self:
        if not isinstance(changes, Mapping):
            raise TypeError(f"settings must be a dict of names and values, not {changes!r:.80}")
        for name in changes:
            check_choice("setting", name, [field.name for field in fields(self)])
        # Values from a numpy grid must become plain numbers, or no checkpoint could hold them.
        plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in changes.items()}
        return replace(self, **plain)


@dataclass(frozen=True)
class ShrinkageSettings(Settings):
    shrinkage: float = 1.0


@dataclass(frozen=True)
class RidgeSettings(ShrinkageSettings):
    random_features: int = 0


@dataclass(frozen=True)
class StepSettings(Settings):
    batch_size: int | Literal["auto"] = 16
    learning_rate: float = 1e-3
    muon_rate: float = 0.0
    augment: str = "shift-flip"
    cuda_graphs: bool = True


@dataclass(frozen=True)
class RefitSettings(StepSettings):
    epochs: float = 5


@dataclass(frozen=True)
class AverageSettings(StepSettings):
    weight_average: float = 0.97
    average_span: float = 1.0


@dataclass(frozen=True)
class SegmentSettings(AverageSettings):
    segment_samples: int = 5000


@dataclass(frozen=True)
class ReplaySettings(AverageSettings):
    admission: str = "balanced"


@dataclass(frozen=True)
class SarSettings(ReplaySettings):
    frequency: str = "stratified"
    temperature: float = 1.0
    similarity_groups: int = 128


@dataclass(frozen=True)
class DarkSettings(ReplaySettings):
    logit_weight: float = 0.1
    label_weight: float = 1.0


@dataclass(frozen=True)
class TrialSettings(ReplaySettings):
    candidates: int = 50
    trial_rate: float = 0.05


@dataclass(frozen=True)
class DefaultSettings(ReplaySettings):
    batch_size: int | Literal["auto"] = "auto"
    learning_rate: float = 3e-3
    muon_rate: float = 0.03
    weight_average: float = 0.995
    average_span: float = 0.2
    admission: str = "balanced-fresh"
    freshness: float = 0.5
    smoothing: float = 0.1


@dataclass(frozen=True)
class AdapterSettings(SarSettings):
    learning_rate: float = 5e-4
    weight_average: float = 0.0
    layers: str = "attention"
    rank: int = 8
    alpha: float = 16.0
    head_rate: float = 3e-3
    segments: str = "length"
    segment_samples: int = 500
    replay: str = "none"
    freshness: float = 0.5
    freezing: bool = False

    @property
    def form(self) -> Form:
        return Form(self.layers, self.rank, self.alpha / self.rank)


@dataclass(frozen=True)
class KeepingSettings(AdapterSettings):
    kept_segments: int | Literal["auto"] = 8
    penalty: float = 0.5


@dataclass(frozen=True)
class TripletSettings(KeepingSettings):
    penalty: float = 0.1
    injection: str = "vectors"
    projection: bool = True
    seed_samples: int = 8

    @property
    def form(self) -> Form:
        return replace(super().form, singular_values=True)


@dataclass(frozen=True)
class TreeSettings(KeepingSettings):
    kept_segments: int | Literal["auto"] = "auto"
    penalty: float = 1.0
    tree_depth: int = 5
    arm: str = "search"


@dataclass(frozen=True)
class GrowthSettings(Settings):
    batch_size: int = 16
    learning_rate: float = 1e-3
    head_rate: float = 3e-3
    augment: str = "shift"
    freshness: float = 0.5
    rank: int = 8
    alpha: float = 16.0
    segments: str = "length"
    segment_samples: int = 1000
    placement: str = "projection"
    path: str = "search"
    sampling: str = "prior"
    prompts: bool = False
    buffer: int = 512
    validation_samples: int = 32
    search_samples: int = 130
    tolerance: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("batch_size", self.batch_size, 2)
        check_integer(f"with a batch of {self.batch_size}, buffer", self.buffer, self.batch_size)

    @property
    def form(self) -> Form:
        return Form(self.placement, self.rank, self.alpha / self.rank)

    @property
    def rules(self) -> GrowthRules:
        return GrowthRules(**{rule.name: getattr(self, rule.name) for rule in fields(GrowthRules)})
