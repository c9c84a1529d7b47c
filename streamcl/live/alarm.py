"""Noticing that some classes have suddenly gone wrong, as after a batch of bad labels.

The learner soon agrees with the new labels, so the mean accuracy hardly shows it.
"""

import time
from collections import Counter, defaultdict, deque
from typing import Any

from scipy.special import bdtrc

from streamcl.learner.state import LearnerState
from streamcl.samples.labels import Label

#: A class's newest answers are held against at least so many of its earlier ones.
NEWEST, MIN_EARLIER, MAX_EARLIER = 12, 20, 500
#: So many of them must be the same mistake, by a chance of less than this.
MIN_MISTAKES, CHANCE = 5, 1e-6
#: An alarm ends after this many samples, or with a rollback.
LASTS = 10_000


class _Answers:
    def __init__(self) -> None:
        self.newest = deque[tuple[Any, int]]()
        self.earlier = self.wrong = 0.0


class Alarm:
    def __init__(self) -> None:
        self._by_class = defaultdict[Label, _Answers](_Answers)
        #: The labels, the time, and how many samples had been learned before the first mistake.
        self._raised: tuple[list[Any], float, int] | None = None
        self._followed: int | None = None

    def note(self, truth: Any, answer: Any, samples: int) -> bool:
        """For one class a sample. Returns whether it has raised the alarm."""
        own = self._by_class[truth]
        own.newest.append((answer, samples))
        if len(own.newest) > NEWEST:
            kept = min(1, MAX_EARLIER / (own.earlier + 1))
            own.wrong = kept * (own.wrong + (own.newest.popleft()[0] != truth))
            own.earlier = kept * (own.earlier + 1)
        if answer == truth or own.earlier < MIN_EARLIER:
            return False
        count = Counter(given for given, _ in own.newest)[answer]
        rate = (own.wrong + 1) / (own.earlier + 2)
        if count < MIN_MISTAKES or bdtrc(count - 1, len(own.newest), rate) > CHANCE:
            return False
        first = next(at for given, at in own.newest if given == answer)
        return self._raise([truth, answer], first, samples)

    def follow(self, state: LearnerState) -> bool:
        """The learner's own test has more patience, and sees slower changes."""
        if not ((engine := state.engine) and engine.monitor and engine.monitor.drift):
            return False
        drift, before = engine.monitor.drift.state, self._followed
        self._followed = int(drift.alarm_at)
        if before in (None, self._followed):
            return False
        indices = (int(drift.tried_label), int(drift.tried_guess))
        labels = state.target.classes(engine.labels[index] for index in indices if index >= 0)
        return self._raise(labels, int(drift.changed_at) - 1, engine.ledger.samples)

    def status(
        self, samples: int, classes: list[Label], snapshots: list[dict[str, Any]]
    ) -> dict[str, Any] | None:
        if not self._raised or samples - self._raised[2] > LASTS:
            return None
        labels, raised_at, before = self._raised
        earlier = [one["name"] for one in snapshots if one["samples"] <= before]
        return {
            "labels": [label for label in labels if label in classes],
            "time": raised_at,
            "samples": before,
            "snapshot": earlier[-1] if earlier else None,
        }

    def _raise(self, labels: list[Any], before: int, samples: int) -> bool:
        if is_new := not self._raised or samples - self._raised[2] > LASTS:
            self._raised = [], time.time(), before
        assert self._raised
        known, raised_at, first = self._raised
        self._raised = list(dict.fromkeys([*known, *labels])), raised_at, min(first, before)
        return is_new
