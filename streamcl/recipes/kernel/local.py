"""Local learning (Bottou and Vapnik, 1992): kernel ridge regression on a point's nearest samples.

It fits what the trend leaves of their targets. So a sample counts as soon as it is stored, and a
question costs one search and one small solve, however many samples there have been.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from streamcl.core.devices import download, upload
from streamcl.core.linalg import divided, nearest, squared_distances
from streamcl.engine.interfaces import Readout
from streamcl.memory.store import QUARANTINED, WEIGHT, Store
from streamcl.recipes.kernel.trend import Trend
from streamcl.samples.kind import INPUTS
from streamcl.samples.target_kind import TargetKind

#: The stored samples, and the labels' names, that one question is fitted on.
NEIGHBOURS, NEAREST_NAMES = 80, 16
#: The kernel is exp(−SHARPNESS × squared distance / variance), and its ridge is NOISE.
SHARPNESS, NOISE = 1.5, 0.2
#: A neighbour's weight divides its ridge. Beyond this one, float32 could not solve for it.
MAX_WEIGHT = 1000
#: What is known of a label's name.
UNREAD, NO_WORD, EMBEDDED = range(3)
_ROWS_AT_ONCE = 128
#: Points within this share of the variance are copies of one sample, but for rounding.
COPY_SHARE = 1e-4


def held_points(store: Store) -> Tensor:
    return store.fields[INPUTS][: store.size].flatten(1)


class LocalFit(Readout):
    class_arrays = ("names", "naming")
    store: Store

    def __init__(self, width: int, target: TargetKind, reads_names: bool) -> None:
        self.trend, self.target, self.reads_names = Trend(width), target, reads_names
        #: Each label's own name as a point, which is one more example of it.
        self.names = torch.zeros(0, width + 1 if reads_names else 0)
        self.naming = np.zeros(0, np.int8)

    def logits(self, head: Any, features: Tensor) -> Tensor:
        found = [self._estimates(head, points) for points in features.split(_ROWS_AT_ONCE)]
        return self.target.from_estimates(torch.cat(found))

    def logits_flops(self) -> int:
        width, outputs = self.trend.width + 1, len(self.naming)
        names = int(np.count_nonzero(self.naming == EMBEDDED))
        rows = min(NEIGHBOURS, self.store.size) + min(NEAREST_NAMES, names)
        search = 2 * (self.store.size + names) * width
        return search + 2 * rows * ((rows + 1) * width + 2 * rows + outputs) + rows**3 // 3

    def for_export(self, head: Any) -> Readout:
        store, pools = self.store, []
        slots, named = np.flatnonzero(self.is_trusted()), np.flatnonzero(self.naming == EMBEDDED)
        stored = held_points(store)[slots], self._targets(slots, head.classes), self._roots(slots)
        names = self.names[named], torch.eye(head.classes)[named], torch.ones(len(named))
        for held, targets, roots, count in ((*stored, NEIGHBOURS), (*names, NEAREST_NAMES)):
            if len(held):
                pools.append((held, targets - head(held[:, :-1]), roots, min(count, len(held))))
        return _Exported(pools, self.trend.variance, self.target)

    def held_out(self, head: Any, slots: np.ndarray) -> tuple[Tensor, Tensor]:
        """Stored samples' logits, as if neither they nor their copies had been learned.

        Also whether another sample is then left to speak for each one's target.
        """
        held, trusted = held_points(self.store), upload(self.is_trusted(), self.store.device)
        points, own = held[upload(slots, held.device), :-1], self._targets(slots, head.classes)
        copies = (squared_distances(points, held) <= self.trend.variance * COPY_SHARE) & trusted
        pool = self._nearest(points, head.classes, copies)
        estimates, left, mass = self._fitted(head, points, *pool)
        weights = upload(self.store.weights(np.arange(len(held))).astype(np.float32), held.device)
        count = (copies * weights).sum(1).maximum(weights[upload(slots, held.device)])[:, None]
        leverage, influence = self.trend.influences(points, left, mass)
        errors = count * (own - head(points)) / (1 - count * leverage).clamp(min=1e-3)
        others = self.trend.masses[: head.classes] - count * own
        logits = self.target.from_estimates(estimates - influence * errors)
        return logits, ((others >= own * count.clamp(max=1) / 2) | (own == 0)).all(1)

    def held_out_flops(self, rows: int) -> int:
        width = self.trend.width
        each = self.logits_flops() + 2 * width * (self.store.size + width + 2 * len(self.naming))
        return rows * each + width**3 // 3

    def _estimates(self, head: Any, points: Tensor) -> Tensor:
        pool = self._nearest(points, head.classes)
        return self._fitted(head, points, *pool)[0] if pool else head(points)

    def _fitted(
        self,
        head: Any,
        points: Tensor,
        distances: Tensor,
        near: Tensor,
        targets: Tensor,
        roots: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The estimates; and what the neighbours leave of each point, and of its weight of 1."""
        kernel, similarities = _kernels(distances, near, self.trend.variance)
        weights = divided(similarities.mT, kernel, NOISE if roots is None else NOISE / roots**2)
        # The trend is linear, so it is applied once, and not to each neighbour.
        left, taken = points - (weights @ near)[:, 0, :-1], weights.sum(2)
        estimates = head(left) - taken * head.bias[: head.classes] + (weights @ targets)[:, 0]
        return estimates, left, 1 - taken

    def _nearest(self, points: Tensor, outputs: int, without: Tensor | None = None) -> list[Tensor]:
        """Of the samples and of the names: their distances, points, targets and any `_roots`."""
        pools, device, trusted = list[list[Tensor]](), points.device, self.is_trusted()
        weighs = WEIGHT in self.store.columns
        if count := min(NEIGHBOURS, int(trusted.sum())):
            excluded = without if trusted.all() else upload(~trusted, device)
            if without is not None and excluded is not None:
                excluded = excluded | without
            distances, slots = nearest(points, held := held_points(self.store), count, excluded)
            near = held.index_select(0, slots.flatten()).unflatten(0, slots.shape)
            targets = self._targets((places := download(slots)).ravel(), outputs)
            pools.append([distances, near, targets.unflatten(0, slots.shape)])
            pools[-1] += [self._roots(places)] if weighs else []
        if len(named := np.flatnonzero(self.naming == EMBEDDED)):
            held = self.names.index_select(0, classes := upload(named, device))
            count = min(NEAREST_NAMES, len(named))
            distances, rows = nearest(points, held, count)
            targets = classes[rows][..., None] == torch.arange(outputs, device=device)
            near = held.index_select(0, rows.flatten()).unflatten(0, rows.shape)
            pools.append([distances, near, targets.float()])
            pools[-1] += [torch.ones_like(distances)] if weighs else []
        return [torch.cat(part, 1) for part in zip(*pools, strict=True)]

    def _roots(self, slots: np.ndarray) -> Tensor:
        """Of their weights."""
        weights = self.store.weights(slots).clip(max=MAX_WEIGHT)
        return upload(np.sqrt(weights).astype(np.float32), self.store.device)

    def _targets(self, slots: np.ndarray, outputs: int) -> Tensor:
        store = self.store
        places, groups = upload(np.array([slots, store.labels[slots]]), store.device)
        fields = {name: store.fields[name].index_select(0, places) for name in self.target.fields}
        return self.target.indicators(groups, fields, outputs)

    def is_trusted(self) -> np.ndarray:
        store = self.store
        return (
            ~store.column(QUARANTINED)
            if QUARANTINED in store.columns
            else np.ones(store.size, bool)
        )


