"""Temperature scaling: one factor on the logits, which calibrates them (Guo et al., 2017)."""

import numpy as np

from streamcl.core.state import Part

#: The factors that are tried, in thirds of an octave.
FACTORS = np.exp2(np.arange(-24, 10, dtype=np.float32) / 3)
#: A young head's logits change scale fast. So the losses reach back over about this share of the
#: predictions, within these limits.
NEWEST_SHARE, MIN_REACH, MAX_REACH = 1 / 4, 10, 1000
#: A wrong label can cost no more than this, nor can a class that the head has yet to learn.
MAX_LOSS = 12


class Calibration(Part):
    """Each factor's log loss on the recent predictions. The one with the least is used."""

    arrays = ("losses", "factor", "observed")

    def __init__(self) -> None:
        self.losses, self.factor = np.zeros(len(FACTORS), np.float32), np.ones(())
        self.observed = np.zeros((), np.int64)

    def observe(
        self, logits: np.ndarray, labels: np.ndarray, prior: np.ndarray | None = None
    ) -> None:
        """The `prior`'s offsets are added after the factor."""
        gaps = np.maximum(logits - logits.max(1, keepdims=True), -1e6)
        scaled = np.maximum(gaps.T[:, :, None] * FACTORS, -60)  # Lower is slow, and as good as 0.
        if prior is not None:
            scaled += prior[: len(scaled), None, None].astype(np.float32)
        losses = np.log(np.exp(scaled).sum(0)) - scaled[labels, np.arange(len(labels))]
        reach = min(max(NEWEST_SHARE * int(self.observed), MIN_REACH), MAX_REACH)
        self.observed[...] = int(self.observed) + len(labels)
        self.losses *= (1 - 1 / reach) ** len(labels)
        self.losses += np.minimum(losses, MAX_LOSS).sum(0)

    def settle(self) -> None:
        """Until the evidence says otherwise, the factor is 1."""
        self.factor[...] = FACTORS[(self.losses + DISTRUST).argmin()]

    @staticmethod
    def flops(classes: int) -> int:
        """For one prediction."""
        return 3 * len(FACTORS) * (classes + 1)


DISTRUST = np.abs(np.log(FACTORS))
