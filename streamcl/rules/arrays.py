"""The arrays that rules work on, and their sums. The fused loop has wider forms of the sums."""

import math
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np

F64: TypeAlias = Annotated[Any, "float64"]
F32: TypeAlias = Annotated[Any, "float32"]
I64: TypeAlias = Annotated[Any, "int64"]
I32: TypeAlias = Annotated[Any, "int32"]
U32: TypeAlias = Annotated[Any, "uint32"]
#: Or truth values.
U8: TypeAlias = Annotated[Any, "uint8"]
Array: TypeAlias = Any
#: As `np.empty`: working memory, which carries nothing from one sample to the next.
Spare: TypeAlias = Callable[[int, Any], Array]
State = TypeVar("State")


def gathered(kind: type[State], part: object, **given: Any) -> State:
    """A rule's state. Whatever is not given is the part's attribute of that name."""
    names = kind._fields  # type: ignore[attr-defined]
    return kind(*[flat(given[name] if name in given else getattr(part, name)) for name in names])


def flat(value: Any) -> Any:
    is_shaped = type(value) is np.ndarray and value.ndim != 1
    return value.reshape(-1, copy=False) if is_shaped else value


def fill(values: Array, count: int, value: float) -> None:
    for i in range(count):
        values[i] = value


def clipped(value: float, low: float, high: float) -> float:
    """NaN stays NaN."""
    return low if value < low else high if value > high else value


def total(values: Array, count: int) -> float:
    found = 0.0
    for i in range(count):
        found += values[i]
    return found


def dot(left: Array, right: Array, count: int) -> float:
    a = b = c = d = 0.0  # No addition then waits for the last one.
    for i in range(0, count - 3, 4):
        a, b = a + left[i] * right[i], b + left[i + 1] * right[i + 1]
        c, d = c + left[i + 2] * right[i + 2], d + left[i + 3] * right[i + 3]
    for i in range(count & -4, count):
        a += left[i] * right[i]
    return a + b + c + d


def squared_distance(left: Array, right: Array, count: int) -> float:
    even = odd = 0.0
    for i in range(0, count - 1, 2):
        even, odd = even + (left[i] - right[i]) ** 2, odd + (left[i + 1] - right[i + 1]) ** 2
    return even + odd + ((left[count - 1] - right[count - 1]) ** 2 if count & 1 else 0.0)


def decayed(x: Any, most: float, halvings: int) -> Any:
    """exp(-x) for x from 0 to `most`, which is at most 2 to the power of `halvings`."""
    y = min(x, most) * (-1 / (1 << halvings))
    found = 1 + y * (1 + y * (1 / 2 + y * (1 / 6 + y * (1 / 24 + y * (1 / 120 + y * (1 / 720))))))
    for _ in range(halvings):
        found = found * found
    return found


def highest(values: Array, count: int) -> int:
    best = 0
    for i in range(1, count):
        if values[i] > values[best]:
            best = i
    return best


def softmax(logits: Array, count: int) -> None:
    """In place."""
    top, whole = logits[highest(logits, count)], 0.0
    for i in range(count):
        logits[i] = math.exp(logits[i] - top)
        whole += logits[i]
    for i in range(count):
        logits[i] /= whole


def bit_length(number: int) -> int:
    bits = 0
    while number >> bits:
        bits += 1
    return bits
