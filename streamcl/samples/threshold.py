"""One calibration and one threshold for all labels, from a histogram of recent logits."""

from typing import Any

import numpy as np

from streamcl.core.state import Part

LOWEST, STEP, BINS = -12, 1 / 8, 192
_EDGES = LOWEST + STEP * np.arange(BINS)
#: A young head's logits change fast. So the counts reach back over about this share of the
#: samples, within these limits.
NEWEST_SHARE, MIN_REACH, MAX_REACH = 1 / 4, 30, 3000
#: What a threshold must gain in F1 for each logit that it lies from 0: for good, and at first.
MIN_GAIN, FIRST_GAIN = 0.0005, 0.5


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


class Threshold(Part):
    arrays = ("hits", "totals", "seen", "line", "edge")

    def __init__(self) -> None:
        #: By bin: the labels that applied, and all of them.
        self.hits, self.totals = np.zeros(BINS, np.float32), np.zeros(BINS, np.float32)
        self.seen = np.zeros((), np.int64)
        #: Platt scaling's slope and intercept, and the logit from which a label is given.
        self.line, self.edge = np.array([1.0, 0]), np.zeros(())

    @property
    def probability(self) -> float:
        return float(sigmoid(self.calibrated(self.edge)))

    def calibrated(self, logits: Any) -> Any:
        slope, intercept = self.line.tolist()
        return slope * logits + intercept

    def observe(self, logits: np.ndarray, applies: np.ndarray) -> None:
        bins = ((logits - LOWEST) / STEP).clip(0, BINS - 1).astype(np.int64)
        reach = min(max(NEWEST_SHARE * int(self.seen), MIN_REACH), MAX_REACH)
        self.seen += len(logits)
        for table, chosen in ((self.hits, bins[applies]), (self.totals, bins.ravel())):
            table *= (1 - 1 / reach) ** len(logits)
            table += np.bincount(chosen, minlength=BINS)

    def settle(self) -> None:
        """The threshold of the best micro-F1, and one Newton step on the log loss."""
        right, given = (
            table[::-1].cumsum(dtype=np.float64)[::-1] for table in (self.hits, self.totals)
        )
        scores = 2 * right / (given + right[0] + 1e-9)
        caution = MIN_GAIN + FIRST_GAIN / (1 + int(self.seen))
        self.edge[...] = _EDGES[(scores - caution * np.abs(_EDGES)).argmax()]

        terms = np.array([_EDGES + STEP / 2, np.ones(BINS)])
        chances = sigmoid(self.line.dot(terms))
        ascent = terms.dot(self.hits - self.totals * chances) - (self.line - (1, 0))
        curvature = (terms * self.totals * chances * (1 - chances)).dot(terms.T) + np.eye(2)
        step = np.linalg.solve(curvature, ascent)
        self.line += step / max(1, 4 * abs(step[0]) / self.line[0], abs(step[1]))
