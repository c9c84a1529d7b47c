"""The prior's, the calibration's and the drift test's rules in numpy, as oracles."""

import numpy as np
from river.drift import PageHinkley

from streamcl.engine.monitor.calibration import Calibration
from streamcl.engine.monitor.error_log import ErrorLog, Rise
from streamcl.engine.monitor.novelty import NoveltyScore, squared_distances
from streamcl.engine.prior import ClassPrior
from streamcl.rules.calibration import (
    DISTRUST,
    FACTORS,
    MAX_LOSS,
    MAX_REACH,
    MIN_REACH,
    NEWEST_SHARE,
)
from streamcl.rules.drift import (
    ALPHA,
    BLOCK,
    DELTA,
    MIN_BEFORE,
    MIN_ERRORS,
    MIN_EVIDENCE,
    MIN_LEAD,
    MIN_RATE_OF_NUMBERS,
    NEWEST_ERRORS,
    SUSPECT_FOR,
    THRESHOLD,
)
from streamcl.rules.novelty import MEAN_ROWS
from streamcl.rules.prior import GROWTH, LATENESS, MAX_BIAS, NEW_SAMPLES, TREND, TURNOVER

DETECTOR = {"delta": DELTA, "threshold": THRESHOLD, "alpha": ALPHA}


class NumpyBiases:
    def compare(self, chances, labels):
        """A Newton step, from the probabilities that it gave to samples not yet learned."""
        (rows, classes), expected = (chances.shape, np.add.reduce(chances))
        biases, information = (self.biases[:classes], self.information[:classes])
        self.predictions[...] = seen = float(self.predictions) + rows
        information *= (1 - rows / (seen + rows)) ** 2
        information += expected - np.add.reduce(chances * chances)
        biases += (np.bincount(labels, minlength=classes) - expected) / (
            information + self.caution * classes
        )
        np.minimum(np.maximum(biases, -MAX_BIAS), MAX_BIAS, out=biases)


class NumpyPrior(NumpyBiases, ClassPrior):
    def observe(self, label, arrival):
        count = self.counts.item(label)
        if not count or arrival < self.first.item(label):
            self.first[label] = arrival
        self.counts[label], self.last[label] = (count + 1, max(arrival, self.last.item(label)))
        self.times[label] = self.times.item(label) + arrival
        self.growth[...] = self.growth.item() + 1 / (count + 1)

    def compare_logits(self, logits, factor, labels, weights):
        logits = logits * factor
        chances = np.exp(
            logits - np.maximum.reduce(logits, 1)[:, None] + self.offsets[: logits.shape[1]]
        )
        self.compare(chances / np.add.reduce(chances, 1)[:, None], labels)

    def settle(self):
        if float(self.growth) < GROWTH:
            return
        self.growth[...], self.offsets[:] = (0, 0)
        if not len(known := np.flatnonzero(self.counts)):
            return
        counts, first, last = (self.counts[known], self.first[known], self.last[known])
        now, means, weights = (last.max(), self.times[known] / counts, counts / counts.sum())
        alone = np.maximum(now - first + 1, len(known))
        own = np.maximum(counts - 1, 1) / np.where(last > first, last - first, alone)
        shares = np.log(own)
        usual = (weights * np.minimum(shares, 0)).sum()
        np.minimum(shares, np.maximum(usual, np.log(weights)), out=shares)
        turnover = np.interp(2 * (weights * abs(means / (now + 1) - 0.5)).sum(), TURNOVER, (0, 1))
        trends = abs((means - first + 0.5) / (now - first + 1) - 0.5) + 0.3 / np.sqrt(counts)
        novelty = np.interp(first * own, LATENESS, (0, 1)) / (1 + (counts / NEW_SAMPLES) ** 2)
        unsteady = np.maximum(turnover * np.interp(trends, TREND, (0, 1)), novelty)
        shares += unsteady * (usual - shares) + (1 - turnover) * self.biases[known]
        self.offsets[known] = shares - shares.max()


class NumpyCalibration(Calibration):
    def observe(self, logits, labels, weights, prior=None):
        """The `prior`'s offsets are added after the factor."""
        gaps = np.maximum(logits - logits.max(1, keepdims=True), -1000000.0)
        scaled = np.maximum(gaps.T[:, :, None] * FACTORS, -60)
        if prior is not None:
            scaled += prior[: len(scaled), None, None].astype(np.float32)
        losses = np.log(np.exp(scaled).sum(0)) - scaled[labels, np.arange(len(labels))]
        reach = min(max(NEWEST_SHARE * int(self.observed), MIN_REACH), MAX_REACH)
        self.observed[...] = int(self.observed) + len(labels)
        self.losses *= (1 - 1 / reach) ** len(labels)
        self.losses += weights @ np.minimum(losses, MAX_LOSS)

    def settle(self):
        """Until the evidence says otherwise, the factor is 1."""
        self.factor[...] = FACTORS[(self.losses + DISTRUST).argmin()]


