"""The rules of the window and of the quick readers in numpy, as oracles."""

import math
from collections import namedtuple

import numpy as np
from numpy_monitor import NumpyBiases

from streamcl.engine.recent.of_classes import ClassMixture
from streamcl.engine.recent.of_numbers import NumberMixture
from streamcl.engine.recent.window import Window
from streamcl.rules import of_classes
from streamcl.rules.mixture import CLASS_RATE, DECAY, FEW, IN_HINDSIGHT, NUMBER_RATE, RIDGE
from streamcl.rules.of_classes import (
    COUNTS,
    FAR,
    FLOOR,
    FOLLOWING,
    FULL_GAIN,
    LAST,
    LATELY,
    LINEAR,
    LOWEST_LOGIT,
    MIN_RETURNS,
    NEAREST,
    NEAREST_OF_FEW,
    NETWORK,
    NEWEST,
    PRIOR,
    SHORT_RUN,
    VOTES,
    WIDE_VOTES,
)
from streamcl.rules.of_numbers import FADINGS
from streamcl.rules.window import (
    DROPPED_SHARE,
    MAX_LOG_WEIGHT,
    METRIC_DECAY,
    METRIC_RATE,
    MUTED,
    NEAR,
)
from streamcl.samples.keys import key_hash

SHARES = dict(zip((LAST, LATELY), of_classes.FADINGS, strict=True))
Search = namedtuple("Search", "roots sums distances closeness")


class NumpyWindow(Window):
    def in_use(self, embedding):
        return embedding.take(self.order[: int(self.used)])

    def search(self, embedding):
        """By the fractional norm of 1/2, in which a few coordinates far off count for little."""
        used, size = (int(self.used), int(self.size))
        roots = self.embeddings[:used, :size] - self.in_use(embedding)[:, None]
        np.sqrt(np.abs(roots, out=roots), out=roots)
        sums = np.einsum("i,ij->j", np.exp(self.metric[:used]), roots) + np.float32(1e-09)
        distances = np.square(sums, dtype=np.float64)
        distances *= size / (np.add.reduce(distances) or 1)
        distances += NEAR
        np.putmask(distances, self.muted[:size], MUTED)
        return Search(roots, sums, distances, 1 / np.square(np.square(distances)))

    def reweigh(self, search, at_votes):
        """Neighbourhood components analysis (Goldberger et al., 2004), on a diagonal.

        `at_votes` is a loss's gradient at the logarithms of the oldest samples' votes.
        """
        metric, end = (self.metric[: len(search.roots)], len(at_votes))
        pulls = (8 * METRIC_RATE * at_votes / search.sums[:end]).astype(np.float32)
        metric += np.exp(metric) * np.einsum("ij,j->i", search.roots[:, :end], pulls)
        metric -= np.add.reduce(metric) / max(1, len(metric))
        np.minimum(np.maximum(METRIC_DECAY * metric, -MAX_LOG_WEIGHT), MAX_LOG_WEIGHT, out=metric)

    def add(self, embedding, label, key, amounts):
        if (size := int(self.size)) == len(self.labels):
            self.keep(np.arange(size) >= max(1, DROPPED_SHARE * size))
            size = int(self.size)
        unused = self.order[int(self.used) :]
        if count := np.count_nonzero(values := embedding.take(unused)):
            unused[:] = unused[np.argsort(values == 0, kind="stable")]
            self.used += count
        self.embeddings[: int(self.used), size], self.labels[size] = (self.in_use(embedding), label)
        self.keys[size], self.amounts[:, size] = (key_hash(key), amounts)
        self.size[...] = size + 1


