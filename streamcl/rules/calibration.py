"""Each temperature's log loss on the recent predictions. The one with the least is used."""

import math
from typing import NamedTuple

import numpy as np

from streamcl.rules.arrays import F32, F64, I32, I64, decayed, fill, highest

#: The factors that are tried, in thirds of an octave.
FACTORS = np.exp2(np.arange(-24, 10, dtype=np.float32) / 3).astype(np.float64)
#: Until the evidence says otherwise, the factor is 1.
DISTRUST = np.abs(np.log(FACTORS.astype(np.float32)))
#: A young head's logits change scale fast. So the losses reach back over about this share of the
#: predictions, within these limits.
NEWEST_SHARE, MIN_REACH, MAX_REACH = 1 / 4, 10.0, 1000.0
#: A wrong label can cost no more than this, nor can a class that the head has yet to learn.
MAX_LOSS = 12.0
#: A logit that lies further below the highest is as good as impossible.
MAX_GAP = 60.0
_COUNT = len(FACTORS)


class CalibrationState(NamedTuple):
    losses: F32
    factor: F64
    observed: I64
    factors: F64
    distrust: F32
    #: Spare, for each factor and for each class.
    sums: F64
    shares: F64


def calibrate(
    c: CalibrationState,
    logits: F64,
    offsets: F64,
    labels: I32,
    weights: F64,
    shape: tuple[int, int],
) -> None:
    """The prior's `offsets` are added after the factor."""
    rows, classes = shape
    reach = min(max(NEWEST_SHARE * c.observed[0], MIN_REACH), MAX_REACH)
    c.observed[0] += rows
    kept, losses, factors, sums, shares = (
        (1 - 1 / reach) ** rows,
        c.losses,
        c.factors,
        c.sums,
        c.shares,
    )
    for k in range(_COUNT):
        losses[k] *= kept
    for label in range(classes):
        shares[label] = math.exp(offsets[label])
    for i in range(rows):
        row, own = logits[i * classes :], labels[i]
        top = row[highest(row, classes)]
        fill(sums, _COUNT, 0.0)
        for label in range(classes):
            share, gap = shares[label], top - row[label]
            for k in range(_COUNT):
                sums[k] += share * decayed(factors[k] * gap, MAX_GAP, 8)
        for k in range(_COUNT):
            loss = math.log(sums[k] / shares[own]) + min((top - row[own]) * factors[k], MAX_GAP)
            losses[k] += weights[i] * min(loss, MAX_LOSS)


def settle_factor(c: CalibrationState) -> None:
    best = 0
    for k in range(_COUNT):
        if c.losses[k] + c.distrust[k] < c.losses[best] + c.distrust[best]:
            best = k
    c.factor[0] = c.factors[best]
