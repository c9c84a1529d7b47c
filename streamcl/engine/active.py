"""Active learning: a sample is worth a label if its doubt ranks high among the recent ones'.

The learned samples cannot set the bar, since they are just those that passed it. So it keeps the
doubts of the samples that it was asked about.
"""

import math

import numpy as np

from streamcl.core.state import Part

KEPT_DOUBTS = 96
_GOLDEN = (math.sqrt(5) - 1) / 2


class RecentDoubts(Part):
    arrays = ("doubts", "asked")

    def __init__(self) -> None:
        self.doubts, self.asked = np.zeros(KEPT_DOUBTS, np.float16), np.zeros((), np.int64)

    def nbytes(self, class_rows: int) -> int:
        """They fit in what the byte budget sets aside for counters."""
        return 0

    def wants(self, doubt: float, share: float) -> bool:
        """A conformal test, which keeps any share exactly. Ties are broken evenly, in turn."""
        asked, own = int(self.asked), np.float16(min(max(doubt, -6e4), 6e4))
        recent = self.doubts[:asked]
        ahead = np.sum(recent > own) + (asked * _GOLDEN % 1) * (np.sum(recent == own) + 1)
        self.doubts[asked % KEPT_DOUBTS], self.asked[...] = own, asked + 1
        return bool(ahead < share * (len(recent) + 1))
