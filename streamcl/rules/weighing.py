"""Samples' weights, relative to the usual one. A step's size then owes nothing to their unit."""

from typing import NamedTuple

from streamcl.rules.arrays import F64, total


class WeighingState(NamedTuple):
    #: For each group: its samples, and the sum of their weights.
    counts: F64
    masses: F64
    #: 0 until a sample has had a weight.
    groups: int
    #: Whether the classes' prior takes up the differences between their mean weights.
    by_class: int


def count_weight(g: WeighingState, group: int, weight: float) -> float:
    """Returns the share by which the group's mean weight has changed."""
    before = mean_weight(g, group)
    g.counts[group] += 1
    g.masses[group] += weight
    return abs(1 - before / mean_weight(g, group))


def mean_weight(g: WeighingState, group: int) -> float:
    is_known = group < g.groups and g.counts[group] > 0 and g.masses[group] > 0
    return g.masses[group] / g.counts[group] if is_known else 1.0


def relative_weight(g: WeighingState, weight: float) -> float:
    mass = total(g.masses, g.groups)
    return weight * total(g.counts, g.groups) / mass if mass > 0 else 1.0


def loss_weight(g: WeighingState, group: int, weight: float) -> float:
    return weight / mean_weight(g, group) if g.by_class else relative_weight(g, weight)
