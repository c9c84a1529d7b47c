"""A log of predictions, in which River's Page-Hinkley test looks for a class's errors to rise."""

from typing import Any, NamedTuple

import numpy as np

from streamcl.core.state import Part, State

#: After an alarm, each of a class's next this many predictions may bring the evidence.
SUSPECT_FOR = 300
#: The log likelihood ratio that a rise needs, and the class's predictions before it.
MIN_EVIDENCE, MIN_BEFORE = 10, 20
#: No fewer errors are a rise, however sure the class was. For numbers, they are this share or more.
MIN_ERRORS, MIN_RATE_OF_NUMBERS = 6, 0.25
#: Where errors come in runs, each says less. Their spread is measured in blocks of this many.
BLOCK = 16
#: A backbone in training must take a class for another more often than for itself, by this many
#: standard deviations.
MIN_LEAD = 2
#: The class that most of this many newest errors went to is the one that is looked at.
NEWEST_ERRORS = 16
DETECTOR: dict[str, Any] = {"delta": 0.03, "threshold": 2.5, "alpha": 0.9999}


class Rise(NamedTuple):
    """Since the arrival `start`, samples of `label` are more often taken for `guess`."""

    label: int
    guess: int
    start: int
    #: The share of them that is.
    rate: float


class ErrorLog(Part):
    """The detectors' state is private to River, so their input is saved, and is replayed."""

    arrays = ("labels", "guesses", "arrivals", "logged")
    #: The errors to let pass, before the next look for a rise.
    class_arrays = ("patience",)

    def __init__(self, kept: int, unsteady: bool = False) -> None:
        #: Whether the predictions come from a backbone in training, whose confusions come and go.
        self.unsteady = unsteady
        self.labels, self.guesses = np.zeros(kept, np.int32), np.zeros(kept, np.int32)
        self.arrivals, self.logged = np.zeros(kept, np.uint32), np.zeros((), np.int64)
        self.patience = np.zeros(0, np.int32)
        #: By class. None until they are next needed, once the log has changed otherwise.
        self.detectors: dict[int, Any] | None = None
        self._suspicion: dict[int, int] = {}

    def observe(self, labels: np.ndarray, guesses: np.ndarray, arrivals: np.ndarray) -> Rise | None:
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

    def since(self, start: int, guess: int | None) -> tuple[np.ndarray, np.ndarray]:
        """The arrivals from `start` on with that guess, or with any, and which were wrong."""
        labels, guesses, arrivals = self._entries()
        chosen = (arrivals >= start) & (True if guess is None else guesses == guess)
        return arrivals[chosen], (labels != guesses)[chosen]

    def clear(self, classes: list[int]) -> None:
        self._keep(~np.isin(self._entries()[0], classes))
        self.patience[classes] = 0

    def drop_class(self, index: int, into: int | None) -> None:
        super().drop_class(index, into)
        self._keep(np.zeros(self.logged, np.bool_))

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._keep(np.ones(self.logged, np.bool_))

    def _entries(self) -> list[np.ndarray]:
        return [column[: self.logged] for column in (self.labels, self.guesses, self.arrivals)]

    def _keep(self, kept: np.ndarray) -> None:
        entries, count = [column[kept] for column in self._entries()], np.count_nonzero(kept)
        for column, values in zip((self.labels, self.guesses, self.arrivals), entries, strict=True):
            column[:count], column[count:] = values, 0
        self.logged[...], self.detectors = count, None

    def _replay(self) -> None:
        self.detectors, self._suspicion = {}, {}
        for label, guess in zip(*(column.tolist() for column in self._entries()[:2]), strict=True):
            self._detect(label, guess)

    def _detect(self, label: int, guess: int) -> bool:
        """Whether it is an error of a class under suspicion."""
        assert self.detectors is not None
        if label not in self.detectors:
            from river.drift import PageHinkley

            self.detectors[label] = PageHinkley(MIN_BEFORE, mode="up", **DETECTOR)
        (detector := self.detectors[label]).update(wrong := label != guess)
        left = SUSPECT_FOR if detector.drift_detected else self._suspicion.get(label, 0) - 1
        self._suspicion[label] = left
        return wrong and left > 0

    def _rise(self, label: int) -> Rise | None:
        """At the likeliest point for one rate of confusion to have given way to a higher one."""
        labels, guesses, arrivals = self._entries()
        own = labels == label
        newest = guesses[own & (guesses != label)][-NEWEST_ERRORS:]
        guess = int(np.bincount(newest + 1).argmax()) - 1
        (splits,) = (own & (guesses == guess)).nonzero()
        before, total = np.cumsum(own)[splits] - 1, int(own.sum())
        evidence = _evidence(before, total) * (before >= MIN_BEFORE)
        # A class that is new or growing takes samples from its neighbours, but its guesses get no
        # worse. One that has left the stream has no record to compare with.
        if (labels == guess).any():
            guessed = np.cumsum(guesses == guess)
            evidence = np.minimum(evidence, _evidence(guessed[splits] - 1, guessed[-1]))
        # Errors that only go to another class than they did are no rise.
        wrong = np.cumsum(own & (guesses != label))
        earlier = wrong[splits] - 1
        evidence *= (wrong[-1] - earlier) * before > earlier * (total - before)
        errors = np.arange(len(splits), 0, -1)
        if guess < 0:
            evidence *= errors >= MIN_RATE_OF_NUMBERS * (total - before)
        if self.unsteady and guess >= 0:
            # It has its old samples by heart, so no trial on them could clear it.
            right = np.cumsum(own & (guesses == label))
            kept = right[-1] - right[splits]
            evidence *= errors - kept > MIN_LEAD * np.sqrt(errors + kept)
        if errors[best := evidence.argmax()] < MIN_ERRORS and evidence[best] >= MIN_EVIDENCE:
            return None
        of_all = _dispersion((labels != guesses)[: splits[best]])
        evidence /= max(of_all, _dispersion((guesses[own] == guess)[: before[best]]))
        if evidence[best] < MIN_EVIDENCE:
            each = np.log(2 + total / len(splits))  # about the most that one more error can add
            self.patience[label] = (MIN_EVIDENCE - evidence[best]) / each / 2
            return None
        rate = (len(splits) - best) / (total - before[best])
        return Rise(label, guess, int(arrivals[splits[best]]), float(rate))


def _dispersion(hits: np.ndarray) -> float:
    """How many times as much their count differs between neighbouring blocks as by chance.

    Neighbours are compared, so that a learner's steady improvement does not count.
    """
    counts = hits[len(hits) % BLOCK :].reshape(-1, BLOCK).sum(1)
    if len(counts) < 4:
        return 1
    by_chance = np.mean(counts * (BLOCK - counts)) / (BLOCK - 1)
    return max(1, np.mean(np.diff(counts) ** 2) / 2 / (by_chance + 0.25))


def _evidence(before: np.ndarray, tries: int) -> np.ndarray:
    """For each hit, after `before` of the tries: the log likelihood ratio of a rise from there."""
    count = len(before)
    hits, after = np.arange(count), tries - before
    ratios = _fit(hits, before) + _fit(count - hits, after) - _fit(count, tries)
    return ratios * ((count - hits) * before > hits * after)


def _fit(hits: Any, tries: Any) -> np.ndarray:
    """The log likelihood of so many hits, at their own rate."""
    rate = np.clip(hits / np.maximum(tries, 1), 1e-9, 1 - 1e-9)
    return hits * np.log(rate) + (tries - hits) * np.log1p(-rate)
