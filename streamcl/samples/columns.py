"""Which of the network's inputs each feature goes to, and each input's running statistics."""

import math
from typing import ClassVar

import numpy as np

from streamcl.core.errors import InvalidTypeError, InvalidValueError
from streamcl.core.state import Part, State
from streamcl.samples.features import ENTRY, MAX_FEATURES

LEAST_COLUMNS, COLUMN_STEP = 16, 64
#: Room that a first dict leaves: for as many numbers again, and for each category's values.
COLUMNS_PER_NUMBER, COLUMNS_PER_CATEGORY, SPARE_COLUMNS = 3, 32, 64
#: One column in this many is kept for the keys that arrive after all the others are taken.
SHARED_ONE_IN = 4
#: A value counts as at most this many standard deviations from the mean, once there is a spread.
OUTLIER_SPREADS, OUTLIER_AFTER = 100, 30


def columns_for(first: np.ndarray) -> int:
    categories = int(first["category"].sum())
    wanted = COLUMNS_PER_NUMBER * (len(first) - categories) + COLUMNS_PER_CATEGORY * categories
    return min(MAX_FEATURES, COLUMN_STEP * math.ceil((wanted + SPARE_COLUMNS) / COLUMN_STEP))


class Columns(Part):
    """For vectors, whose places are their columns."""

    arrays: ClassVar[tuple[str, ...]] = ("samples", "counts", "means", "squares")

    def __init__(self, width: int) -> None:
        self.width = width
        self.samples = np.zeros((), np.int64)
        self.counts, self.means, self.squares = (np.zeros(width) for _ in range(3))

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

    def observe(self, sample: np.ndarray) -> np.ndarray:
        """Welford's update, over the columns that are present. Returns the placed sample."""
        placed = self.placed(sample)
        present = np.flatnonzero(~np.isnan(placed))
        counts, squares = self.counts[present] + 1, self.squares[present]
        steps = placed[present, 0, 0] - self.means[present]
        # One wild value must not flatten a feature for good.
        bounded = (counts > OUTLIER_AFTER) & (squares > 0)
        reach = np.where(bounded, OUTLIER_SPREADS * np.sqrt(squares / counts), np.inf)
        steps = np.minimum(np.maximum(steps, -reach), reach)
        self.samples += 1
        self.counts[present] = counts
        self.means[present] += steps / counts
        self.squares[present] += steps**2 * (1 - 1 / counts)
        return placed

    def standardisation(self) -> np.ndarray:
        """3 × width: a value becomes (value − mean) × scale + offset, and a missing one 0.

        The offset is the share of samples that lack the column, so that a category or a rare
        word still counts for being there.
        """
        seen = self.counts > 0
        spreads = np.sqrt(self.squares / np.maximum(self.counts, 1))
        scales = seen / np.where(spreads > 1e-30, spreads, 1)
        offsets = seen * (1 - self.counts / self.samples)
        return np.array([self.means, scales, offsets], np.float32)


class KeyedColumns(Columns):
    """For dicts. The first keys get a column each, and later ones are hashed into the last few."""

    arrays = (*Columns.arrays, "keys", "taken")

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.keys = np.zeros(width - width // SHARED_ONE_IN, np.int64)
        self.taken = np.zeros((), np.int64)
        self._places: dict[int, int] = {}

    def check(self, sample: np.ndarray) -> None:
        if sample.dtype != ENTRY:
            raise InvalidTypeError("this learner takes dicts of features, not vectors")

    def placed(self, sample: np.ndarray) -> np.ndarray:
        self.check(sample)
        own = len(self.keys)
        # While there is room, no shared column has been seen, so a stranger in one counts as 0.
        places = [
            self._places.get(key, own + key % (self.width - own)) for key in sample["key"].tolist()
        ]
        values = np.full(self.width, np.nan, np.float32)
        values[places] = 0
        np.add.at(values, np.array(places, np.int64), sample["value"])
        return values.reshape(-1, 1, 1)

    def observe(self, sample: np.ndarray) -> np.ndarray:
        for key in sample["key"].tolist():
            if key not in self._places and self.taken < len(self.keys):
                self._places[key] = int(self.taken)
                self.keys[self.taken] = key
                self.taken += 1
        return super().observe(sample)

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._places = {key: place for place, key in enumerate(self.keys[: self.taken].tolist())}
