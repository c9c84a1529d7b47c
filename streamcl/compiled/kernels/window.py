"""`Window`, and what both mixtures share."""

import math

import numpy as np

from streamcl.compiled.kernels.compiler import jit
from streamcl.compiled.kernels.native import (
    LANES,
    Pointer,
    State,
    load,
    magnitude,
    multiply_add,
    root,
    store,
)
from streamcl.compiled.kernels.numerics import clipped, dot, fill, padded, total
from streamcl.engine.recent.mixture import DECAY, RIDGE
from streamcl.engine.recent.window import (
    DROPPED_SHARE,
    MAX_LOG_WEIGHT,
    METRIC_DECAY,
    METRIC_RATE,
    MUTED,
    NEAR,
)


@jit
def search(s: State) -> None:
    """From `embedding`. It leaves the coordinates that are in use in `query`."""
    size, used, query, sums, distances = (
        s.window_size[0],
        s.window_used[0],
        s.query,
        s.sums,
        s.distances,
    )
    whole, step, closeness, muted = size & -LANES, padded(s.window), s.closeness, s.muted
    fill(sums, size, 1e-9)
    for i in range(used):
        query[i] = own = s.embedding[s.order[i]]
        weight, others, roots = (
            np.exp(s.metric[i]),
            s.window_embeddings + i * s.window,
            s.roots + i * step,
        )
        for j in range(0, whole, LANES):
            found = root(magnitude(load(others + j) - own))
            store(roots + j, found)
            store(sums + j, multiply_add(weight, found, load(sums + j)))
        for j in range(whole, size):
            roots[j] = np.sqrt(abs(others[j] - own))
            sums[j] += weight * roots[j]
    for j in range(size):
        distances[j] = np.float64(sums[j]) * np.float64(sums[j])
    sum_of_all = total(distances, size)
    scale = size / (sum_of_all if sum_of_all else 1.0)
    for j in range(size):
        distances[j] = distance = MUTED if muted[j] else distances[j] * scale + NEAR
        closeness[j] = 1 / (distance * distance)


@jit
def nearest(s: State) -> int:
    distances, place, least = s.distances, 0, math.inf
    for j in range(s.window_size[0]):
        if distances[j] < least:
            place, least = j, distances[j]
    return place


@jit
def reweigh(s: State, end: int) -> None:
    """`votes` has the loss's gradient at the votes' logarithms."""
    metric, used, pulls, votes, sums = s.metric, s.window_used[0], s.pulls, s.votes, s.sums
    for j in range(end):
        pulls[j] = np.float32(8 * METRIC_RATE * votes[j]) / sums[j]
    for i in range(used):
        metric[i] += np.exp(metric[i]) * dot(s.roots + i * padded(s.window), pulls, end)
    mean = total(metric, used) / max(1, used)
    for i in range(used):
        metric[i] = clipped(
            METRIC_DECAY * (metric[i] - mean), -float(MAX_LOG_WEIGHT), float(MAX_LOG_WEIGHT)
        )


@jit
def add(s: State, label: int, amount: float, answer: float) -> None:
    rows, order, embedding, amounts = s.window, s.order, s.embedding, s.window_amounts
    size = s.window_size[0]
    if size == rows:
        dropped = max(1, math.ceil(DROPPED_SHARE * rows))
        size -= dropped
        for i in range(s.window_used[0]):
            _move_up(s.window_embeddings + i * rows, dropped, rows)
        _move_up(s.window_labels, dropped, rows)
        _move_up(s.window_keys, dropped, rows)
        _move_up(amounts, dropped, rows)
        _move_up(amounts + rows, dropped, rows)
        _move_up(s.muted, dropped, rows)
    used = s.window_used[0]
    for i in range(used, s.width):
        coordinate = order[i]
        if embedding[coordinate]:
            for place in range(i, used, -1):
                order[place] = order[place - 1]
            order[used] = coordinate
            used += 1
    for i in range(used):
        s.window_embeddings[i * rows + size] = embedding[order[i]]
    s.window_labels[size], s.window_keys[size] = label, s.key_hash
    amounts[size], amounts[rows + size] = amount, answer
    s.window_used[0], s.window_size[0] = used, size + 1


@jit
def _move_up(table: Pointer, dropped: int, rows: int) -> None:
    for j in range(rows - dropped):
        table[j] = table[j + dropped]
    for j in range(rows - dropped, rows):
        table[j] = 0


@jit
def applied(s: State, linear: Pointer, x: Pointer, outputs: Pointer, count: int) -> None:
    for label in range(count):
        weights = linear + label * (s.width + 1)
        outputs[label] = dot(weights, x, s.window_used[0]) + weights[s.width]


@jit
def newton_step(s: State, ascent: Pointer, curvature: Pointer, ones: int) -> None:
    """The weights start with this many ones. It overwrites both of its arrays."""
    count, kept, weights, fading = s.readers, s.curvature, s.mixture_weights, (1 - DECAY) * RIDGE
    for i in range(count * count):
        curvature[i] = kept[i] = DECAY * kept[i] + curvature[i]
    for i in range(count):
        curvature[i * count + i] = kept[i * count + i] = kept[i * count + i] + fading
        ascent[i] -= fading * (weights[i] - (i < ones))
    for i in range(count):  # It is positive definite, and so needs no pivots.
        for j in range(i + 1, count):
            factor = curvature[j * count + i] / curvature[i * count + i]
            ascent[j] -= factor * ascent[i]
            for k in range(i + 1, count):
                curvature[j * count + k] -= factor * curvature[i * count + k]
    for i in range(count - 1, -1, -1):
        for k in range(i + 1, count):
            ascent[i] -= curvature[i * count + k] * ascent[k]
        ascent[i] /= curvature[i * count + i]
        weights[i] += ascent[i]
