"""`Bins.inputs` and `BinnedLinear`. A column's bins lie together, and share its gain.

In a batch, the weights are summed up to each edge. A row then needs only the sums round its value.
"""

import math

from streamcl.compiled.kernels.numerics import padded
from streamcl.compiled.native import (
    LANES,
    Lanes,
    Pointer,
    State,
    filled,
    lane_sum,
    load,
    load_first,
    multiply_add,
    store,
    store_first,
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


def examine_bins(s: State, row: Pointer, out: Pointer) -> None:
    """Their part of one sample's first layer, by the weight average."""
    ramps, means, start = s.ramps, s.edges + 2 * s.pool_bins, 0
    while start < s.bins:
        end, value = _end_of_column(s, start), row[s.owners[start]]
        place, gain = 0.0, 0.0
        if value == value:
            place, gain = _place(s, start, end, value), _gain(s.averages[GAIN][s.owners[start]])
        for i in range(start, end):
            ramps[i] = gain * (min(max(place - (i - start), 0.0), 1.0) - means[i])
        start = end
    hidden, bins = s.hidden, s.bins
    for unit in range(0, hidden, 4 * LANES):  # No addition then waits for the last one.
        weights, left = s.averages[BIN_WEIGHT] + unit, hidden - unit
        a = b = c = d = filled(out, 0)
        for i in range(bins):
            own, ramp = weights + i * hidden, ramps[i]
            a = multiply_add(ramp, load_first(own, left), a)
            b = multiply_add(ramp, load_first(own + LANES, left - LANES), b)
            c = multiply_add(ramp, load_first(own + 2 * LANES, left - 2 * LANES), c)
            d = multiply_add(ramp, load_first(own + 3 * LANES, left - 3 * LANES), d)
        for part, lanes in ((0, a), (1, b), (2, c), (3, d)):
            store_first(out + (unit + part * LANES), lanes, left - part * LANES)


def _sum_up(s: State, start: int, end: int) -> None:
    """`edge_sums` gets the layer's outputs at each of a column's edges, before its gain."""
    hidden, width, means = s.hidden, padded(s.hidden), s.edges + 2 * s.pool_bins
    for unit in range(0, hidden, LANES):
        weights, sums = s.weights[BIN_WEIGHT] + unit, s.edge_sums + unit
        found = filled(sums, 0)
        for i in range(start, end):
            found = multiply_add(-means[i], load_first(weights + i * hidden, hidden - unit), found)
        store(sums, found)
        for i in range(start, end):
            found += load_first(weights + i * hidden, hidden - unit)
            store(sums + (i - start + 1) * width, found)


def _between(sums: Pointer, width: int, share: float) -> Lanes:
    low = load(sums)
    return multiply_add(share, load(sums + width) - low, low)


def forward_bins(s: State, by_sample: Pointer) -> None:
    """For the drawn slots. `ramps` keeps each value's place, or -1 for a missing one."""
    width, length, start = padded(s.hidden), s.width + 2 * s.slot_tokens, 0
    fill(by_sample, s.lanes * width, 0.0)
    while start < s.bins:
        end, column, places = _end_of_column(s, start), s.owners[start], s.ramps + start * s.rows
        for row in range(s.rows):
            value = s.stored[s.slots[row] * length + column]
            places[row] = _place(s, start, end, value) if value == value else -1
        _sum_up(s, start, end)
        gain = _gain(s.weights[GAIN][column])
        for row in range(s.rows):
            below, out = min(int(places[row]), end - start - 1), by_sample + row * width
            for unit in range(0, width if places[row] >= 0 else 0, LANES):
                found = _between(s.edge_sums + (below * width + unit), width, places[row] - below)
                store(out + unit, multiply_add(gain, found, load(out + unit)))
        start = end


def differentiate_bins(
    s: State, by_sample: Pointer, at_weights: Pointer, at_gains: Pointer
) -> None:
    """From the gradient at the layer's outputs."""
    width, means, sums, start = padded(s.hidden), s.edges + 2 * s.pool_bins, s.edge_sums, 0
    fill(at_gains, s.used, 0.0)
    while start < s.bins:
        end, column, places = _end_of_column(s, start), s.owners[start], s.ramps + start * s.rows
        gain, count = _gain(s.weights[GAIN][column]), end - start
        slope = GAIN_SPEED * (gain - MIN_GAIN) * (MAX_GAIN - gain) / (MAX_GAIN - MIN_GAIN)
        at_gains[column] = slope * _at_gain(s, start, end, by_sample)
        fill(sums, (count + 1) * width, 0.0)
        for row in range(s.rows):
            below = min(int(places[row]), count - 1)
            for unit in range(0, width if places[row] >= 0 else 0, LANES):
                low, above = sums + (below * width + unit), load(by_sample + (row * width + unit))
                upper = (places[row] - below) * above
                store(low, load(low) + above - upper)
                store(low + width, load(low + width) + upper)
        for unit in range(0, width, LANES):
            whole = filled(sums, 0)
            for i in range(count, -1, -1):
                whole += load(sums + (i * width + unit))
                store(sums + (i * width + unit), whole)
            for i in range(start, end):
                found = multiply_add(
                    -means[i], whole, load(sums + ((i - start + 1) * width + unit))
                )
                store(at_weights + (i * width + unit), gain * found)
        start = end


def _at_gain(s: State, start: int, end: int, by_sample: Pointer) -> float:
    """On the rows in their first replay."""
    width, places, found = padded(s.hidden), s.ramps + start * s.rows, filled(by_sample, 0)
    _sum_up(s, start, end)
    for row in range(s.rows):
        below = min(int(places[row]), end - start - 1)
        for unit in range(0, width if s.fresh[row] and places[row] >= 0 else 0, LANES):
            own = _between(s.edge_sums + (below * width + unit), width, places[row] - below)
            found = multiply_add(own, load(by_sample + (row * width + unit)), found)
    return lane_sum(found)
