"""TreeLoRA's tree over stored segments, and the bandit's search of it.

The tree is complete, so its shape never changes: node n has children 2n and 2n + 1, the root is
1, and each segment lies in one cell of the lowest level. A node may be empty.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from streamcl.core.devices import add_rows_

NO_LEAVES = "No segment has ended yet."


def split(signatures: Tensor) -> tuple[float, np.ndarray]:
    """The median L1 distance from the mean, and which rows are within it."""
    distances = (signatures - signatures.mean(0)).abs().sum(1).cpu().numpy()
    threshold = float(np.median(distances))
    near = distances <= threshold
    return threshold, np.arange(len(near)) < len(near) // 2 if near.all() else near


def grow_tree(signatures: Tensor, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """Each segment's cell and each node's δ, from segments × layers × width. Level d reads layer d.

    δ is divided by twice the node's mean L1 norm, which puts it on the scale of the costs.
    """
    nodes, deltas = np.ones(len(signatures), np.int64), np.zeros(2 ** (depth + 1))
    for level in range(depth + 1):
        goes_right = np.zeros(len(nodes), np.bool_)
        for node in np.flatnonzero(np.bincount(nodes) > 1):
            members = np.flatnonzero(nodes == node)
            rows = signatures[:, level % signatures.shape[1]][members]
            threshold, near = split(rows)
            deltas[node] = threshold / (2 * float(rows.abs().sum(1).mean()) + 1e-12)
            goes_right[members] = ~near
        if level < depth:
            nodes = 2 * nodes + goes_right
    return nodes - 2**depth, deltas


def lower_bounds(costs: Tensor, pulls: Tensor, steps: Tensor) -> Tensor:
    """μ − 2·√(ln t / n), from summed costs. An arm that was never pulled has −∞."""
    return torch.where(pulls > 0, costs / pulls - 2 * (steps.log() / pulls).sqrt(), -torch.inf)


def search(costs: Tensor, pulls: Tensor, stored: Tensor, cells: Tensor, deltas: Tensor) -> Tensor:
    """For each layer, the arm that the lowest bounds lead to. The sums are layers × arms.

    A node's bound is its pooled bound less δ, but no lower than its best child's.
    """
    layers, width = len(costs), len(deltas) // 2
    steps = pulls.sum(1, keepdim=True) + 1
    of_arms = lower_bounds(costs, pulls, steps).where(stored, torch.inf)
    places = cells.expand(layers, -1)
    best = costs.new_full((layers, width), torch.inf).scatter_reduce_(1, places, of_arms, "amin")
    pooled = costs.new_zeros(2, layers, width)
    add_rows_(pooled.movedim(2, 0), cells, torch.stack([costs, pulls]).movedim(2, 0))
    levels = []
    while width > 1:
        own = lower_bounds(pooled[0], pooled[1], steps) - deltas[width : 2 * width]
        width //= 2
        levels.append(best.maximum(own).view(layers, width, 2))
        best, pooled = levels[-1].amin(2), pooled.view(2, layers, width, 2).sum(3)
    cell = cells.new_zeros(layers, 1)
    for siblings in reversed(levels):
        cell = 2 * cell + siblings.argmin(2).gather(1, cell)
    return of_arms.where(places == cell, torch.inf).argmin(1)


def search_flops(layers: int, arms: int, nodes: int) -> int:
    return 12 * layers * (arms + nodes)


def drawing(names: Sequence[str], cells: np.ndarray, deltas: np.ndarray) -> str:
    """The tree as text, with a line for each node that splits and each segment."""
    depth = len(deltas).bit_length() - 2

    def lines(members: np.ndarray, level: int) -> Iterator[str]:
        if len(members) == 1:
            yield names[members[0]]
            return
        node = (2**depth + cells[members[0]]) >> (depth - level)
        yield f"{len(members)} leaves, δ = {deltas[node]:.3f}"
        if level == depth:
            children = list(members[:, None])
        else:
            right = (cells[members] >> (depth - level - 1)) % 2 == 1
            children = [members[~right], members[right]]
        for child in children:
            first, rest = ("└─ ", "   ") if child is children[-1] else ("├─ ", "│  ")
            for number, line in enumerate(lines(child, level + 1)):
                yield (rest if number else first) + line

    return "\n".join(lines(np.arange(len(names)), 0)) if names else NO_LEAVES
