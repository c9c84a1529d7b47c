"""Which of the network's inputs each feature goes to, and each input's running statistics."""

import math
from typing import ClassVar

import numpy as np

from streamcl.core.errors import InvalidTypeError, InvalidValueError
from streamcl.core.state import Part, State
from streamcl.samples.features import ENTRY, MAX_FEATURES

MIN_COLUMNS, COLUMN_STEP = 16, 64
#: Room that a first dict leaves: for as many numbers again, and for each category's values.
COLUMNS_PER_NUMBER, COLUMNS_PER_CATEGORY, SPARE_COLUMNS = 3, 32, 64
#: One column in this many is kept for the keys that arrive after all the others are taken.
SHARED_ONE_IN = 4
#: A value counts as at most this many standard deviations from the mean, once there is a spread.
OUTLIER_SPREADS = 20
#: In sums that never fade, a wild value counts as this many: even 20 would outweigh 400 samples.
TAMED_SPREADS = 1
#: A column's first values are kept until it has this many, so that a wild one can be left out.
FIRST_VALUES, MIN_JUDGED = 15, 5
#: A column whose first value is larger than this is measured from it.
FAR_FROM_ZERO = 1000


def columns_for(first: np.ndarray) -> int:
    categories = int(first["category"].sum())
    wanted = COLUMNS_PER_NUMBER * (len(first) - categories) + COLUMNS_PER_CATEGORY * categories
    return min(MAX_FEATURES, COLUMN_STEP * math.ceil((wanted + SPARE_COLUMNS) / COLUMN_STEP))


class Columns(Part):
    """For vectors, whose places are their columns."""

    arrays: ClassVar[tuple[str, ...]] = (
        "samples",
        "counts",
        "means",
        "squares",
        "first",
        "origins",
    )

    def __init__(self, width: int) -> None:
        self.width = width
        self.samples = np.zeros((), np.int64)
        self.counts, self.means, self.squares = (np.zeros(width) for _ in range(3))
        self.first = np.full((FIRST_VALUES, width), np.nan)
        self.origins = np.zeros(width)

    @property
    def spreads(self) -> np.ndarray:
        return np.sqrt(self.squares / np.maximum(self.counts, 1))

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

    def observe(self, sample: np.ndarray) -> np.ndarray:
        """Welford's update, over the columns that are present. Returns the placed sample."""
        placed = self.placed(sample)
        values = placed.ravel()
        (present,) = (values == values).nonzero()
        values, counts, squares = values[present], self.counts[present] + 1, self.squares[present]
        steps = values - self.means[present]
        is_early = len(present) and counts[counts.argmin()] <= FIRST_VALUES
        # One wild value must not flatten a feature for good.
        if np.count_nonzero(steps * steps * counts > OUTLIER_SPREADS**2 * squares):
            bounded = (counts > FIRST_VALUES) & (squares > 0)
            reach = np.where(bounded, OUTLIER_SPREADS * np.sqrt(squares / counts), np.inf)
            steps = np.minimum(np.maximum(steps, -reach), reach)
        moves = steps / counts
        self.samples[...] = int(self.samples) + 1  # Arithmetic on a 0-d array takes longer.
        self.counts[present] = counts
        self.means[present] += moves
        self.squares[present] = squares + steps * (steps - moves)
        if is_early:
            early = counts <= FIRST_VALUES
            self._start_over(present[early], values[early], counts[early].astype(np.int64))
        return placed

    def bounds(self) -> np.ndarray:
        """4 × width: beyond the first two a value is wild, and counts as one of the last two.

        A column has none until it has a spread to judge by.
        """
        known = (self.counts >= FIRST_VALUES) & (self.squares > 0)
        reaches = [[-OUTLIER_SPREADS], [OUTLIER_SPREADS], [-TAMED_SPREADS], [TAMED_SPREADS]]
        return self.means + np.where(known, self.spreads, np.inf) * reaches

    def _start_over(self, columns: np.ndarray, values: np.ndarray, counts: np.ndarray) -> None:
        """From these columns' first values, without the few that lie far from the rest."""
        new = columns[is_new := (counts == 1) & (np.abs(values) > FAR_FROM_ZERO)]
        self.origins[new] = values[is_new].round()
        self.first[counts - 1, columns] = values
        first = self.first[:, columns]
        whole = np.count_nonzero(first == first, 0) == counts  # Else they have been erased.
        columns, first, counts = columns[whole], first[:, whole], counts[whole]
        middle = (counts - 1) // 2, np.arange(len(counts))
        distances = np.abs(first - np.sort(first, 0)[middle])
        usual = np.sort(distances, 0)[3 * (counts - 1) // 4, middle[1]]
        judged = (usual > 0) & (counts >= MIN_JUDGED)
        tame = np.where((distances > OUTLIER_SPREADS * usual) & judged, np.nan, first)
        self.means[columns] = np.nanmean(tame, 0)
        self.squares[columns] = np.nanvar(tame - self.means[columns], 0) * counts
        self.first[:, columns[counts == FIRST_VALUES]] = np.nan

    def standardisation(self) -> np.ndarray:
        """3 × width: a value becomes (value − mean) × scale + offset, and a missing one 0.

        The offset is the share of samples that lack the column, so that a category or a rare
        word still counts for being there.
        """
        seen, spreads = self.counts > 0, self.spreads
        # The mean of equal values is off by its rounding, which is no spread.
        scales = seen / np.where(spreads > 1e-30 + 1e-15 * np.abs(self.means), spreads, 1)
        offsets = seen * (1 - self.counts / self.samples)
        return np.array([self.means, scales, offsets])


class KeyedColumns(Columns):
    """For dicts. The first keys get a column each, and later ones are hashed into the last few."""

    arrays = (*Columns.arrays, "keys", "taken")

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.keys = np.zeros(width - width // SHARED_ONE_IN, np.int64)
        self.taken = np.zeros((), np.int64)
        self._places: dict[int, int] = {}
        #: The last keys that all had columns of their own, and those columns.
        self._last: tuple[list[int], list[int]] = [], []

    def check(self, sample: np.ndarray) -> None:
        if sample.dtype != ENTRY:
            raise InvalidTypeError("this learner takes dicts of features, not vectors")

    def placed(self, sample: np.ndarray) -> np.ndarray:
        self.check(sample)
        values, keys = np.full(self.width, np.nan), sample["key"].tolist()
        known, places = self._last
        if keys == known:
            values.put(places, sample["value"])
            return values.reshape(-1, 1, 1)
        # While there is room, no shared column has been seen, so a stranger in one counts as 0.
        own = len(self.keys)
        places = [self._places.get(key, own + key % (self.width - own)) for key in keys]
        if max(places, default=0) < own:
            self._last = keys, places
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
        keys = sample["key"].tolist()
        for key in keys if keys != self._last[0] else ():
            if key not in self._places and self.taken < len(self.keys):
                self.keys[place := int(self.taken)] = key
                self.taken += 1
                self._places[key] = place
        return super().observe(sample)

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._places = {key: place for place, key in enumerate(self.keys[: self.taken].tolist())}
