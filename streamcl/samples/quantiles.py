"""What a sample of a table's rows says of each column: its usual range, and edges for its bins."""

import numpy as np

#: A column gets this many bins where there is room, and none unless it can have the second number.
MAX_BINS, MIN_BINS = 32, 4
#: Nothing is said of a column with fewer values than this.
MIN_VALUES = 8
#: Usual values lie within this many times the distance between the outer quintiles, from their
#: middle. In that, one value counts for the second number's share of the rows at the most.
FENCE, COMMONEST = 5, 1 / 8


class Quantiles:
    """A value counts for one bin's share at the most, so that a common one hides no others."""

    def __init__(self, rows: np.ndarray) -> None:
        #: A row for each column, in order, with the missing values last.
        self.values = np.sort(rows.T)
        self.counts = np.count_nonzero(self.values == self.values, axis=1)
        is_first = self._differ_from(1)
        self.distinct = np.count_nonzero(is_first, axis=1)
        counted = self._differ_from(max(1, len(rows) // MAX_BINS))
        counted = np.where(self.distinct[:, None] > MAX_BINS + 1, counted, is_first)
        self._counted = counted

    def at(self, shares: np.ndarray) -> np.ndarray:
        """A row for each column. It means nothing for one without values."""
        return self._at(shares, self._counted)

    def usual(self) -> np.ndarray:
        """The mean and the spread without the far values. The spread is 0 where it is unknown."""
        counted = self._differ_from(max(MIN_VALUES, int(COMMONEST * self.values.shape[1])))
        low, high = np.split(self._at(np.array([0.2, 0.8]), counted), 2, 1)
        values, middle = self.values, (low + high) / 2
        is_usual = np.abs(values - middle) <= FENCE * (high - low)
        counts = np.count_nonzero(is_usual, axis=1)
        offsets = np.where(is_usual, values - middle, 0)
        means = offsets.sum(1) / np.maximum(counts, 1)
        variances = np.einsum("ij,ij->i", offsets, offsets) / np.maximum(counts, 1) - means**2
        return np.array(
            [middle[:, 0] + means, np.sqrt(variances.clip(0)) * (counts >= MIN_VALUES / 2)]
        )

    def _at(self, shares: np.ndarray, counted: np.ndarray) -> np.ndarray:
        lengths = np.count_nonzero(counted, axis=1)[:, None]
        places = lengths.cumsum(0) - lengths + ((lengths - 1) * shares).round().astype(np.int64)
        return np.append(self.values[counted], np.nan)[places]

    def _differ_from(self, earlier: int) -> np.ndarray:
        found = self.values == self.values
        found[:, earlier:] &= self.values[:, earlier:] != self.values[:, :-earlier]
        return found


def power_above(values: np.ndarray) -> np.ndarray:
    """Of two, so that a limit does not give away the one value that has set it."""
    return np.ldexp(1.0, np.frexp(values)[1])
