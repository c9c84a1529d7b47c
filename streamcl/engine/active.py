"""Active learning: a sample is worth a label if its doubt ranks high among the recent ones'.

The learned samples cannot set the bar, since they are just those that passed it. So it keeps the
doubts of the samples that it was asked about.

A table's most doubted rows are often mere noise, and would teach a small network too high a rate.
There a sample's chance only rises with its doubt, and its label is weighed by the inverse of that
chance (Beygelzimer, Dasgupta and Langford, 2009).
"""

import math

import numpy as np

from streamcl.core.state import Part, State
from streamcl.samples.keys import key_hash
from streamcl.samples.kind import INPUTS, Encoded

KEPT_DOUBTS = 96
#: Where it asks in proportion to the doubt, this share of the labels is asked for at random.
EVEN_SHARE = 1 / 4
#: So many wanted samples may wait for their labels, and one for each so many spare bytes.
MAX_WANTED, SPARE_NBYTES_EACH = 1024, 2**14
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
        own, recent, chance = self._take(doubt)
        ahead = np.sum(recent > own) + chance * (np.sum(recent == own) + 1)
        return bool(ahead < share * (len(recent) + 1))

    def drawn(self, doubt: float, share: float) -> float:
        """The weight of its label, or 0 if that is not wanted. The doubt is a logarithm."""
        own, recent, chance = self._take(doubt)
        wanted = _chance_of_first(np.append(own, recent).astype(float), share)
        return share / wanted if chance < wanted else 0

    def _take(self, doubt: float) -> tuple[np.float16, np.ndarray, float]:
        """Returns it as it is kept, the ones before it, and a number from 0 to 1."""
        asked, own = int(self.asked), np.float16(min(max(doubt, -6e4), 6e4))
        recent = self.doubts[:asked].copy()
        self.doubts[asked % KEPT_DOUBTS], self.asked[...] = own, asked + 1
        return own, recent, asked * _GOLDEN % 1


class Wanted(Part):
    """The weights of the last samples whose labels were wanted, by their digests."""

    item = "evidence"

    def __init__(self) -> None:
        self.most, self.weights = 0, dict[int, float]()

    def allow(self, spare_nbytes: float) -> None:
        self.most = min(MAX_WANTED, int(spare_nbytes / SPARE_NBYTES_EACH))

    def add(self, values: np.ndarray, weight: float) -> None:
        self.weights[_digest(values)] = float(np.float32(weight))
        if len(self.weights) > self.most:
            del self.weights[next(iter(self.weights))]

    def weighed(self, sample: Encoded) -> Encoded:
        weight = sample.weight * self.weights.pop(_digest(sample.fields[INPUTS]), 1)
        return sample._replace(weight=float(np.float32(weight)))

    def nbytes(self, class_rows: int) -> int:
        return 12 * self.most

    def state_dict(self) -> State:
        digests, weights = list(self.weights), list(self.weights.values())
        tables = {"digests": np.array(digests, np.int64), "weights": np.array(weights, np.float32)}
        return tables | {"most": self.most}

    def load_state_dict(self, state: State) -> None:
        self.most = state["most"]
        self.weights = dict(zip(state["digests"].tolist(), state["weights"].tolist(), strict=True))


def _digest(values: np.ndarray) -> int:
    return key_hash(values.tobytes())


def _chance_of_first(doubts: np.ndarray, share: float) -> float:
    """Beyond an even part, the chances are in proportion to the doubts, and at most 1."""
    sizes, least = np.exp(doubts - doubts.max()) + 1e-12, EVEN_SHARE * share
    if share in (0, 1):
        return share
    room, ranked = len(sizes) * (share - least) / (1 - least), -np.sort(-sizes)
    # If the largest so many are certain, the others share what is left.
    factor = ((room - np.arange(len(sizes))) / ranked[::-1].cumsum()[::-1]).max()
    return least + (1 - least) * min(1, factor * sizes[0])
