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
    load_first,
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
    lanes = filled(values, 0)
    for i in range(0, count, LANES):
        lanes += load_first(values + i, count - i)
    return lane_sum(lanes)


@jit
def dot(left: Pointer, right: Pointer, count: int) -> float:
    even, odd, paired = filled(left, 0), filled(left, 0), count & -2 * LANES
    for i in range(0, paired, 2 * LANES):
        even = multiply_add(load(left + i), load(right + i), even)
        odd = multiply_add(load(left + (i + LANES)), load(right + (i + LANES)), odd)
    for i in range(paired, count, LANES):
        even = multiply_add(load_first(left + i, count - i), load_first(right + i, count - i), even)
    return lane_sum(even + odd)


@jit
def product(
    out: Pointer, left: Pointer, steps: tuple[int, int], right: Pointer, shape: tuple[int, int, int]
) -> None:
    """`shape` is rows, inner and padded columns. `steps` are `left`'s along the first two."""
    (rows, inner, columns), (down, across) = shape, steps
    for a in range(0, rows, 4):
        b, c, d = min(a + 1, rows - 1), min(a + 2, rows - 1), min(a + 3, rows - 1)
        for near in range(0, columns, 2 * LANES):
            far = min(near + LANES, columns - LANES)  # An edge's block repeats a row or some lanes.
            a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = filled(out, 0)
            for k in range(inner):
                x, y = load(right + (k * columns + near)), load(right + (k * columns + far))
                terms = left + k * across
                a0, a1 = multiply_add(terms[a * down], x, a0), multiply_add(terms[a * down], y, a1)
                b0, b1 = multiply_add(terms[b * down], x, b0), multiply_add(terms[b * down], y, b1)
                c0, c1 = multiply_add(terms[c * down], x, c0), multiply_add(terms[c * down], y, c1)
                d0, d1 = multiply_add(terms[d * down], x, d0), multiply_add(terms[d * down], y, d1)
            for row, x, y in ((a, a0, a1), (b, b0, b1), (c, c0, c1), (d, d0, d1)):
                store(out + (row * columns + near), x)
                store(out + (row * columns + far), y)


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
