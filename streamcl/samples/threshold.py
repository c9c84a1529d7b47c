"""One calibration and one threshold for all labels, from a histogram of recent logits."""

from typing import Any

import numpy as np

from streamcl.core.jit import compiled
from streamcl.core.state import Part
from streamcl.rules.arrays import gathered
from streamcl.rules.threshold import BINS, ThresholdState, count_logits, settle_threshold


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

    def state(self) -> ThresholdState:
        return gathered(ThresholdState, self)

    def observe(self, outputs: np.ndarray, lists: np.ndarray, weights: np.ndarray) -> None:
        flat = outputs.astype(np.float64).ravel(), lists.astype(np.int32).ravel()
        compiled(count_logits)(self.state(), *flat, weights, outputs.shape)

    def fade(self, kept: float) -> None:
        self.hits *= kept
        self.totals *= kept
        self.line[:] = kept * self.line + (1 - kept) * np.array([1, 0])
        self.edge *= kept

    def settle(self) -> None:
        compiled(settle_threshold)(self.state())
