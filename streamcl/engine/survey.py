"""A look at some stored rows now and then, from which a table's columns get their scales and bins.

The memory is the sketch of each column's quantiles. So the sketch takes no bytes, follows a change
of rule, and holds nothing that was forgotten.
"""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction

import numpy as np

from streamcl.budget.ledger import Bill
from streamcl.core.devices import download, upload
from streamcl.core.state import Part
from streamcl.engine.components import TrainContext
from streamcl.engine.predictor import StorePredictor
from streamcl.memory.store import ARRIVED
from streamcl.networks.binned import Rebinning, binned_layer
from streamcl.samples.kind import INPUTS

#: It looks at this many rows that are spread over the memory, and at so many of the newest.
SPREAD_ROWS, NEWEST_ROWS = 768, 256
#: It looks at this many targets, so that a rare kind is among them.
TARGETS = 2**14
#: Far targets are held against this many usual ones, up to the second number of them.
USUAL_ROWS, FAR_ROWS = 128, 64
#: Far targets are real if some input sets their rows apart by this many standard errors.
APART = 6
#: It waits for as many samples as there have been, up to the second number. That
#: is doubled from the third on. After a new column it waits no longer than the last.
MIN_WAIT, MAX_WAIT, LONG_STREAM, NEW_COLUMN_WAIT = 8, 512, 8192, 32
#: Before this many samples, it waits the least, since one wild value still spoils a scale.
YOUNG = 32
#: It takes at most this share of a budget in FLOPs. The second number is its price for each value.
SHARE, VALUE_FLOPS = 0.05, 40


class Survey(Part):
    arrays = ("due_at",)

    def __init__(self, context: TrainContext, stored: StorePredictor) -> None:
        self.weights, self.store, self.stored = context.weights, context.memory.store, stored
        self.inputs, self.target = context.weights.network.inputs, context.target
        self.flops_per_sample = context.flops_per_sample or math.inf
        self.due_at = np.full((), MIN_WAIT, np.int64)
        self.inputs.begin_surveys(with_line=bool(self.target.scale_state()))
        if self.inputs.line:
            self.target.begin_surveys()

    def hasten(self, samples: int) -> None:
        """A new column has come."""
        self.due_at[...] = min(int(self.due_at), samples + NEW_COLUMN_WAIT)

    def max_flops(self, samples: int) -> int:
        """0 unless it is due."""
        if samples < self.due_at:
            return 0
        size = self.store.size
        flops = self.inputs.survey_flops(min(size, SPREAD_ROWS + NEWEST_ROWS + FAR_ROWS))
        return flops + VALUE_FLOPS * min(size, TARGETS) + self._examining_flops()

    def resolve(self, samples: int, rate: Callable[[], Fraction]) -> Iterator[Bill]:
        if not (flops := self.max_flops(samples)):
            return
        yield Bill({"statistics": flops - self._examining_flops() + self._look(samples)})
        wait = samples if samples >= YOUNG else MIN_WAIT
        wait = min(wait, MAX_WAIT * (1 + (samples >= LONG_STREAM)))
        paid_after = math.ceil(flops / (SHARE * self.flops_per_sample))
        self.due_at[...] = samples + max(wait, paid_after)

    @np.errstate(all="ignore")
    def erase(self, kept: np.ndarray) -> None:
        """Drop any single value that is not among these rows."""
        self._follow(self.inputs.erase_edges(kept))

    @np.errstate(all="ignore")
    def _look(self, samples: int) -> int:
        """Returns the FLOPs of any passes that it has made."""
        store = self.store
        trusted = np.arange(store.size) if (some := store.trusted()) is None else some
        slots, amounts, passes = _spread(trusted, SPREAD_ROWS), None, 0
        if ARRIVED in store.columns:
            newest = np.flatnonzero(store.column(ARRIVED) > max(0, samples % 2**32 - NEWEST_ROWS))
            slots = np.union1d(slots, newest[-NEWEST_ROWS:])
        fair = slots
        if (values := self.target.values(store.filled())) is not None and self.inputs.line:
            amounts = download(values).ravel()
            far, passes = self._survey_targets(_spread(trusted, TARGETS), amounts)
            slots = np.union1d(slots, far)
            amounts = np.where(self.target.is_wild(amounts[slots]), np.nan, amounts[slots])
        rows = store.fields[INPUTS].index_select(0, upload(slots, store.device))
        is_fair = None if len(slots) == len(fair) else np.isin(slots, fair)
        self._follow(self.inputs.survey(download(self.inputs.columns_of(rows)), amounts, is_fair))
        return passes

    def _survey_targets(self, slots: np.ndarray, amounts: np.ndarray) -> tuple[np.ndarray, int]:
        """Returns some slots whose targets lie far out and are real; and the passes' FLOPs."""
        is_far = self.target.far_among(amounts[slots])
        far, usual = _spread(slots[is_far], FAR_ROWS), _spread(slots[~is_far], USUAL_ROWS)
        are_real, passes = False, 0
        if min(len(far), len(usual)) >= 3:
            passes = self.stored.flops(len(both := np.append(far, usual)))
            rows = self.stored.embeddings(self.store, both)
            # A lasting change sets them apart by their time alone.
            times = self.store.marks()[both].argsort().argsort() / len(both)
            apart, others = np.split(np.column_stack([rows, times]), [len(far)])
            gaps = np.abs(np.median(apart, 0) - others.mean(0)) / others.std(0).clip(0.05)
            are_real = gaps.max() * math.sqrt(len(far)) > APART
        self.target.survey(amounts[slots], is_far, are_real)
        return far if are_real else far[:0], passes

    def _examining_flops(self) -> int:
        rows = min(self.store.size, USUAL_ROWS + FAR_ROWS)
        return self.stored.flops(rows) if self.inputs.line else 0

    def _follow(self, change: Rebinning | None) -> None:
        if not change:
            return
        weights = self.weights
        for network in (weights.network, *(copy.network for copy in weights.copies().values())):
            if layer := binned_layer(network.backbone):
                layer.rebin(change)
        assert weights.optimizer
        for table in (weights.optimizer.means, weights.optimizer.squares):
            for name in (name for name in table if name.endswith(".bin_weight")):
                change.moments(table[name])


def _spread(slots: np.ndarray, most: int) -> np.ndarray:
    """Evenly, but with no period that the stream might share."""
    if len(slots) <= most:
        return slots
    steps = np.arange(most)
    return slots[((steps + steps * 0.6180339887 % 1) * len(slots) / most).astype(np.int64)]
