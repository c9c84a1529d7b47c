"""The classes' shares of the stream, as offsets on logits that were learned as if all were even.

A class's share is the one that it has while it is present. That is its true rate in a steady
stream, it is even in a file sorted by class, and it does not bury a class that is new.
"""

import numpy as np

from streamcl.engine.biases import Biases

#: Twice the mean distance of the classes' arrivals from the stream's middle is 0 where the mix is
#: steady, and 1/2 in a sorted file. Between these values, shares cease to say what comes next.
TURNOVER = (0.06, 0.12)
#: There a class keeps its share only if it is surely steady: between these distances of its mean
#: arrival from the middle of its time, with a standard error added, it takes the usual share.
TREND = (0.08, 0.15)
#: A class is new if it first came so many of its own gaps into the stream. It has the usual share
#: too, and half of its own once it has this many samples.
LATENESS, NEW_SAMPLES = (3, 6), 20
#: The offsets are worked out again once the counts have grown by this share.
GROWTH = 0.02


class ClassPrior(Biases):
    """A network that knows a rare class by heart expects too few new samples, hence the biases."""

    arrays = (*Biases.arrays, "growth")
    class_arrays = (*Biases.class_arrays, "counts", "first", "last", "times", "offsets")

    def __init__(self) -> None:
        super().__init__()
        #: For each class: its samples, their first and last arrival, and the sum of all arrivals.
        self.counts, self.first, self.last, self.times = (np.zeros(0) for _ in range(4))
        #: At most 0, which a class has until it is first settled.
        self.offsets, self.growth = np.zeros(0), np.zeros(())

    def observe(self, label: int, arrival: int) -> None:
        count = self.counts.item(label)  # Python's numbers are quicker than numpy's.
        if not count or arrival < self.first.item(label):
            self.first[label] = arrival
        self.counts[label], self.last[label] = count + 1, max(arrival, self.last.item(label))
        self.times[label] = self.times.item(label) + arrival
        self.growth[...] = self.growth.item() + 1 / (count + 1)

    def compare_logits(self, logits: np.ndarray, labels: np.ndarray) -> None:
        """They are calibrated, and without the offsets."""
        chances = np.exp(
            logits - np.maximum.reduce(logits, 1)[:, None] + self.offsets[: logits.shape[1]]
        )
        self.compare(chances / np.add.reduce(chances, 1)[:, None], labels)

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
        if float(self.growth) < GROWTH:
            return
        self.growth[...], self.offsets[:] = 0, 0
        if not len(known := np.flatnonzero(self.counts)):
            return
        counts, first, last = self.counts[known], self.first[known], self.last[known]
        now, means, weights = last.max(), self.times[known] / counts, counts / counts.sum()
        # One sample has no gap to go by, so it counts for less the longer it stays alone.
        alone = np.maximum(now - first + 1, len(known))
        own = np.maximum(counts - 1, 1) / np.where(last > first, last - first, alone)
        shares = np.log(own)
        # One short run must not make a class commoner than the usual one.
        usual = (weights * np.minimum(shares, 0)).sum()
        np.minimum(shares, np.maximum(usual, np.log(weights)), out=shares)
        turnover = np.interp(2 * (weights * abs(means / (now + 1) - 0.5)).sum(), TURNOVER, (0, 1))
        trends = abs((means - first + 0.5) / (now - first + 1) - 0.5) + 0.3 / np.sqrt(counts)
        novelty = np.interp(first * own, LATENESS, (0, 1)) / (1 + (counts / NEW_SAMPLES) ** 2)
        unsteady = np.maximum(turnover * np.interp(trends, TREND, (0, 1)), novelty)
        shares += unsteady * (usual - shares) + (1 - turnover) * self.biases[known]
        self.offsets[known] = shares - shares.max()