class NumpyNovelty(NoveltyScore):
    def distances(self, embeddings):
        means = self.means[self.counts > 0]
        return (
            squared_distances(embeddings, means).min(1) if len(means) else np.zeros(len(embeddings))
        )

    def score(self, embeddings, labels):
        distances, scored = self.distances(embeddings)[self.counts[labels] > 1], int(self.scored)
        self.scores.put(np.arange(scored, scored + len(distances)), distances, mode="wrap")
        self.scored[...] = scored + len(distances)

    def observe(self, embeddings, labels):
        same = labels[:, None] == labels
        np.add.at(self.counts, labels, 1)
        reach = np.maximum(np.minimum(self.counts[labels], MEAN_ROWS), same.sum(1))
        self.means[labels] += (same / reach) @ (embeddings - self.means[labels])


class NumpyErrorLog(ErrorLog):
    detectors = None

    def observe(self, labels, guesses, arrivals):
        suspects = {}
        for entry in zip(labels.tolist(), guesses.tolist(), arrivals.tolist(), strict=True):
            if (place := int(self.logged)) == len(self.labels):
                self._keep(np.arange(place) >= place // 4)
                place = int(self.logged)
            if self.detectors is None:
                self._replay()
            self.labels[place], self.guesses[place], self.arrivals[place] = entry
            self.logged[...] = place + 1
            if self._detect(*entry[:2]):
                suspects[entry[0]] = True
        for label in suspects:
            if self.patience[label]:
                self.patience[label] -= 1
            elif rise := self._rise(label):
                return rise
        return None

    def _keep(self, kept):
        entries, count = ([column[kept] for column in self._entries()], np.count_nonzero(kept))
        for column, values in zip((self.labels, self.guesses, self.arrivals), entries, strict=True):
            column[:count], column[count:] = (values, 0)
        self.logged[...], self.detectors = (count, None)

    def _replay(self):
        self.detectors, self._suspicion = ({}, {})
        for label, guess in zip(*(column.tolist() for column in self._entries()[:2]), strict=True):
            self._detect(label, guess)

    def _detect(self, label, guess):
        """Whether it is an error of a class under suspicion."""
        assert self.detectors is not None
        if label not in self.detectors:
            self.detectors[label] = PageHinkley(MIN_BEFORE, mode="up", **DETECTOR)
        (detector := self.detectors[label]).update(wrong := (label != guess))
        left = SUSPECT_FOR if detector.drift_detected else self._suspicion.get(label, 0) - 1
        self._suspicion[label] = left
        return wrong and left > 0

    def _rise(self, label):
        """At the likeliest point for one rate of confusion to have given way to a higher one."""
        labels, guesses, arrivals = self._entries()
        own = labels == label
        newest = guesses[own & (guesses != label)][-NEWEST_ERRORS:]
        guess = int(np.bincount(newest + 1).argmax()) - 1
        (splits,) = (own & (guesses == guess)).nonzero()
        before, total = (np.cumsum(own)[splits] - 1, int(own.sum()))
        evidence = _evidence(before, total) * (before >= MIN_BEFORE)
        if (labels == guess).any():
            guessed = np.cumsum(guesses == guess)
            evidence = np.minimum(evidence, _evidence(guessed[splits] - 1, guessed[-1]))
        wrong = np.cumsum(own & (guesses != label))
        earlier = wrong[splits] - 1
        evidence *= (wrong[-1] - earlier) * before > earlier * (total - before)
        errors = np.arange(len(splits), 0, -1)
        if guess < 0:
            evidence *= errors >= MIN_RATE_OF_NUMBERS * (total - before)
        if self.unsteady and guess >= 0:
            right = np.cumsum(own & (guesses == label))
            kept = right[-1] - right[splits]
            evidence *= errors - kept > MIN_LEAD * np.sqrt(errors + kept)
        if errors[(best := evidence.argmax())] < MIN_ERRORS and evidence[best] >= MIN_EVIDENCE:
            return None
        of_all = _dispersion((labels != guesses)[: splits[best]])
        evidence /= max(of_all, _dispersion((guesses[own] == guess)[: before[best]]))
        if evidence[best] < MIN_EVIDENCE:
            each = np.log(2 + total / len(splits))
            self.patience[label] = (MIN_EVIDENCE - evidence[best]) / each / 2
            return None
        rate = (len(splits) - best) / (total - before[best])
        return Rise(label, guess, int(arrivals[splits[best]]), float(rate))


def _dispersion(hits):
    """How many times as much their count differs between neighbouring blocks as by chance.

    Neighbours are compared, so that a learner's steady improvement does not count.
    """
    counts = hits[len(hits) % BLOCK :].reshape(-1, BLOCK).sum(1)
    if len(counts) < 4:
        return 1
    by_chance = np.mean(counts * (BLOCK - counts)) / (BLOCK - 1)
    return max(1, np.mean(np.diff(counts) ** 2) / 2 / (by_chance + 0.25))


def _evidence(before, tries):
    """For each hit, after `before` of the tries: the log likelihood ratio of a rise from there."""
    count = len(before)
    hits, after = (np.arange(count), tries - before)
    ratios = _fit(hits, before) + _fit(count - hits, after) - _fit(count, tries)
    return ratios * ((count - hits) * before > hits * after)


def _fit(hits, tries):
    """The log likelihood of so many hits, at their own rate."""
    rate = np.clip(hits / np.maximum(tries, 1), 1e-09, 1 - 1e-09)
    return hits * np.log(rate) + (tries - hits) * np.log1p(-rate)
