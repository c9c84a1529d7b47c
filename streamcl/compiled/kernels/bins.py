"""`Bins.inputs` and `BinnedLinear`. A column's bins lie together, and share its gain."""

import math

import numpy as np

from streamcl.compiled.kernels.numerics import dot, padded
from streamcl.compiled.native import (
    LANES,
    Pointer,
    State,
    load,
    load_first,
    multiply_add,
    store,
)
from streamcl.networks.binned import FIRST_GAIN_LOGIT, GAIN_SPEED, MAX_GAIN, MIN_GAIN
from streamcl.rules.arrays import clipped, fill

#: Their places among the tensors.
BIN_WEIGHT, GAIN = 10, 11


def _gain(weight: float) -> float:
    return MIN_GAIN + (MAX_GAIN - MIN_GAIN) / (
        1 + math.exp(-FIRST_GAIN_LOGIT - GAIN_SPEED * weight)
    )


def _end_of_column(s: State, start: int) -> int:
    owners, bins, end = s.owners, s.bins, start + 1
    while end < bins and owners[end] == owners[start]:
        end += 1
    return end


def _place(s: State, start: int, end: int, value: float) -> float:
    """Among these bins, from 0 to their number."""
    lows, highs, below = s.edges + start, s.edges + (s.pool_bins + start), 0
    for i in range(end - start - 1):
        below += highs[i] <= value
    return below + clipped((value - lows[below]) / (highs[below] - lows[below]), 0.0, 1.0)


def add_bins(s: State, row: Pointer, out: Pointer) -> None:
    """To one sample's first layer, by the weight average. `out` is padded."""
    ramps, means, start = s.ramps, s.edges + 2 * s.pool_bins, 0
    while start < s.bins:
        end, value = _end_of_column(s, start), row[s.owners[start]]
        place, gain = 0.0, 0.0
        if value == value:
            place, gain = _place(s, start, end, value), _gain(s.averages[GAIN][s.owners[start]])
        for i in range(start, end):
            ramps[i] = gain * (min(max(place - (i - start), 0.0), 1.0) - means[i])
        start = end
    hidden = s.hidden
    for near in range(0, hidden, 2 * LANES):
        weights, left, far = s.averages[BIN_WEIGHT] + near, hidden - near, near + LANES
        a, b = load(out + near), load_first(out + far, left - LANES)
        for i in range(s.bins):
            a = multiply_add(ramps[i], load_first(weights + i * hidden, left), a)
            b = multiply_add(ramps[i], load_first(weights + (i * hidden + LANES), left - LANES), b)
        store(out + near, a)
        if left > LANES:
            store(out + far, b)


def fill_ramps(s: State) -> None:
    """For the drawn slots: a row for each bin, times its gain."""
    lanes, length, means = s.lanes, s.width + 2 * s.slot_tokens, s.edges + 2 * s.pool_bins
    places, gains, start = s.bin_places, s.bin_places + lanes, 0
    fill(places, 2 * lanes, 0.0)
    while start < s.bins:
        end, column = _end_of_column(s, start), s.owners[start]
        gain = _gain(s.weights[GAIN][column])
        for i in range(s.rows):
            value = s.stored[s.slots[i] * length + column]
            places[i], gains[i] = 0.0, 0.0
            if value == value:
                places[i], gains[i] = _place(s, start, end, value), gain
        for lane in range(0, lanes, LANES):
            place, factor = load(places + lane), load(gains + lane)
            for i in range(start, end):
                fallen = min(0 - min(place - (i - start), 1), 0)
                store(s.ramps + (i * lanes + lane), (0 - fallen - np.float32(means[i])) * factor)
        start = end


def differentiate_gains(s: State, by_sample: Pointer, out: Pointer) -> None:
    """From the gradient at the layer's outputs, on the rows in their first replay."""
    hidden, lanes, ramps, start = s.hidden, s.lanes, s.ramps, 0
    fill(out, s.used, 0.0)
    while start < s.bins:
        end, column, found = _end_of_column(s, start), s.owners[start], 0.0
        for row in range(s.rows):
            above = by_sample + row * padded(hidden)
            for i in range(start, end if s.fresh[row] else start):
                found += ramps[i * lanes + row] * dot(
                    s.weights[BIN_WEIGHT] + i * hidden, above, hidden
                )
        gain = _gain(s.weights[GAIN][column])
        slope = GAIN_SPEED * (gain - MIN_GAIN) * (MAX_GAIN - gain) / (MAX_GAIN - MIN_GAIN)
        out[column], start = found * slope / gain, end
