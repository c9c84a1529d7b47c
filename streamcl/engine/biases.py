"""Calibration in the large: a bias on each class's logit makes its mean probability its rate."""

from typing import ClassVar

import numpy as np

from streamcl.core.state import Part
from streamcl.rules.arrays import Spare, gathered
from streamcl.rules.prior import BiasState


class Biases(Part):
    arrays: ClassVar[tuple[str, ...]] = ("predictions",)
    class_arrays: ClassVar[tuple[str, ...]] = ("biases", "information")
    #: Added to the Fisher information for each class there is, so that one run moves little.
    caution: ClassVar[float] = 5.0

    def __init__(self) -> None:
        self.biases, self.information, self.predictions = np.zeros(0), np.zeros(0), np.zeros(())

    def fade(self, kept: float) -> None:
        self.biases *= kept
        self.information *= kept

    def bias_state(self, spare: Spare) -> BiasState:
        return gathered(BiasState, self, tally=spare(2 * len(self.biases), np.float64))
