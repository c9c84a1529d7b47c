"""Sums, products and random numbers."""

import math

from streamcl.compiled.kernels.compiler import jit
from streamcl.compiled.kernels.native import (
    LANES,
    Lanes,
    Pointer,
    State,
    at_most,
    filled,
    float_from,
    integer_from,
    lane_sum,
    load,
    multiply_add,
    store,
)


@jit
def padded(count: int) -> int:
    return (count + LANES - 1) & -LANES


@jit
def fill(values: Pointer, count: int, value: float) -> None:
    for i in range(count):
        values[i] = value


@jit
def clipped(value: float, low: float, high: float) -> float:
    """NaN stays NaN."""
    return low if value < low else high if value > high else value


@jit
def total(values: Pointer, count: int) -> float:
    lanes, whole = filled(values, 0), count & -LANES
    for i in range(0, whole, LANES):
        lanes += load(values + i)
    found = lane_sum(lanes)
    for i in range(whole, count):
        found += values[i]
    return found


@jit
def dot(left: Pointer, right: Pointer, count: int) -> float:
    lanes, whole = filled(left, 0), count & -LANES
    for i in range(0, whole, LANES):
        lanes = multiply_add(load(left + i), load(right + i), lanes)
    found = lane_sum(lanes)
    for i in range(whole, count):
        found += left[i] * right[i]
    return found


@jit
def product(
    out: Pointer, left: Pointer, steps: tuple[int, int], right: Pointer, shape: tuple[int, int, int]
) -> None:
    """`shape` is rows, inner and padded columns. `steps` are `left`'s along the first two."""
    (rows, inner, columns), (down, across) = shape, steps
    for a in range(0, rows, 4):
        b, c, d = min(a + 1, rows - 1), min(a + 2, rows - 1), min(a + 3, rows - 1)
        for column in range(0, columns, LANES):
            first = second = third = fourth = filled(out, 0)
            for k in range(inner):
                lanes, terms = load(right + (k * columns + column)), left + k * across
                first = multiply_add(terms[a * down], lanes, first)
                second = multiply_add(terms[b * down], lanes, second)
                third = multiply_add(terms[c * down], lanes, third)
                fourth = multiply_add(terms[d * down], lanes, fourth)
            store(out + (a * columns + column), first)
            store(out + (b * columns + column), second)
            store(out + (c * columns + column), third)
            store(out + (d * columns + column), fourth)


@jit
def decayed(x: Lanes, most: float, halvings: int) -> Lanes:
    """exp(-x) for x from 0 to `most`, which is at most 2 to the power of `halvings`."""
    y = at_most(x, most) * (-1 / (1 << halvings))
    found = 1 + y * (1 + y * (1 / 2 + y * (1 / 6 + y * (1 / 24 + y * (1 / 120 + y * (1 / 720))))))
    for _ in range(halvings):
        found = found * found
    return found


@jit
def highest(values: Pointer, count: int) -> int:
    best = 0
    for i in range(1, count):
        if values[i] > values[best]:
            best = i
    return best


@jit
def softmax(logits: Pointer, count: int) -> None:
    """In place."""
    top, whole = logits[highest(logits, count)], 0.0
    for i in range(count):
        logits[i] = math.exp(logits[i] - top)
        whole += logits[i]
    for i in range(count):
        logits[i] /= whole


@jit
def up_to(s: State, last: int) -> int:
    """`Generator.integers(last + 1)`, by numpy's own code."""
    return integer_from(s.bounded, (s.generator, 0, last, 0, 0))


@jit
def uniform(s: State) -> float:
    return float_from(s.uniform, (s.generator,))
