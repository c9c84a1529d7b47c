"""What a surveyed column has beside its running statistics: its range, and a robust scale."""

import math

import numpy as np

from streamcl.core.state import Part

#: A running spread is unfit once it is off by this factor.
UNFIT = 2


class Ranges(Part):
    arrays = ("lowest", "highest", "records", "centres", "spans")

    def __init__(self, width: int) -> None:
        self.lowest, self.highest = np.full(width, np.inf), np.full(width, -np.inf)
        #: The recent share of values that have widened the range.
        self.records = np.zeros(width, np.float32)
        #: A mean and a spread that stand in for the running ones; 0 where those are fit.
        self.centres, self.spans = np.zeros(width), np.zeros(width)

    def follow(
        self, columns: np.ndarray, running: np.ndarray, usual: np.ndarray, unfit: float = UNFIT
    ) -> None:
        """Both are these columns' means and spreads. A `usual` spread of 0 says nothing."""
        means, spreads = usual

        def fit(centres: np.ndarray, spans: np.ndarray, factor: float) -> np.ndarray:
            is_near = np.abs(centres - means) <= factor / 2 * spreads
            return is_near & (spans <= factor * spreads) & (spreads <= factor * spans)

        # Each is held to a closer standard while the other is in use, so that they seldom swap.
        centres, spans, closer = self.centres[columns], self.spans[columns], math.sqrt(unfit)
        runs = fit(running[0], running[1], closer) | (spans == 0) & fit(
            running[0], running[1], unfit
        )
        changes = (spreads > 0) & (runs | ~fit(centres, spans, closer))
        self.centres[columns[changes]], self.spans[columns[changes]] = (usual * ~runs)[:, changes]

    def narrow_to(self, kept: np.ndarray) -> np.ndarray:
        """Returns whether each column has lost an end."""
        before = self.lowest.copy(), self.highest.copy()
        self.lowest[:] = np.fmin.reduce(kept, initial=np.inf)
        self.highest[:] = np.fmax.reduce(kept, initial=-np.inf)
        return np.array((self.lowest > before[0]) | (self.highest < before[1]))