class NumpyMixture:
    def observe(self, slow, label, amount, key):
        """Take a sample that the network has yet to learn."""
        if not np.isfinite(np.add.reduce(slow.outputs) + np.add.reduce(slow.embedding)):
            return
        window, outputs = (self.window, len(slow.outputs))
        linear = self._linear_of_then(outputs)
        if (end := (int(window.size) - int(self.lag))) > 0:
            search = window.search(slow.embedding)
            weight = 1 if search.distances.argmin() < end else IN_HINDSIGHT
            self._score(self._readings(slow, linear, search, end), slow, label, amount, weight)
            votes = search.closeness[:end]
            window.reweigh(search, self._at_votes(votes / np.add.reduce(votes), label, amount))
        window.add(slow.embedding, label, key, self._amounts(slow, amount))
        self.seen[...] = seen = int(self.seen) + 1
        length = float(np.add.reduce(slow.embedding**2))
        self.length[...] = float(self.length) + (length - float(self.length)) / min(seen, 200)
        self._teach(self.linear, int(window.size) - 1, outputs)

    def _linear_of_then(self, outputs):
        """The delayed copy learns each sample once it is old enough. It catches up gradually."""
        lag, behind, size = (int(self.lag), int(self.behind), int(self.window.size))
        if not lag:
            self.behind[...] = 0
            return self.linear
        if not behind:
            self.delayed[:] = self.linear
        for _ in range(min(2, behind - lag)):
            self._teach(self.delayed, max(0, size - behind), outputs)
            behind -= 1
        self.behind[...] = behind + 1
        return self.delayed

    def _teach(self, linear, place, outputs):
        """One step of normalised gradient descent, on a sample of the window."""
        used = int(self.window.used)
        embedding = self.window.embeddings[:used, place]
        steps = self._linear_steps(self._applied(linear, embedding, outputs), place)
        length = max(float(self.length), float(np.add.reduce(embedding**2)) / 2, 1e-06)
        linear[: len(steps), :used] += steps[:, None] * (embedding / length)
        linear[: len(steps), -1] += steps / 10

    def _applied(self, linear, embedding, outputs):
        """To the coordinates that are in use."""
        used = len(embedding)
        return np.einsum("ij,j->i", linear[:outputs, :used], embedding) + linear[:outputs, -1]

    def _newton_step(self, ascent, curvature):
        fading = (1 - DECAY) * RIDGE
        self.curvature *= DECAY
        self.curvature += curvature
        self.curvature.flat[:: len(ascent) + 1] += fading
        self.weights += np.linalg.solve(
            self.curvature, ascent - fading * (self.weights - self.start)
        )

    def _amounts(self, slow, amount):
        return (0, 0)


class NumpyClassMixture(NumpyMixture, NumpyBiases, ClassMixture):
    def answer(self, slow):
        size, search = (int(self.window.size), self.window.search(slow.embedding))
        if not (size and self._trusts(search)):
            return _softmax(_of_network(slow).sum(0))
        readings = self._readings(slow, self.linear, search, size)
        logits = self.served.dot(readings) + self.biases[: len(slow.outputs)]
        return _softmax(logits - readings[COUNTS] if self.evens else logits)

    def _trusts(self, search):
        if int(self.returns) >= MIN_RETURNS:
            return True
        goes_on = search.distances.argmin() >= len(search.distances) - NEWEST
        return bool(goes_on and self.seen <= SHORT_RUN * self.has_come.sum())

    def observe(self, slow, label, amount, key):
        size = int(self.window.size)
        if int(self.returns) < MIN_RETURNS and size and (self.window.labels[size - 1] != label):
            self.returns += self.has_come[label]
        super().observe(slow, label, amount, key)
        self.has_come[label] = True

    def _readings(self, slow, linear, search, end):
        classes, labels = (len(slow.outputs), self.window.labels[:end])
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

    def _score(self, readings, slow, label, amount, weight):
        """No reader could have named a class whose first label had not yet come."""
        end = int(self.window.size) - int(self.lag)
        if self.has_come[label] and (not self.lag or label in self.window.labels[:end]):
            chances = _softmax(self.weights.dot(readings))
            given = _softmax(self.served.dot(readings) + self.biases[: len(chances)])
            self.compare(given[None], np.array([label]))
            served, alone = (
                math.log(_softmax(weights.dot(readings))[label] + 1e-09)
                for weights in (self.served, self.start)
            )
            self.lead[...] = DECAY * float(self.lead) + min(1, max(-1, served - alone))
            gain = math.log(chances[label] + 1e-09) - served
            self.served += (
                FOLLOWING * min(1, max(0, gain / FULL_GAIN)) * (self.weights - self.served)
            )
            centred = readings - readings.dot(chances)[:, None]
            ascent = centred[:, label]
            hessian = np.einsum("ik,jk->ij", centred * chances, centred)
            self._newton_step(weight * ascent, weight / 2 * (hessian + ascent * ascent[:, None]))

    def _at_votes(self, votes, label, amount):
        agrees = self.window.labels[: len(votes)] == label
        right = np.add.reduce(votes * agrees)
        return votes * ((right - agrees) / (right + 2 * FLOOR))

    def _linear_steps(self, outputs, place):
        steps = -CLASS_RATE * _softmax(outputs)
        steps[self.window.labels[place]] += CLASS_RATE
        return steps


