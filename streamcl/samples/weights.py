"""A sample's weight as a user gives it."""

from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from streamcl.core.errors import InvalidTypeError, InvalidValueError, shown

#: A weight below the first counts as 0.
MIN_WEIGHT, MAX_WEIGHT = 1e-30, 1e15


def as_weight(weight: Any) -> float:
    """As float32 holds it, so that the one which is stored is the one which was counted."""
    if isinstance(weight, np.generic | np.ndarray | Tensor) and weight.ndim == 0:
        weight = weight.item()
    if weight is None:
        return 1.0
    if not isinstance(weight, Real | Decimal):
        raise InvalidTypeError(f"a weight must be a number, not {shown(weight)}")
    if weight != weight or not 0 <= weight <= MAX_WEIGHT:  # type: ignore[operator]
        raise InvalidValueError(
            f"a weight is a finite number from 0 to {MAX_WEIGHT:g}, not {shown(weight)}"
        )
    return float(np.float32(weight)) if weight >= MIN_WEIGHT else 0.0  # type: ignore[operator]


def as_weights(weights: list[Any]) -> np.ndarray:
    distinct = set(weights) if {int, float}.issuperset(map(type, weights)) else None
    read = as_weight if distinct is None else {w: as_weight(w) for w in distinct}.__getitem__
    return np.array(list(map(read, weights)), float)
