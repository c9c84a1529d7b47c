"""For lists of labels: one calibration and one threshold, from a histogram of recent logits."""

import math
from typing import NamedTuple

from streamcl.rules.arrays import F32, F64, I32, I64, clipped

MAX_LABELS = 64
#: The logit of a head's row that is still zero, so that a new label starts as a rare one.
FIRST_LOGIT = -3
LOWEST, STEP, BINS = -12, 1 / 8, 192
#: A young head's logits change fast. So the counts reach back over about this share of the
#: samples, within these limits.
NEWEST_SHARE, MIN_REACH, MAX_REACH = 1 / 4, 30.0, 3000.0
#: What a threshold must gain in F1 for each logit that it lies from 0: for good, and at first.
MIN_GAIN, FIRST_GAIN = 0.0005, 0.5


class ThresholdState(NamedTuple):
    hits: F32
    totals: F32
    seen: I64
    line: F64
    edge: F64


def chance_of(logit: float) -> float:
    return 1 / (1 + math.exp(min(-logit, 700.0)))


def count_logits(
    t: ThresholdState, outputs: F64, lists: I32, weights: F64, shape: tuple[int, int]
) -> None:
    """Each of `lists` has `MAX_LABELS` indices, or -1s. The first class stands for no label."""
    rows, classes = shape
    reach = clipped(NEWEST_SHARE * t.seen[0], MIN_REACH, MAX_REACH)
    kept, hits, totals = (1 - 1 / reach) ** rows, t.hits, t.totals
    t.seen[0] += rows
    for place in range(BINS):
        hits[place], totals[place] = hits[place] * kept, totals[place] * kept
    for i in range(rows):
        row, labels = outputs[i * classes :], lists[i * MAX_LABELS :]
        for label in range(1, classes):
            totals[_bin(row[label])] += weights[i]
        for j in range(MAX_LABELS):
            if labels[j] > 0:
                hits[_bin(row[labels[j]])] += weights[i]


def _bin(output: float) -> int:
    return int(clipped((output + FIRST_LOGIT - LOWEST) / STEP, 0.0, BINS - 1.0))


def settle_threshold(t: ThresholdState) -> None:
    """The threshold of the best micro-F1, and one Newton step of Platt scaling."""
    hits, totals, slope, intercept = t.hits, t.totals, t.line[0], t.line[1]
    caution, applied = MIN_GAIN + FIRST_GAIN / (1 + t.seen[0]), 0.0
    for place in range(BINS):
        applied += float(hits[place])
    right, given, best = 0.0, 0.0, -math.inf
    # A unit Gaussian holds the line near the identity.
    at_slope, at_intercept, xx, x1, ones = 1 - slope, -intercept, 1.0, 0.0, 1.0
    for place in range(BINS - 1, -1, -1):
        edge, found, count = LOWEST + STEP * place, float(hits[place]), float(totals[place])
        right, given = right + found, given + count
        score = 2 * right / (given + applied + 1e-9) - caution * abs(edge)
        if score >= best:
            t.edge[0], best = edge, score
        if count:
            x = edge + STEP / 2
            chance = chance_of(slope * x + intercept)
            surprise, spread = found - count * chance, count * chance * (1 - chance)
            at_slope, at_intercept = at_slope + x * surprise, at_intercept + surprise
            xx, x1, ones = xx + x * x * spread, x1 + x * spread, ones + spread
    determinant = xx * ones - x1 * x1
    to_slope = (ones * at_slope - x1 * at_intercept) / determinant
    to_intercept = (xx * at_intercept - x1 * at_slope) / determinant
    damping = max(1.0, max(4 * abs(to_slope) / slope, abs(to_intercept)))
    t.line[0], t.line[1] = slope + to_slope / damping, intercept + to_intercept / damping