def _of_network(slow):
    found = np.zeros((2, len(slow.outputs)))
    found[NETWORK] = np.maximum((slow.outputs - slow.outputs.max()) * slow.scale, LOWEST_LOGIT)
    found[PRIOR] = 0 if slow.offsets is None else slow.offsets
    return found


def _log_shares(labels, weights, classes):
    totals = np.bincount(labels, weights, classes)
    return np.log(totals / np.add.reduce(totals) + FLOOR / classes)


def _softmax(logits):
    chances = np.exp(logits - np.maximum.reduce(logits))
    return chances / np.add.reduce(chances)


class NumpyNumberMixture(NumpyMixture, NumberMixture):
    def answer(self, slow):
        found = self.target.decode(slow.outputs[None], 1)[0]
        if size := int(self.window.size):
            search = self.window.search(slow.embedding)
            correction = self.weights.dot(self._readings(slow, self.linear, search, size))
            found += correction * self.target.standardisation()[1]
        return found

    def _readings(self, slow, linear, search, end):
        targets, answers = self.target.standard(self.window.amounts[:, :end]).reshape(2, -1)
        errors, own, found = (targets - answers, float(slow.outputs[0]), list[float]())
        for weights in FADINGS:
            found += (_mean(targets, weights[-end:]) - own, _mean(errors, weights[-end:]))
        closeness = search.closeness[:end]
        found += (_mean(targets, closeness) - own, _mean(errors, closeness))
        found.append(_mean(errors, closeness[-FEW:]))
        mean, spread = self.target.standardisation()
        weights = FADINGS[0][-end:]
        size = _mean(abs(answers[-len(weights) :] + mean / spread), weights)
        found.append(found[1] * (min(3, (abs(own + mean / spread) + 0.1) / (size + 0.1)) - 1))
        return np.array(
            [*found, *self._applied(linear, self.window.in_use(slow.embedding), 1) - [own, 0]]
        )

    def _score(self, readings, slow, label, amount, weight):
        error = self._standard(amount) - slow.outputs[0] - self.weights.dot(readings)
        rate = max(1 - DECAY, 4 / (int(self.seen) + 4))
        self.noise += rate * (error**2 + 1e-12 - self.noise)
        weight /= float(self.noise)
        self._newton_step(weight * error * readings, weight * readings * readings[:, None])

    def _at_votes(self, votes, label, amount):
        """Of the squared error, over what the voters' own spread leads one to expect."""
        targets = self.target.standard(self.window.amounts[0, : len(votes)])
        offsets = targets - (mean := np.add.reduce(votes * targets))
        error = mean - self._standard(amount)
        return votes * offsets * (error / (error**2 + np.add.reduce(votes * offsets**2) + 1e-12))

    def _standard(self, amount):
        return float(self.target.standard(np.array([amount]))[0])

    def _applied(self, linear, embedding, outputs):
        return super()._applied(linear, embedding, len(linear))

    def _linear_steps(self, outputs, place):
        target, answer = self.target.standard(self.window.amounts[:, place])
        return NUMBER_RATE * (np.array([target, target - answer]) - outputs)

    def _amounts(self, slow, amount):
        return (amount, float(self.target.decode(slow.outputs[None], 1)[0, 0]))


def _mean(values, weights):
    """Of as many of the newest as there are weights."""
    return float(np.add.reduce(values[-len(weights) :] * weights) / np.add.reduce(weights))
