"""What a runner measures about itself. None of it is learner state, so a restart clears it."""

import random
import time
from collections import deque
from typing import Any

import numpy as np
from prometheus_client import Histogram

from streamcl.core.ranking import NO_RANKING, ranking_scores
from streamcl.live.alarm import Alarm
from streamcl.live.history import History
from streamcl.live.source import Source

ACCURACY_WINDOW = 1000
#: While records wait, scoring takes about this share of learning's time, and one sample in at most
#: this many is scored. They are drawn at random, so that a burst is covered as evenly as a trickle.
SCORING_SHARE, MAX_WEIGHT = 0.05, 8
#: The first samples are all scored, since so few would give no figure.
ALWAYS_SCORED = 100
#: Ranking scores reach further back, to so many of the rarer class, within so many samples.
RARE_SAMPLES, MAX_RANKED = 100, 20_000
LATENCY_BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
LATENCIES = {
    "learn": "Time to learn a sample, with the updates that it set off.",
    "predict": "Time to answer a call.",
    "checkpoint": "Time to write a checkpoint.",
}
REASONS = ("invalid", "unmatched", "queue_full", "storage")


class Ranking:
    """For two classes: the newest probabilities of the second, the truths, and their weights."""

    def __init__(self) -> None:
        self._rows, self._count = np.zeros((0, 3)), 0

    def note(self, classes: list[Any], shares: list[Any], truth: Any, weight: float) -> None:
        if len(classes) != 2 or truth not in classes:
            self._count = 0
            return
        if len(self._rows) == self._count < MAX_RANKED:
            self._rows = np.resize(self._rows, (min(MAX_RANKED, 2 * self._count + 64), 3))
        chance = sum(share for label, share in shares if label == classes[1])
        self._rows[self._count % MAX_RANKED] = chance, truth == classes[1], weight
        self._count += 1

    def scores(self, classes: int) -> dict[str, float | None]:
        """It may be asked while another thread notes."""
        count = self._count
        if classes != 2 or not count:
            return dict(NO_RANKING)
        chances, truths, weights = np.roll(self._rows[:count], -count, 0)[::-1].T
        rarer = np.minimum(truths.cumsum(), (1 - truths).cumsum())
        end = max(weights.cumsum().searchsorted(ACCURACY_WINDOW), rarer.searchsorted(RARE_SAMPLES))
        return ranking_scores(chances[: end + 1], truths[: end + 1] > 0, weights[: end + 1])


class RunnerStats:
    def __init__(self, name: str) -> None:
        self.name = name
        self.histograms = {
            activity: Histogram(
                f"streamcl_{activity}_seconds",
                text,
                ["learner"],
                buckets=LATENCY_BOUNDS,
                registry=None,
            )
            for activity, text in LATENCIES.items()
        }
        self.latency = {activity: own.labels(name) for activity, own in self.histograms.items()}
        self.rejected = dict.fromkeys(REASONS, 0)
        self.unlabelled = self.unfunded = self.checkpoint_failures = self.drift_alarms = 0
        self.lost_letters = self.defaulted = 0
        self.history, self.ranking, self.alarm = History(), Ranking(), Alarm()
        #: The last sample's.
        self.horizon: int | None = None
        #: A broker's, where records come from one.
        self.source: Source | None = None
        #: When the checkpoint last held everything that was learned.
        self.saved_at = time.monotonic()
        #: For each of the newest samples, its score and how many it stands for; or 0 for both.
        self._outcomes: deque[tuple[float, float]] = deque(maxlen=ACCURACY_WINDOW)
        self._errors: Any = None
        self._chance = random.Random(0)
        self._seconds = dict.fromkeys(("learn", "score"), 0.0)

    @property
    def mean_score(self) -> float | None:
        outcomes = self._outcomes.copy()  # The writer may add to them meanwhile.
        total = sum(weight for _, weight in outcomes)
        return sum(score * weight for score, weight in outcomes) / total if total else None

    @property
    def scored(self) -> int:
        """How many of the newest samples the mean rests on."""
        return sum(weight > 0 for _, weight in self._outcomes.copy())

    def restart(self) -> None:
        """The scores so far were another learner's."""
        self._outcomes.clear()
        self._errors, self.ranking, self.alarm = None, Ranking(), Alarm()

    def draw_weight(self, busy: bool) -> float:
        """How many samples the next one's score will stand for; 0 if it is not to be scored."""
        wanted = self._seconds["score"] / (SCORING_SHARE * self._seconds["learn"] or 1)
        weight = (
            min(max(1, wanted), MAX_WEIGHT) if busy and len(self._outcomes) > ALWAYS_SCORED else 1
        )
        return weight if self._chance.random() * weight < 1 else 0

    def took(self, activity: str, seconds: float) -> None:
        self._seconds[activity] += 0.02 * (seconds - self._seconds[activity])

    def note(self, score: float, weight: float, metric: str) -> None:
        """ADWIN also notices a model getting better, which is no cause for alarm."""
        self._outcomes.append((score, weight) if weight and score == score else (0, 0))
        if not (metric == "accuracy" and weight):
            return
        if self._errors is None:
            from river.drift import ADWIN

            self._errors = ADWIN(clock=4)
        before = self._errors.estimation
        self._errors.update(1 - score)
        self.drift_alarms += self._errors.drift_detected and self._errors.estimation > before
