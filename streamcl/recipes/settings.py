"""The settings that many methods share. docs/reference/settings.md says what each one does."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np

from streamcl.core.devices import PRECISIONS
from streamcl.core.errors import (
    InvalidTypeError,
    InvalidValueError,
    check_choice,
    check_integer,
    check_number,
    check_positive,
)
from streamcl.engine.augment import AUGMENTS
from streamcl.memory.admission import ADMISSIONS


def setting(default: Any, check: Callable[..., object], part: str = "", **limits: Any) -> Any:
    """A field with its check. `part` names the one part that reads it, where there is one."""
    return field(default=default, metadata={"check": partial(check, **limits), "part": part})


def check_count_or_auto(name: str, value: object, most: float = math.inf) -> None:
    if value != "auto":
        check_integer(name, value, 2, most)


def check_share(name: str, value: Any) -> None:
    check_number(name, value, 0)
    if value >= 1:
        raise InvalidValueError(f"{name} must be below 1, or 0 for none: {value!r}")


def check_switch(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise InvalidTypeError(f"{name} must be true or false, not {value!r:.80}")


@dataclass(frozen=True)
class Settings:
    precision: str = setting("auto", check_choice, choices=PRECISIONS)

    def __post_init__(self) -> None:
        for own in fields(self):
            own.metadata["check"](own.name, getattr(self, own.name))

    def updated(self, changes: Mapping[str, Any]) -> Self:
        if not isinstance(changes, Mapping):
            raise InvalidTypeError(
                f"settings must be a dict of names and values, not {changes!r:.80}"
            )
        for name in changes:
            check_choice("setting", name, [field.name for field in fields(self)])
        # Values from a numpy grid must become plain numbers, or no checkpoint could hold them.
        plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in changes.items()}
        return replace(self, **plain)


@dataclass(frozen=True)
class StepSettings(Settings):
    batch_size: int | Literal["auto"] = setting(16, check_count_or_auto)
    learning_rate: float = setting(1e-3, check_positive)
    muon_rate: float = setting(0.0, check_number, least=0)
    augment: str = setting("shift-flip", check_choice, choices=AUGMENTS)
    cuda_graphs: bool = setting(True, check_switch)
    watching: float = setting(0.0, check_share)
    drift: bool = setting(False, check_switch)


@dataclass(frozen=True)
class AverageSettings(StepSettings):
    weight_average: float = setting(0.97, check_share)
    average_span: float = setting(1.0, check_positive)


@dataclass(frozen=True)
class StorageSettings(Settings):
    storage: str = setting("raw", check_choice, choices=("auto", "raw", "compressed"))
    compression: float = setting(8.0, check_number, least=3)

    @property
    def most_compression(self) -> float:
        return 0 if self.storage == "raw" else self.compression


@dataclass(frozen=True)
class ReplaySettings(StorageSettings, AverageSettings):
    admission: str = setting("balanced", check_choice, choices=ADMISSIONS)
