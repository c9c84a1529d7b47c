"""A first layer that also takes bins: several inputs for each column, with one gain on them all."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from streamcl.core.devices import download, upload

#: A gain lies between the first two. Its logit starts at the third, and moves by the fourth times
#: the step of a weight.
MIN_GAIN, MAX_GAIN, FIRST_GAIN_LOGIT, GAIN_SPEED = 0.03, 2.0, -2.3, 2.5


class Rebinning(NamedTuple):
    """How a pool of bins has changed."""

    #: 2 × bins: where each one starts and ends among the old ones, counted in bins.
    spans: np.ndarray
    #: For each old bin: the share of its weights that goes to the bias, and its column.
    shifts: np.ndarray
    owners: np.ndarray

    def moments(self, old: Tensor) -> None:
        """In place: each bin takes an optimizer's statistics from the old one at its start."""
        starts, ends = self.spans
        taken = download(old)[starts.astype(np.int64).clip(max=len(starts) - 1)]
        old.copy_(upload(taken * (ends > starts)[:, None], old.device))


class BinnedLinear(nn.Linear):
    """Its input is the columns, then the bins, and last whether a row is in its first replay.

    Only such rows move the gains, so that learning by heart does not pay.
    """

    owners: Tensor

    def __init__(self, columns: int, outputs: int, bins: int) -> None:
        super().__init__(columns, outputs)
        self.bin_weight = nn.Parameter(torch.zeros(bins, outputs))
        self.gain = nn.Parameter(torch.zeros(columns))
        #: Each bin's column.
        self.register_buffer("owners", torch.zeros(bins, dtype=torch.int64))

    @property
    def input_width(self) -> int:
        return self.in_features + len(self.owners) + 1

    def gains(self) -> Any:
        rise = torch.sigmoid(FIRST_GAIN_LOGIT + GAIN_SPEED * self.gain)
        return MIN_GAIN + (MAX_GAIN - MIN_GAIN) * rise

    def forward(self, x: Tensor) -> Tensor:
        columns, bins, fresh = x.split([self.in_features, len(self.owners), 1], 1)
        linear, gains = super().forward(columns), self.gains()[self.owners]
        return linear + (bins * torch.where(fresh > 0, gains, gains.detach())) @ self.bin_weight

    @torch.no_grad()
    def rebin(self, change: Rebinning) -> None:
        """At the new edges, its outputs stay as they were."""
        weights, device = download(self.bin_weight), self.bias.device
        shares = (change.shifts * download(self.gains())[change.owners]).astype(np.float32)
        self.bias.add_(upload(np.einsum("i,ij->j", shares, weights), device))
        # A new bin takes the old ones that it covers, the first and the last in part.
        first, last = change.spans.astype(np.int64).clip(max=len(weights) - 1)
        starts, ends = (change.spans - (first, last)).astype(np.float32)[..., None]
        found = weights[last] * ends - weights[first] * starts
        for step in range((last - first).max()):
            (covers,) = (first + step < last).nonzero()
            found[covers] += weights[first[covers] + step]
        self.bin_weight.copy_(upload(found, device))


def binned_layer(backbone: nn.Module) -> BinnedLinear | None:
    return next((layer for layer in backbone.modules() if type(layer) is BinnedLinear), None)
