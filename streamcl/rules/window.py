"""Searching the newest samples, learning the metric of that search, and adding a sample."""

import math
from typing import NamedTuple

import numpy as np

from streamcl.rules.arrays import F32, F64, I32, I64, U8, Array, clipped, dot, fill, total

#: A full window gives up this share of its samples at once, so that it stays in one piece.
DROPPED_SHARE = 1 / 8
#: Added to a distance, whose mean is 1, before its logarithm or a power of it is taken.
NEAR = 0.02
#: The distance of a sample in quarantine.
MUTED = 100.0
#: The step on the logarithms of the coordinates' weights, their decay, and their bound.
METRIC_RATE, METRIC_DECAY, MAX_LOG_WEIGHT = 0.07, 0.9993, 4.0


class WindowState(NamedTuple):
    rows: int
    width: int
    embeddings: F32
    labels: I32
    keys: I64
    amounts: F64
    muted: U8
    size: I64
    used: I64
    order: I32
    metric: F32


class Search(NamedTuple):
    """From one embedding to each sample of the window."""

    #: Its coordinates that are in use.
    query: F32
    #: Coordinates × samples, `step` apart: the roots of the gaps. Then their weighted sums.
    roots: F32
    step: int
    sums: F32
    distances: F64
    #: A distance to the power of -2. A sample's vote is its square.
    closeness: F64


def search(w: WindowState, embedding: F32, found: Search) -> None:
    """By the fractional norm of 1/2, in which a few coordinates far off count for little."""
    size, sums, distances = w.size[0], found.sums, found.distances
    closeness, muted = found.closeness, w.muted
    fill(sums, size, 1e-9)
    for i in range(w.used[0]):
        found.query[i] = own = embedding[w.order[i]]
        others, roots = w.embeddings[i * w.rows :], found.roots[i * found.step :]
        weight = np.exp(w.metric[i])
        for j in range(size):
            roots[j] = root = np.sqrt(abs(others[j] - own))
            sums[j] += weight * root
    for j in range(size):
        distances[j] = np.float64(sums[j]) * np.float64(sums[j])
    sum_of_all = total(distances, size)
    scale = size / (sum_of_all if sum_of_all else 1.0)
    for j in range(size):
        distances[j] = distance = MUTED if muted[j] else distances[j] * scale + NEAR
        closeness[j] = 1 / (distance * distance)


def nearest(distances: F64, size: int) -> int:
    place, least = 0, math.inf
    for j in range(size):
        if distances[j] < least:
            place, least = j, distances[j]
    return place


def reweigh(metric: F32, used: int, found: Search, at_votes: F64, end: int) -> None:
    """Neighbourhood components analysis (Goldberger et al., 2004), on a diagonal.

    `at_votes` is a loss's gradient at the logarithms of the oldest samples' votes. It overwrites
    the search's sums.
    """
    pulls = found.sums
    for j in range(end):
        pulls[j] = np.float32(8 * METRIC_RATE * at_votes[j]) / pulls[j]
    for i in range(used):
        metric[i] += np.exp(metric[i]) * dot(found.roots[i * found.step :], pulls, end)
    mean = total(metric, used) / max(1, used)
    for i in range(used):
        metric[i] = clipped(METRIC_DECAY * (metric[i] - mean), -MAX_LOG_WEIGHT, MAX_LOG_WEIGHT)


def add(w: WindowState, embedding: F32, label: int, key: int, amounts: tuple[float, float]) -> None:
    rows, order, size, used = w.rows, w.order, w.size[0], w.used[0]
    if size == rows:
        dropped = max(1, math.ceil(DROPPED_SHARE * rows))
        size -= dropped
        for i in range(used):
            _move_up(w.embeddings[i * rows :], dropped, rows)
        _move_up(w.labels, dropped, rows)
        _move_up(w.keys, dropped, rows)
        _move_up(w.amounts, dropped, rows)
        _move_up(w.amounts[rows:], dropped, rows)
        _move_up(w.muted, dropped, rows)
    for i in range(used, w.width):
        coordinate = order[i]
        if embedding[coordinate]:
            for place in range(i, used, -1):
                order[place] = order[place - 1]
            order[used] = coordinate
            used += 1
    for i in range(used):
        w.embeddings[i * rows + size] = embedding[order[i]]
    w.labels[size], w.keys[size] = label, key
    w.amounts[size], w.amounts[rows + size] = amounts
    w.used[0], w.size[0] = used, size + 1


def _move_up(table: Array, dropped: int, rows: int) -> None:
    later = table[dropped:]
    for j in range(rows - dropped):
        table[j] = later[j]
    for j in range(rows - dropped, rows):
        table[j] = 0
