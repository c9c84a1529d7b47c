"""How the answers fared that were made before their labels came: for thresholds and intervals."""

import numpy as np
from scipy.special import expit

from streamcl.core.jit import compiled
from streamcl.core.state import Part, State
from streamcl.rules import chances, intervals
from streamcl.rules.arrays import Spare, gathered
from streamcl.rules.chances import BINS, ChanceState
from streamcl.rules.columns import ScaleState
from streamcl.rules.intervals import IntervalState

#: The most of the spare bytes that it may take.
BYTE_SHARE = 1 / 32
#: A precision must rest on this many samples. It may fall short by the second number.
MIN_SUPPORT, SLACK = 5, 1e-3


class Chances(Part):
    """The first classes have counts, as far as its bytes go."""

    item = "evidence"
    class_arrays = ("hits", "totals", "seen", "held")
    CLASS_NBYTES = 8 * (BINS + 1)

    def __init__(self) -> None:
        self.most = 0
        self.hits, self.totals = (np.zeros((0, BINS), np.float32) for _ in range(2))
        self.seen, self.held = (np.zeros(0, np.float32) for _ in range(2))
        self._class_rows = 0

    def state(self, classes: int, spare: Spare = np.empty) -> ChanceState:
        own = spare(classes, np.float64)
        return gathered(ChanceState, self, classes=len(self.seen), chances=own)

    def threshold(self, label: int, precision: float | None, recall: float | None) -> float | None:
        """The lowest that reaches the precision, or the highest that reaches the recall."""
        if not self.held[label]:
            return None
        own, right, given = self.totals[label], *self._from_the_top(label)
        if recall is not None:
            places = np.flatnonzero(right >= (recall - SLACK) * right[0])[-1:]
        else:
            is_supported = given * self.held[label] >= MIN_SUPPORT * right[0]
            is_precise = right >= ((precision or 0) - SLACK) * given
            places = np.flatnonzero(is_supported & is_precise & (own > SLACK * given))[:1]
        if not len(places):
            return None
        return float(places[0] and expit(chances.LOWEST + chances.STEP * places[0]))

    def fade(self, kept: float) -> None:
        """The counts soon give way to new ones, and serve until then."""
        self.seen *= kept

    def flops(self, classes: int, width: int) -> int:
        return self.most and chances.CLASS_FLOPS * classes + chances.FADING_FLOPS

    def rows(self, name: str, class_rows: int) -> int:
        return min(class_rows, self.most)

    def grow(self, class_rows: int) -> None:
        self._class_rows = class_rows
        super().grow(class_rows)

    def allow(self, spare_nbytes: float) -> None:
        self._resize(int(BYTE_SHARE * spare_nbytes / self.CLASS_NBYTES))

    def drop_class(self, index: int, into: int | None) -> None:
        """A merged class gets other probabilities than either part did."""
        if into is not None and into < len(self.seen):
            self.seen[into] = 0
        super().drop_class(index, into)

    def state_dict(self) -> State:
        return super().state_dict() | {"most": self.most}

    def load_state_dict(self, state: State) -> None:
        self._resize(state["most"])
        if len(state["seen"]):
            super().load_state_dict(state)

    def _resize(self, most: int) -> None:
        self.most = most
        vars(self).update({name: getattr(self, name)[:0] for name in self.class_arrays})
        self.grow(self._class_rows)

    def _from_the_top(self, label: int) -> list[np.ndarray]:
        return [t[label, ::-1].cumsum(dtype=float)[::-1] for t in (self.hits, self.totals)]


class Errors(Part):
    """Its arrays are empty where there are no bytes for them."""

    item = "evidence"
    arrays = ("counts", "steering", "sums", "knots", "slopes", "centres")
    SIZES = (
        intervals.BINS,
        len(intervals.MISSES),
        4,
        2 * intervals.KNOTS,
        *[2 * intervals.FOLDED] * 2,
    )
    NBYTES = 4 * (sum(SIZES) + sum(SIZES[1:3]))
    sums: np.ndarray

    def __init__(self) -> None:
        self._resize(False)

    def state(self, spare: Spare = np.empty) -> IntervalState:
        own = spare(2 * intervals.FOLDED, np.float32)
        return gathered(IntervalState, self, is_kept=int(self.is_kept), features=own)

    def observe(
        self, scale: ScaleState, embedding: np.ndarray, sample: tuple[float, float, float]
    ) -> None:
        """As `note_error`."""
        compiled(intervals.note_error)(self.state(), scale, embedding, len(embedding), sample)

    def half_width(
        self, scale: ScaleState, embedding: np.ndarray, answer: float, coverage: float
    ) -> float:
        asked = answer, coverage
        return compiled(intervals.half_width)(self.state(), scale, embedding, len(embedding), asked)

    def fade(self, kept: float) -> None:
        if self.is_kept and (seen := self.sums[intervals.SEEN]) > intervals.MAX_REACH / 10:
            self.sums[intervals.SEEN] = max(seen * kept, intervals.MAX_REACH / 10)

    def flops(self, classes: int, width: int) -> int:
        return self.is_kept * (
            intervals.VALUE_FLOPS * min(width, intervals.FOLDED) + intervals.COUNT_FLOPS
        )

    def allow(self, spare_nbytes: float) -> None:
        self._resize(BYTE_SHARE * spare_nbytes >= self.NBYTES)

    def state_dict(self) -> State:
        return super().state_dict() | {"is_kept": self.is_kept}

    def load_state_dict(self, state: State) -> None:
        self._resize(state["is_kept"])
        if len(state["sums"]):
            super().load_state_dict(state)

    def _resize(self, is_kept: bool) -> None:
        self.is_kept = bool(is_kept)
        for name, size in zip(self.arrays, self.SIZES, strict=True):
            dtype = np.float64 if name in ("steering", "sums") else np.float32
            setattr(self, name, np.zeros(size * is_kept, dtype))
