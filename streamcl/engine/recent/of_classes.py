"""The quick readers of classes. Each gives logits, and their weights minimise the log loss."""

import math

import numpy as np

from streamcl.engine.biases import Biases
from streamcl.engine.recent.mixture import DECAY, FEW, RIDGE, Mixture, Slow, fading
from streamcl.engine.recent.window import Search, Window
from streamcl.samples.kind import TargetKind

(
    NETWORK,
    PRIOR,
    LAST,
    LATELY,
    LINEAR,
    NEAREST,
    NEAREST_OF_FEW,
    VOTES,
    WIDE_VOTES,
    COUNTS,
) = range(10)
SHARES = {LAST: fading(0.3, 8), LATELY: fading(0.97, 160)}
#: The share that every reader leaves to all classes together, and the network's lowest logit.
FLOOR, LOWEST_LOGIT = 0.01, -30
#: The distance of a class that has no sample in the window.
FAR = 1.5
LINEAR_RATE = 1.5
#: The nearest samples' first weight, since a young network knows less than they do.
FIRST_NEAREST = 1
#: In a file that is sorted by class, repeating the last label never fails, and yet says nothing of
#: any other sample. So until known classes have come back this often, the quick readers answer
#: only where runs are this short, and for a sample whose nearest is one of the newest few.
MIN_RETURNS, SHORT_RUN, NEWEST = 3, 20, 4
#: Newton's steps are long, and a few wrong labels would turn the answer over to the last label. So
#: the weights that answer follow them by at most this share, on each sample where that pays.
FOLLOWING, FULL_GAIN = 0.1, 0.25
#: With less of a lead, the weights owe too much to a burst of errors to outlast it.
PROVEN_LEAD = 80


class ClassMixture(Mixture, Biases):
    arrays = (*Mixture.arrays, *Biases.arrays, "returns", "served", "lead")
    class_arrays = (*Biases.class_arrays, "linear", "delayed", "has_come")
    start = np.array([1.0, 1, 0, 0, 0, 0, 0, 0, 0, 0])
    #: The prior's biases and the weights both answer a passing error, so these take up what lasts.
    caution = 100

    def __init__(self, window: Window, target: TargetKind, evens: bool) -> None:
        Mixture.__init__(self, window, target, evens)
        Biases.__init__(self)
        shape = 0, len(window.embeddings) + 1
        self.linear, self.delayed = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        self.has_come, self.returns = np.zeros(0, np.bool_), np.zeros((), np.int64)
        self.weights[NEAREST] = FIRST_NEAREST
        #: The weights that answer, and their recent lead in log likelihood over the network.
        self.served, self.lead = self.weights.copy(), np.zeros(())

    def restart(self) -> None:
        if self.lead < PROVEN_LEAD:
            self.weights[:], self.served[:] = self.start, self.start
            self.curvature[:], self.biases[:] = RIDGE * np.eye(len(self.start)), 0

    def answer(self, slow: Slow) -> np.ndarray:
        size, search = int(self.window.size), self.window.search(slow.embedding)
        if not (size and self._trusts(search)):
            return _softmax(_of_network(slow).sum(0))
        readings = self._readings(slow, self.linear, search, size)
        logits = self.served.dot(readings) + self.biases[: len(slow.outputs)]
        return _softmax(logits - readings[COUNTS] if self.evens else logits)

    def _trusts(self, search: Search) -> bool:
        if int(self.returns) >= MIN_RETURNS:
            return True
        goes_on = search.distances.argmin() >= len(search.distances) - NEWEST
        return bool(goes_on and self.seen <= SHORT_RUN * self.has_come.sum())

    def observe(self, slow: Slow, label: int, amount: float, key: bytes) -> None:
        size = int(self.window.size)
        if int(self.returns) < MIN_RETURNS and size and self.window.labels[size - 1] != label:
            self.returns += self.has_come[label]
        super().observe(slow, label, amount, key)
        self.has_come[label] = True

    def _readings(self, slow: Slow, linear: np.ndarray, search: Search, end: int) -> np.ndarray:
        classes, labels = len(slow.outputs), self.window.labels[:end]
        found = np.zeros((len(self.start), classes))
        found[:LAST] = _of_network(slow)
        distances = search.distances[:end]
        for reader, weights in SHARES.items():
            found[reader] = _log_shares(labels[-len(weights) :], weights[-end:], classes)
        found[LINEAR] = self._applied(linear, self.window.in_use(slow.embedding), classes)
        nearest = found[NEAREST : NEAREST_OF_FEW + 1]
        nearest[:] = FAR
        np.minimum.at(nearest[0], labels, distances)
        np.minimum.at(nearest[1], labels[-FEW:], distances[-FEW:])
        np.negative(np.log(nearest), out=nearest)
        found[VOTES] = _log_shares(labels, search.closeness[:end], classes)
        found[WIDE_VOTES] = _log_shares(labels, np.sqrt(search.closeness[:end]), classes)
        found[COUNTS] = np.log1p(np.bincount(labels, minlength=classes))
        return found

    def _score(
        self, readings: np.ndarray, slow: Slow, label: int, amount: float, weight: float
    ) -> None:
        """No reader could have named a class whose first label had not yet come."""
        end = int(self.window.size) - int(self.lag)
        if self.has_come[label] and (not self.lag or label in self.window.labels[:end]):
            chances = _softmax(self.weights.dot(readings))
            given = _softmax(self.served.dot(readings) + self.biases[: len(chances)])
            self.compare(given[None], np.array([label]))
            served, alone = (
                math.log(_softmax(weights.dot(readings))[label] + 1e-9)
                for weights in (self.served, self.start)
            )
            self.lead[...] = DECAY * float(self.lead) + min(1, max(-1, served - alone))
            gain = math.log(chances[label] + 1e-9) - served
            self.served += (
                FOLLOWING * min(1, max(0, gain / FULL_GAIN)) * (self.weights - self.served)
            )
            centred = readings - readings.dot(chances)[:, None]
            ascent = centred[:, label]
            # The Hessian alone vanishes at a confident mistake, where the step would be wild.
            hessian = np.einsum("ik,jk->ij", centred * chances, centred)
            self._newton_step(weight * ascent, weight / 2 * (hessian + ascent * ascent[:, None]))

    def _at_votes(self, votes: np.ndarray, label: int, amount: float) -> np.ndarray:
        agrees = self.window.labels[: len(votes)] == label
        right = np.add.reduce(votes * agrees)
        return votes * ((right - agrees) / (right + 2 * FLOOR))

    def _linear_steps(self, outputs: np.ndarray, place: int) -> np.ndarray:
        steps = -LINEAR_RATE * _softmax(outputs)
        steps[self.window.labels[place]] += LINEAR_RATE
        return steps


def _of_network(slow: Slow) -> np.ndarray:
    found = np.zeros((2, len(slow.outputs)))
    found[NETWORK] = np.maximum((slow.outputs - slow.outputs.max()) * slow.scale, LOWEST_LOGIT)
    found[PRIOR] = 0 if slow.offsets is None else slow.offsets
    return found


def _log_shares(labels: np.ndarray, weights: np.ndarray, classes: int) -> np.ndarray:
    totals = np.bincount(labels, weights, classes)
    return np.log(totals / np.add.reduce(totals) + FLOOR / classes)


def _softmax(logits: np.ndarray) -> np.ndarray:
    chances = np.exp(logits - np.maximum.reduce(logits))
    return chances / np.add.reduce(chances)
