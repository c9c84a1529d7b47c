"""How much is spent on adapting: a purse that each arrival fills, except during a rest."""

import numpy as np

from streamcl.core.state import Part
from streamcl.recipes.adaptive.trials import Verdict

#: The purse holds this many arrivals' income at the most, so that no call does more work than that.
SAVED_ARRIVALS = 2
#: Between two trials, training gets so many times a trial's price: at first, and once it has won.
TRAINING_PER_TRIAL = 2, 3
#: The first trial waits for this many samples, and each other for this share of the store more.
MIN_SAMPLES, MIN_GROWTH = 48, 1 / 30
#: A trial fails only on the evidence of this many samples, and rests begin with so many failures.
FAILING_EVIDENCE, PATIENCE = 200, 3
#: A rest ends after this many samples of new classes or with high losses; twice as many each time.
WAKING_SAMPLES = 32
#: The recent loss reaches back over this many samples, and is high at that many times the usual.
RECENT_SAMPLES, HIGH_LOSS = 100, 2


class Pace(Part):
    arrays = (
        *("clock", "purse", "trained", "tried_at", "rest_until", "classes", "news", "wakings"),
        *("income", "failures", "loss", "usual_loss"),
    )

    def __init__(self) -> None:
        #: The arrivals so far, the FLOPs at hand, and those spent on training since the last trial.
        self.clock, self.purse, self.trained, self.tried_at = _zeros(np.int64)
        #: Of a rest: the classes at its start, and the samples since that speak for ending it.
        self.rest_until, self.classes, self.news, self.wakings = _zeros(np.int64)
        self.income, self.failures, self.loss, self.usual_loss = _zeros(np.float64)

    @property
    def rests(self) -> bool:
        return bool(self.clock < self.rest_until)

    def earn(self, flops: int, label: int) -> None:
        """With an arrival. A long text may cost a budget in FLOPs more than it brings."""
        self.clock += 1
        self.income += (flops - self.income) / min(int(self.clock), RECENT_SAMPLES)
        if not self.rests:
            self.purse[...] = min(self.purse + flops, SAVED_ARRIVALS * max(0, int(self.income)))
            return
        self.news += (label >= self.classes) | (self.loss > HIGH_LOSS * self.usual_loss)
        if self.news >= WAKING_SAMPLES * 2.0**self.wakings:
            self.wakings += 1
            self.wake()

    def note_loss(self, loss: float) -> None:
        self.loss += (loss - self.loss) / min(int(self.clock), RECENT_SAMPLES)

    def wake(self) -> None:
        self.rest_until[...] = 0

    def wants_trial(self, flops: int, stored: int, has_won: bool) -> bool:
        """A short budget would never catch up with the store, so doubling it is enough."""
        since = self.clock - self.tried_at
        share = 1 / 2 if 2 * since >= stored else TRAINING_PER_TRIAL[has_won]
        has_grown = stored >= MIN_SAMPLES and since >= MIN_GROWTH * stored
        return bool(has_grown and self.trained >= share * flops)

    def begin_trial(self) -> None:
        self.trained[...], self.tried_at[...] = 0, self.clock

    def judge(self, verdict: Verdict, is_adapted: bool, classes: int) -> None:
        """A near miss counts less. Each failure doubles the rest, up to twice the stream so far."""
        if is_adapted:
            self.failures[...], self.wakings[...] = 0, 0
        elif verdict.evidence >= FAILING_EVIDENCE:
            self.failures += np.clip(3 / 4 - verdict.lead / 2, 1 / 8, 1)
        if self.failures >= PATIENCE:
            length = self.clock * min(2, 2 ** (self.failures - PATIENCE - 1))
            self.rest_until[...], self.purse[...] = self.clock + length, 0
            self.classes[...], self.news[...], self.usual_loss[...] = classes, 0, self.loss


def _zeros(dtype: type) -> list[np.ndarray]:
    return [np.zeros((), dtype) for _ in range(4)]
