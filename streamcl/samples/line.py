"""A linear path round the network, by which answers go on past the range that it knows."""

import numpy as np
import torch
from torch import Tensor

from streamcl.core.devices import download, upload
from streamcl.core.state import Part
from streamcl.samples.quantiles import power_above

#: The columns that have most to do with the target are fitted, up to this many.
FITTED_COLUMNS = 48
#: A value is wild beyond this many spreads, unless the sample has one a quarter as far out.
REACH, REACH_OVER_SEEN = 100, 4
#: A slope counts only as far as it exceeds this many of its standard errors.
SURE = 2
#: Where rows lie beyond a range, the line goes on only if it misses them by less than this share.
AGREES, RIDGE = 1 / 4, 0.01


class Line(Part):
    """Of a value, only the part beyond the network's range takes this path."""

    arrays = ("table",)

    def __init__(self, width: int) -> None:
        #: The target's slope below and above each column's range, and how far out each holds. All
        #: are in the data's own units, so that they outlast a change of scale.
        self.table = torch.zeros(4, width, dtype=torch.float64)

    def amounts(self, beyond: Tensor) -> Tensor:
        """From how far each value lies beyond its range, which is 0 for a missing one."""
        down, up, below, above = self.table
        terms = beyond * torch.where(beyond < 0, down, up)
        return torch.where((beyond >= -below) & (beyond <= above), terms, 0).sum(1, keepdim=True)

    def fit(
        self,
        columns: np.ndarray,
        inside: np.ndarray,
        beyond: np.ndarray,
        scales: np.ndarray,
        targets: np.ndarray,
    ) -> None:
        """On these columns' standard scores: the part `inside` their range, and that `beyond`."""
        table, rows = np.zeros_like(download(self.table)), len(targets)
        inside, targets = inside - inside.mean(0), targets - targets.mean()
        told = np.einsum("ij,i->j", inside, targets) ** 2 / (np.square(inside).sum(0) + 1e-9)
        chosen = np.sort(np.argsort(-told, stable=True)[: min(FITTED_COLUMNS, rows // 4)])
        inside, beyond, scales = inside[:, chosen], beyond[:, chosen], scales[chosen]
        # A row that lies far out must not tilt the line for all the others.
        weights = 1 / (1 + np.square(beyond).sum(1))
        scores = inside + beyond
        scores -= np.average(scores, 0, weights)
        targets -= np.average(targets, 0, weights)
        weighted = scores * weights[:, None]
        inverse = np.linalg.inv(weighted.T @ scores + RIDGE * np.eye(len(chosen)))
        slopes = inverse @ (weighted.T @ targets)
        errors = targets - scores @ slopes
        doubts = SURE**2 * np.average(errors**2, weights=weights) * inverse.diagonal()
        slopes *= 1 - doubts / np.maximum(slopes**2, doubts + 1e-300)
        for side, excess in enumerate((-beyond.clip(max=0), beyond.clip(min=0))):
            misses = (np.abs(errors)[:, None] - AGREES * np.abs(scores * slopes)) * (excess > 0)
            reach = np.maximum(REACH, power_above(REACH_OVER_SEEN * excess.max(0)))
            table[side::2, columns[chosen]] = slopes * (misses.sum(0) <= 0) * scales, reach / scales
        self.table.copy_(upload(table, self.table.device))
