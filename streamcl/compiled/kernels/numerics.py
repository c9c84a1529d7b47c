"""Matrix products, and the fused loop's own forms of the rules' sums and random numbers."""

import numpy as np

from streamcl.compiled.native import (
    LANES,
    Pointer,
    State,
    drawn,
    filled,
    lane_sum,
    load,
    load_first,
    multiply_add,
    store,
)
from streamcl.rules import arrays, memory


def padded(count: int) -> int:
    return (count + LANES - 1) & -LANES


def total(values: Pointer, count: int) -> float:
    lanes = filled(values, 0)
    for i in range(0, count, LANES):
        lanes += load_first(values + i, count - i)
    return lane_sum(lanes)


def dot(left: Pointer, right: Pointer, count: int) -> float:
    even, odd, paired = filled(left, 0), filled(left, 0), count & -2 * LANES
    for i in range(0, paired, 2 * LANES):
        even = multiply_add(load(left + i), load(right + i), even)
        odd = multiply_add(load(left + (i + LANES)), load(right + (i + LANES)), odd)
    for i in range(paired, count, LANES):
        even = multiply_add(load_first(left + i, count - i), load_first(right + i, count - i), even)
    return lane_sum(even + odd)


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


def squared_distance(left: Pointer, right: Pointer, count: int) -> float:
    lanes = filled(left, 0)
    for i in range(0, count, LANES):
        gap = load_first(left + i, count - i) - load_first(right + i, count - i)
        lanes += gap * gap
    return lane_sum(lanes)


def up_to(s: State, last: int) -> int:
    """`Generator.integers(last + 1)` below 2**31, which is Lemire's method."""
    while last:
        scaled = (last + 1) * (drawn(s.next_uint32, s.generator, np.uint32) + 0)
        if scaled & 0xFFFFFFFF > last or scaled & 0xFFFFFFFF >= (0xFFFFFFFF - last) % (last + 1):
            return scaled >> 32
    return 0


def uniform(s: State) -> float:
    return drawn(s.next_double, s.generator, np.float64)


SUBSTITUTES = {
    arrays.total: total,
    arrays.dot: dot,
    arrays.squared_distance: squared_distance,
    memory.up_to: up_to,
    memory.uniform: uniform,
}
