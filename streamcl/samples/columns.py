"""Which of the network's inputs each feature goes to, and each input's running statistics."""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from streamcl.core.errors import InvalidTypeError, InvalidValueError
from streamcl.core.jit import compiled
from streamcl.core.state import Part, State
from streamcl.rules.arrays import Spare, gathered
from streamcl.rules.columns import (
    FIRST_VALUES,
    MIN_JUDGED,
    OUTLIER_SPREADS,
    ColumnState,
    heal,
    limit,
    observe_columns,
    standardise,
)
from streamcl.samples.features import (
    CATEGORY,
    CODE,
    ENTRY,
    NUMBER,
    WORD,
    code_hash,
    field_of,
)
from streamcl.samples.ranges import UNFIT, Ranges
from streamcl.samples.values import MAX_FEATURES

MIN_COLUMNS, COLUMN_STEP = 16, 64
#: Room that a first dict leaves: for as many numbers again, and for each category's values.
COLUMNS_PER_NUMBER, COLUMNS_PER_CATEGORY, SPARE_COLUMNS = 3, 32, 64
#: One column in this many is kept for the keys that arrive after all the others are taken.
SHARED_ONE_IN = 4
#: In sums that never fade, a wild value counts as this many: even 20 would outweigh 400 samples.
TAMED_SPREADS = 1
#: A column whose first value is larger than this is measured from it.
FAR_FROM_ZERO = 1000


def columns_for(first: np.ndarray) -> int:
    numbers, codes, categories, _ = np.bincount(first["kind"], minlength=4).tolist()
    return int(columns_wanted(numbers, codes + categories))


