"""Temperature scaling: one factor on the logits, which calibrates them (Guo et al., 2017)."""

import numpy as np

from streamcl.core.jit import compiled
from streamcl.core.state import Part
from streamcl.rules.arrays import Spare, gathered
from streamcl.rules.calibration import DISTRUST, FACTORS, CalibrationState, calibrate, settle_factor


class Calibration(Part):
    arrays = ("losses", "factor", "observed")

    def __init__(self) -> None:
        self.losses, self.factor = np.zeros(len(FACTORS), np.float32), np.ones(())
        self.observed = np.zeros((), np.int64)

    def state(self, classes: int, spare: Spare = np.empty) -> CalibrationState:
        sums, shares = spare(len(FACTORS), np.float64), spare(classes, np.float64)
        return gathered(
            CalibrationState, self, factors=FACTORS, distrust=DISTRUST, sums=sums, shares=shares
        )

    def observe(
        self,
        logits: np.ndarray,
        labels: np.ndarray,
        weights: np.ndarray,
        prior: np.ndarray | None = None,
    ) -> None:
        """The `prior`'s offsets are added after the factor."""
        classes = logits.shape[1]
        offsets = np.zeros(classes) if prior is None else prior
        compiled(calibrate)(
            self.state(classes), logits.ravel(), offsets, labels, weights, logits.shape
        )

    def fade(self, kept: float) -> None:
        self.losses *= kept
        self.settle()

    def restart(self, likeliest: float, trust: float) -> None:
        """With no evidence but a belief, worth so many nats for each factor of e."""
        self.losses[:] = trust * np.abs(np.log(FACTORS / likeliest)) - DISTRUST

    def settle(self) -> None:
        compiled(settle_factor)(self.state(0))

    @staticmethod
    def flops(classes: int) -> int:
        """For one prediction."""
        return 3 * len(FACTORS) * (classes + 1)
