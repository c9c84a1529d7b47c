"""What a runner measures about itself. None of it is learner state, so a restart clears it."""

import time
from collections import deque

from prometheus_client import Histogram
from river.drift import ADWIN

ACCURACY_WINDOW = 1000
LATENCY_BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
LATENCIES = {
    "learn": "Time to learn a sample, with the updates that it set off.",
    "predict": "Time to answer a call, with its wait for the writer.",
    "checkpoint": "Time to write a checkpoint.",
}
REASONS = ("invalid", "unmatched", "queue_full", "storage")


class Monitor:
    def __init__(self) -> None:
        self.latency = {
            name: Histogram(f"streamcl_{name}_seconds", text, buckets=LATENCY_BOUNDS, registry=None)
            for name, text in LATENCIES.items()
        }
        self.rejected = dict.fromkeys(REASONS, 0)
        self.unlabelled = self.unfunded = self.drift_alarms = self.checkpoint_failures = 0
        #: When the checkpoint last held everything that was learned.
        self.saved_at = time.monotonic()
        self._outcomes: deque[float] = deque(maxlen=ACCURACY_WINDOW)
        self._errors = ADWIN()

    @property
    def accuracy(self) -> float | None:
        return sum(self._outcomes) / len(self._outcomes) if self._outcomes else None

    def score(self, right: float) -> None:
        """ADWIN also notices a model getting better, which is no cause for alarm."""
        self._outcomes.append(right)
        before = self._errors.estimation
        self._errors.update(1 - right)
        self.drift_alarms += self._errors.drift_detected and self._errors.estimation > before