class _Exported(Readout):
    """ONNX has no solver, so the inverse comes from Newton-Schulz iterations."""

    def __init__(
        self, pools: list[tuple[Tensor, Tensor, Tensor, int]], variance: Tensor, target: TargetKind
    ) -> None:
        self.pools, self.variance, self.target = pools, variance, target
        self.heaviest = max([1.0, *(float(roots.max()) ** 2 for _, _, roots, _ in pools)])

    def logits(self, head: nn.Module, features: Tensor) -> Tensor:
        found = []
        for held, residuals, roots, count in self.pools:
            distances, rows = nearest(features, held, count)
            found.append((distances, held[rows], residuals[rows], roots[rows, None]))
        if not found:
            return self.target.from_estimates(head(features))
        distances, near, residuals, roots = (torch.cat(p, 1) for p in zip(*found, strict=True))
        kernel, similarities = _kernels(distances, near, self.variance)
        kernel, similarities = kernel * roots * roots.mT, similarities * roots
        # Its eigenvalues lie between NOISE and this, so the error ends below e to the -30.
        identity = torch.eye(rows_in_all := distances.shape[1])
        kernel, inverse = (
            kernel + NOISE * identity,
            identity / (rows_in_all * self.heaviest + NOISE),
        )
        for _ in range(14 + math.ceil(math.log2(self.heaviest))):
            inverse = inverse @ (2 * identity - kernel @ inverse)
        return self.target.from_estimates(
            head(features) + ((roots * (inverse @ similarities)).mT @ residuals)[:, 0]
        )


def _kernels(distances: Tensor, near: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Among each point's neighbours, and from the point to them."""
    rate, lengths, points = -SHARPNESS / variance, near[..., -1:], near[..., :-1]
    among = torch.baddbmm(lengths + lengths.mT, points, points.mT, alpha=-2).clamp(min=0)
    is_in = distances.isfinite()[..., None]
    return (among * rate).exp() * (is_in & is_in.mT), (distances.clamp(min=0) * rate).exp()[
        ..., None
    ]
