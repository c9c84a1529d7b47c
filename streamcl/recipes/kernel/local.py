"""Local learning (Bottou and Vapnik, 1992): kernel ridge regression on a point's nearest samples.

It fits what the trend leaves of their targets. So a sample counts as soon as it is stored, and a
question costs one search and one small solve, however many samples there have been.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from streamcl.core.devices import download, upload
from streamcl.core.linalg import divided, nearest, squared_distances
from streamcl.engine.interfaces import Readout
from streamcl.memory.store import QUARANTINED, Store
from streamcl.recipes.kernel.trend import Trend
from streamcl.samples.kind import INPUTS
from streamcl.samples.target_kind import TargetKind

#: The stored samples, and the labels' names, that one question is fitted on.
NEIGHBOURS, NEAREST_NAMES = 80, 16
#: The kernel is exp(−SHARPNESS × squared distance / variance), and its ridge is NOISE.
SHARPNESS, NOISE = 1.5, 0.2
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
        for held, targets, count in (
            (held_points(store)[slots], self._targets(slots, head.classes), NEIGHBOURS),
            (self.names[named], torch.eye(head.classes)[named], NEAREST_NAMES),
        ):
            if len(held):
                pools.append((held, targets - head(held[:, :-1]), min(count, len(held))))
        return _Exported(pools, self.trend.variance, self.target)

    def held_out(self, head: Any, slots: np.ndarray) -> tuple[Tensor, Tensor]:
        """Stored samples' logits, as if neither they nor their copies had been learned.

        Also whether another sample is then left to speak for each one's target.
        """
        held, trusted = held_points(self.store), upload(self.is_trusted(), self.store.device)
        points, own = held[upload(slots, held.device), :-1], self._targets(slots, head.classes)
        copies = (squared_distances(points, held) <= self.trend.variance * COPY_SHARE) & trusted
        distances, near, targets = self._nearest(points, head.classes, copies)
        estimates, left, mass = self._fitted(head, points, distances, near, targets)
        count = copies.sum(1, keepdim=True).clamp(min=1)
        leverage, influence = self.trend.influences(points, left, mass)
        errors = count * (own - head(points)) / (1 - count * leverage).clamp(min=1e-3)
        others = self.trend.masses[: head.classes] - count * own
        logits = self.target.from_estimates(estimates - influence * errors)
        return logits, ((others >= own / 2) | (own == 0)).all(1)

    def held_out_flops(self, rows: int) -> int:
        width = self.trend.width
        each = self.logits_flops() + 2 * width * (self.store.size + width + 2 * len(self.naming))
        return rows * each + width**3 // 3

    def _estimates(self, head: Any, points: Tensor) -> Tensor:
        pool = self._nearest(points, head.classes)
        return self._fitted(head, points, *pool)[0] if pool else head(points)

    def _fitted(
        self, head: Any, points: Tensor, distances: Tensor, near: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The estimates; and what the neighbours leave of each point, and of its weight of 1."""
        kernel, similarities = _kernels(distances, near, self.trend.variance)
        weights = divided(similarities.mT, kernel, NOISE)
        # The trend is linear, so it is applied once, and not to each neighbour.
        left, taken = points - (weights @ near)[:, 0, :-1], weights.sum(2)
        estimates = head(left) - taken * head.bias[: head.classes] + (weights @ targets)[:, 0]
        return estimates, left, 1 - taken

    def _nearest(self, points: Tensor, outputs: int, without: Tensor | None = None) -> list[Tensor]:
        """Of the samples and of the names: their distances, points and targets."""
        pools, device, trusted = [], points.device, self.is_trusted()
        if count := min(NEIGHBOURS, int(trusted.sum())):
            excluded = without if trusted.all() else upload(~trusted, device)
            if without is not None and excluded is not None:
                excluded = excluded | without
            distances, slots = nearest(points, held := held_points(self.store), count, excluded)
            near = held.index_select(0, slots.flatten()).unflatten(0, slots.shape)
            targets = self._targets(download(slots).ravel(), outputs)
            pools.append((distances, near, targets.unflatten(0, slots.shape)))
        if len(named := np.flatnonzero(self.naming == EMBEDDED)):
            held = self.names.index_select(0, classes := upload(named, device))
            count = min(NEAREST_NAMES, len(named))
            distances, rows = nearest(points, held, count)
            targets = classes[rows][..., None] == torch.arange(outputs, device=device)
            near = held.index_select(0, rows.flatten()).unflatten(0, rows.shape)
            pools.append((distances, near, targets.float()))
        return [torch.cat(part, 1) for part in zip(*pools, strict=True)]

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
        self, pools: list[tuple[Tensor, Tensor, int]], variance: Tensor, target: TargetKind
    ) -> None:
        self.pools, self.variance, self.target = pools, variance, target

    def logits(self, head: nn.Module, features: Tensor) -> Tensor:
        found = []
        for held, residuals, count in self.pools:
            distances, rows = nearest(features, held, count)
            found.append((distances, held[rows], residuals[rows]))
        if not found:
            return self.target.from_estimates(head(features))
        distances, near, residuals = (torch.cat(part, 1) for part in zip(*found, strict=True))
        kernel, similarities = _kernels(distances, near, self.variance)
        # Its eigenvalues lie between NOISE and this, so the error ends below e to the -30.
        identity = torch.eye(rows_in_all := distances.shape[1])
        kernel, inverse = kernel + NOISE * identity, identity / (rows_in_all + NOISE)
        for _ in range(14):
            inverse = inverse @ (2 * identity - kernel @ inverse)
        return self.target.from_estimates(
            head(features) + ((inverse @ similarities).mT @ residuals)[:, 0]
        )


def _kernels(distances: Tensor, near: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Among each point's neighbours, and from the point to them."""
    rate, lengths, points = -SHARPNESS / variance, near[..., -1:], near[..., :-1]
    among = torch.baddbmm(lengths + lengths.mT, points, points.mT, alpha=-2).clamp(min=0)
    is_in = distances.isfinite()[..., None]
    return (among * rate).exp() * (is_in & is_in.mT), (distances.clamp(min=0) * rate).exp()[
        ..., None
    ]