def columns_wanted(numbers: Any, categories: Any) -> Any:
    """For one sample's counts, or for arrays of them."""
    wanted = COLUMNS_PER_NUMBER * numbers + COLUMNS_PER_CATEGORY * categories + SPARE_COLUMNS
    return np.minimum(MAX_FEATURES, COLUMN_STEP * -(-wanted // COLUMN_STEP))


class Columns(Part):
    """For vectors, whose places are their columns."""

    arrays: ClassVar[tuple[str, ...]] = (
        "samples",
        "counts",
        "means",
        "squares",
        "first",
        "origins",
        "healed",
    )

    def __init__(self, width: int) -> None:
        self.width = width
        self.samples = np.zeros((), np.int64)
        self.counts, self.means, self.squares = (np.zeros(width) for _ in range(3))
        #: NaN where there is room, and infinite where a value is no longer kept.
        self.first = np.full((FIRST_VALUES, width), np.nan)
        #: They stay 0 unless an owner measures from them.
        self.origins, self.keeps_origins = np.zeros(width), False
        #: Whether a wild value was taken out of the statistics, since its owner last cleared this.
        self.healed = np.zeros((), np.bool_)
        #: Empty unless it is surveyed.
        self.ranges = Ranges(0)

    @property
    def spreads(self) -> np.ndarray:
        return np.sqrt(self.squares / np.maximum(self.counts, 1))

    @property
    def is_surveyed(self) -> bool:
        return not len(self.first)

    def check(self, sample: np.ndarray) -> None:
        if sample.dtype == ENTRY:
            raise InvalidTypeError(f"this learner takes vectors of {self.width} numbers, not dicts")
        if len(sample) != self.width:
            raise InvalidValueError(
                f"this learner takes vectors of {self.width} numbers, not {len(sample)}"
            )

    def placed(self, sample: np.ndarray) -> np.ndarray:
        """width × 1 × 1 values, with NaN for the missing."""
        self.check(sample)
        return sample.reshape(-1, 1, 1)

    def unplaced(self, values: np.ndarray) -> np.ndarray:
        return values

    def state(self, spare: Spare = np.empty) -> ColumnState:
        own = {"is_surveyed": int(self.is_surveyed), "spare": spare(2 * FIRST_VALUES, np.float64)}
        return gathered(ColumnState, self, **own, **vars(self.ranges))

    def observe(self, sample: np.ndarray) -> np.ndarray:
        """Returns the placed sample."""
        values = (placed := self.placed(sample)).flatten()
        if self.keeps_origins:
            far = (self.counts == 0) & (np.abs(values) > FAR_FROM_ZERO)
            self.origins[far] = values[far].round()
        compiled(observe_columns)(self.state(), values, self.width)
        return placed

    def begin_surveys(self) -> Ranges:
        """They tell a wild value in place of the first values, and in fewer bytes."""
        self.first, self.ranges = self.first[:0].copy(), Ranges(self.width)
        return self.ranges

    def follow(self, columns: np.ndarray, usual: np.ndarray, unfit: float = UNFIT) -> None:
        running = np.array([self.means[columns], self.spreads[columns]])
        self.ranges.follow(columns, running, usual, unfit)

    def erase(self, kept: np.ndarray) -> np.ndarray:
        """Give up each single value that no row of `kept` has. Returns the columns with one."""
        self.origins *= self.keeps_origins
        lone = np.where((self.counts > 0) & (self.squares == 0), self.means, np.nan)
        traces = np.vstack([self.first, lone])
        is_private = np.zeros(traces.shape, bool)
        for values, found in zip(traces, is_private, strict=True):
            (columns,) = (np.isfinite(values) & (values != 0) & (values != 1)).nonzero()
            found[columns] = ~(kept[:, columns] == values[columns]).any(0)
        is_traced = is_private.any(0)
        if self.is_surveyed:
            is_few = (self.counts <= FIRST_VALUES) & (self.counts > (kept == kept).sum(0))
            is_traced |= self.ranges.narrow_to(kept) | is_few
        for column in (columns := np.flatnonzero(is_traced)):
            left = self.first[~is_private[:-1, column], column]
            self.first[:, column] = np.append(left, [np.nan] * (len(self.first) - len(left)))
            others, count = kept[~np.isnan(kept[:, column]), column], self.counts[column]
            # Among many values, of which few are left to go by, one is hidden well enough.
            if is_private[-1, column] or count <= max(FIRST_VALUES, 2 * len(others)):
                self.counts[column] = len(others) and max(len(others), count - 1)
                self.means[column] = others.mean() if len(others) else 0
                self.squares[column] = others.var() * self.counts[column] if len(others) else 0
        for column in () if self.is_surveyed else columns[self.counts[columns] >= MIN_JUDGED]:
            compiled(heal)(self.state(), column)
        return columns

    def bounds(self) -> np.ndarray:
        """4 × width: beyond the first two a value is wild, and counts as one of the last two.

        A column has none until it has a spread to judge by.
        """
        known = (self.counts >= FIRST_VALUES) & (self.squares > 0)
        reaches = [[-OUTLIER_SPREADS], [OUTLIER_SPREADS], [-TAMED_SPREADS], [TAMED_SPREADS]]
        return self.means + np.where(known, self.spreads, np.inf) * reaches

    def standardisation(self) -> np.ndarray:
        """3 × width: the means, the scales and the offsets."""
        compiled(standardise)(self.state(), self.width, found := np.empty(3 * self.width))
        return found.reshape(3, -1)

    def limits(self, standardisation: np.ndarray) -> np.ndarray:
        """4 × width, as `limit` gives them."""
        compiled(limit)(
            self.state(),
            self.width,
            standardisation.ravel(),
            found := np.empty(4 * self.width, np.float32),
        )
        return found.reshape(4, -1)


class KeyedColumns(Columns):
    """For dicts. The first keys get a column each, and later ones are hashed into the last few.

    A key whose numbers are codes is remembered by its complement, which takes a column that stays
    empty. So a plain number under that key is a category too, as in a row that has lost its types.
    """

    arrays = (*Columns.arrays, "keys", "taken", "reads_words")

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.keys = np.zeros(width - width // SHARED_ONE_IN, np.int64)
        self.taken, self.reads_words = np.zeros((), np.int64), np.ones((), np.bool_)
        self.places: dict[int, int] = {}
        #: The last keys that all had columns of their own, and those columns.
        self._last: tuple[list[int], list[int]] = [], []
        self._matched: Callable[[], np.ndarray | None] = _nothing

    def check(self, sample: np.ndarray) -> None:
        if sample.dtype != ENTRY:
            raise InvalidTypeError("this learner takes dicts of features, not vectors")

    def is_as_last(self, sample: np.ndarray) -> bool:
        """Whether it is of the same plain numbers as the last one that all had columns."""
        if self._matched() is sample:  # One sample is asked about several times.
            return True
        self.check(sample)
        keys = sample["key"].tolist()
        if matches := keys == self._last[0] and not (keys and sample["kind"][-1]):
            self._matched = weakref.ref(sample)
        return matches

    def decoded(self, sample: np.ndarray) -> np.ndarray:
        """With each code as a category, and with only the words that it reads."""
        entries = [
            (code_hash(key, value), 1.0, CATEGORY, field_of(key))
            if kind == CODE or (kind == NUMBER and ~key in self.places)
            else (key, value, kind, field)
            for key, value, kind, field in sample.tolist()
            if kind != WORD or self.reads_words
        ]
        return np.array(entries, ENTRY)

    def placed(self, sample: np.ndarray) -> np.ndarray:
        values = np.full(self.width, np.nan)
        if self.is_as_last(sample):
            values.put(self._last[1], sample["value"])
            return values.reshape(-1, 1, 1)
        sample, own = self.decoded(sample), len(self.keys)
        keys = sample["key"].tolist()
        # While there is room, no shared column has been seen, so a stranger in one counts as 0.
        places = [self.places.get(key, own + key % (self.width - own)) for key in keys]
        if max(places, default=0) < own:
            self._last, self._matched = (keys, places), _nothing
        values[places] = 0
        np.add.at(values, np.array(places, np.int64), sample["value"])
        return values.reshape(-1, 1, 1)

    def unplaced(self, values: np.ndarray) -> np.ndarray:
        """Keys that share a column cannot be told apart again, and are left out."""
        places = np.flatnonzero(~np.isnan(values[: self.taken]))
        entries = np.zeros(len(places), ENTRY)
        entries["key"], entries["value"] = self.keys[places], values[places]
        return entries

    def observe(self, sample: np.ndarray) -> np.ndarray:
        if not self.is_as_last(sample):
            self.note_codes(sample)
            self.admit(self.decoded(sample)["key"], len(self.keys))
        return super().observe(sample)

    def note_codes(self, sample: np.ndarray) -> None:
        self.admit(~sample["key"][sample["kind"] == CODE], len(self.keys))

    def admit(self, keys: np.ndarray, most_taken: int) -> None:
        for key in keys.tolist():
            if key not in self.places and self.taken < most_taken:
                self.keys[place := int(self.taken)] = key
                self.taken += 1
                self.places[key], self._last, self._matched = place, ([], []), _nothing

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.places = {key: place for place, key in enumerate(self.keys[: self.taken].tolist())}


def _nothing() -> None:
    pass
