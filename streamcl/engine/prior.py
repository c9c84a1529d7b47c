"""The classes' shares of the stream, as offsets on logits that were learned as if all were even.

A class's share is the one that it has while it is present. That is its true rate in a steady
stream, it is even in a file sorted by class, and it does not bury a class that is new.
"""

import numpy as np

from streamcl.core.jit import compiled
from streamcl.engine.biases import Biases
from streamcl.memory.weighing import Weighing
from streamcl.rules.arrays import Spare, gathered
from streamcl.rules.prior import PriorState, compare_logits, count_class, settle_prior


class ClassPrior(Biases):
    """A network that knows a rare class by heart expects too few new samples, hence the biases."""

    arrays = (*Biases.arrays, "growth")
    class_arrays = (*Biases.class_arrays, "counts", "first", "last", "times", "offsets")

    def __init__(self, weighing: Weighing | None = None) -> None:
        super().__init__()
        self.weighing = weighing or Weighing()
        self.weighing.by_class = True
        #: For each class: its samples, their first and last arrival, and the sum of all arrivals.
        self.counts, self.first, self.last, self.times = (np.zeros(0) for _ in range(4))
        #: At most 0, which a class has until it is first settled.
        self.offsets, self.growth = np.zeros(0), np.zeros(())

    def state(self, spare: Spare = np.empty) -> PriorState:
        own = spare(len(self.counts), np.float64)
        parts = {"bias": self.bias_state(spare), "weighing": self.weighing.state()}
        return gathered(PriorState, self, spare=own, **parts)

    def observe(self, label: int, arrival: int, change: float = 0) -> None:
        """`change` is the share by which the class's mean weight has changed."""
        grown = count_class(self.counts, self.first, self.last, self.times, label, arrival)
        self.growth[...] = self.growth.item() + (grown + change)

    def compare_logits(
        self, logits: np.ndarray, factor: float, labels: np.ndarray, weights: np.ndarray
    ) -> None:
        """They are in float64, and lack the calibration's `factor` and the offsets."""
        compiled(compare_logits)(
            self.state(), logits.ravel(), factor, labels, weights, logits.shape
        )

    def withdraw(self, label: int) -> int:
        """Take one sample out. Returns the arrival that it was taken to have had."""
        arrival = self.times[label] / max(1, self.counts[label])
        self.counts[label] = max(0, self.counts[label] - 1)
        self.times[label] -= arrival
        self.growth[...] = 1
        return round(arrival)

    def drop_class(self, index: int, into: int | None) -> None:
        if into is not None and self.counts[index]:
            both = [index, into] if self.counts[into] else [index]
            self.first[into], self.last[into] = self.first[both].min(), self.last[both].max()
            self.counts[into], self.times[into] = self.counts[both].sum(), self.times[both].sum()
        super().drop_class(index, into)
        self.growth[...] = 1

    def settle(self) -> None:
        compiled(settle_prior)(self.state(), len(self.counts))
