"""The quick readers of numbers. Each gives a correction to the network's standardised answer.

Their weights minimise the squared error, which is the log loss of a Gaussian.
"""

import numpy as np

from streamcl.engine.recent.mixture import DECAY, FEW, Mixture, Slow, fading
from streamcl.engine.recent.window import Search, Window
from streamcl.samples.kind import TargetKind

FADINGS = fading(0.3, 8), fading(0.9, 48), fading(0.995, 1000)
LINEAR_RATE = 0.3


class NumberMixture(Mixture):
    arrays = (*Mixture.arrays, "linear", "delayed", "noise")
    start = np.zeros(2 * len(FADINGS) + 6)

    def __init__(self, window: Window, target: TargetKind, evens: bool) -> None:
        super().__init__(window, target, evens)
        # One row learns the targets, and the other the network's errors.
        shape = 2, len(window.embeddings) + 1
        self.linear, self.delayed = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        #: The answers' mean squared error.
        self.noise = np.ones(())

    def answer(self, slow: Slow) -> np.ndarray:
        found = self.target.decode(slow.outputs[None], 1)[0]
        if size := int(self.window.size):
            search = self.window.search(slow.embedding)
            correction = self.weights.dot(self._readings(slow, self.linear, search, size))
            found += correction * self.target.standardisation()[1]
        return found

    def _readings(self, slow: Slow, linear: np.ndarray, search: Search, end: int) -> np.ndarray:
        targets, answers = self.target.standard(self.window.amounts[:, :end]).reshape(2, -1)
        errors, own, found = targets - answers, float(slow.outputs[0]), list[float]()
        for weights in FADINGS:
            found += _mean(targets, weights[-end:]) - own, _mean(errors, weights[-end:])
        closeness = search.closeness[:end]
        found += _mean(targets, closeness) - own, _mean(errors, closeness)
        found.append(_mean(errors, closeness[-FEW:]))
        # Amounts often err by a share of their size, which is their distance from 0.
        mean, spread = self.target.standardisation()
        weights = FADINGS[0][-end:]
        size = _mean(abs(answers[-len(weights) :] + mean / spread), weights)
        found.append(found[1] * (min(3, (abs(own + mean / spread) + 0.1) / (size + 0.1)) - 1))
        return np.array(
            [*found, *(self._applied(linear, self.window.in_use(slow.embedding), 1) - [own, 0])]
        )

    def _score(
        self, readings: np.ndarray, slow: Slow, label: int, amount: float, weight: float
    ) -> None:
        error = self._standard(amount) - slow.outputs[0] - self.weights.dot(readings)
        rate = max(1 - DECAY, 4 / (int(self.seen) + 4))
        self.noise += rate * (error**2 + 1e-12 - self.noise)
        weight /= float(self.noise)
        self._newton_step(weight * error * readings, weight * readings * readings[:, None])

    def _at_votes(self, votes: np.ndarray, label: int, amount: float) -> np.ndarray:
        """Of the squared error, over what the voters' own spread leads one to expect."""
        targets = self.target.standard(self.window.amounts[0, : len(votes)])
        offsets = targets - (mean := np.add.reduce(votes * targets))
        error = mean - self._standard(amount)
        return votes * offsets * (error / (error**2 + np.add.reduce(votes * offsets**2) + 1e-12))

    def _standard(self, amount: float) -> float:
        return float(self.target.standard(np.array([amount]))[0])

    def _applied(self, linear: np.ndarray, embedding: np.ndarray, outputs: int) -> np.ndarray:
        return super()._applied(linear, embedding, len(linear))

    def _linear_steps(self, outputs: np.ndarray, place: int) -> np.ndarray:
        target, answer = self.target.standard(self.window.amounts[:, place])
        return LINEAR_RATE * (np.array([target, target - answer]) - outputs)

    def _amounts(self, slow: Slow, amount: float) -> tuple[float, float]:
        return amount, float(self.target.decode(slow.outputs[None], 1)[0, 0])


def _mean(values: np.ndarray, weights: np.ndarray) -> float:
    """Of as many of the newest as there are weights."""
    return float(np.add.reduce(values[-len(weights) :] * weights) / np.add.reduce(weights))
