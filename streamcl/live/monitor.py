"""What a runner measures about itself. None of it is learner state, so a restart clears it."""

import threading
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from river.drift import ADWIN

ACCURACY_WINDOW = 1000
LATENCY_BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
REASONS = ("invalid", "unmatched", "queue_full", "storage")


class Latency:
    def __init__(self) -> None:
        self.counts = [0] * (len(LATENCY_BOUNDS) + 1)
        self.seconds = 0.0
        self._lock = threading.Lock()

    def observe(self, seconds: float) -> None:
        with self._lock:
            self.counts[bisect_left(LATENCY_BOUNDS, seconds)] += 1
            self.seconds += seconds

    @contextmanager
    def timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.observe(time.perf_counter() - started)


class Monitor:
    def __init__(self) -> None:
        self.latency = {name: Latency() for name in ("learn", "predict", "checkpoint")}
        self.rejected = dict.fromkeys(REASONS, 0)
        self.unlabelled = self.unfunded = self.drift_alarms = self.checkpoint_failures = 0
        #: When the checkpoint last held everything that was learned.
        self.saved_at = time.monotonic()
        self._outcomes: deque[bool] = deque(maxlen=ACCURACY_WINDOW)
        self._errors = ADWIN()

    @property
    def accuracy(self) -> float | None:
        return sum(self._outcomes) / len(self._outcomes) if self._outcomes else None

    def score(self, right: bool) -> None:
        """ADWIN also notices a model getting better, which is no cause for alarm."""
        self._outcomes.append(right)
        before = self._errors.estimation
        self._errors.update(not right)
        self.drift_alarms += self._errors.drift_detected and self._errors.estimation > before
