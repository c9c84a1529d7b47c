"""Calibration in the large: a bias on each class's logit makes its mean probability its rate."""

from typing import ClassVar

import numpy as np

from streamcl.core.state import Part

MAX_BIAS = 1.0


class Biases(Part):
    arrays: ClassVar[tuple[str, ...]] = ("predictions",)
    class_arrays: ClassVar[tuple[str, ...]] = ("biases", "information")
    #: Added to the Fisher information for each class there is, so that one run moves little.
    caution: ClassVar[float] = 5

    def __init__(self) -> None:
        self.biases, self.information, self.predictions = np.zeros(0), np.zeros(0), np.zeros(())

    def compare(self, chances: np.ndarray, labels: np.ndarray) -> None:
        """A Newton step, from the probabilities that it gave to samples not yet learned."""
        (rows, classes), expected = chances.shape, np.add.reduce(chances)
        biases, information = self.biases[:classes], self.information[:classes]
        self.predictions[...] = seen = float(self.predictions) + rows
        information *= (1 - rows / (seen + rows)) ** 2  # A young learner's answers count for less.
        information += expected - np.add.reduce(chances * chances)
        biases += (np.bincount(labels, minlength=classes) - expected) / (
            information + self.caution * classes
        )
        np.minimum(np.maximum(biases, -MAX_BIAS), MAX_BIAS, out=biases)
