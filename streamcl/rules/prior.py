"""The classes' shares of the stream, and the biases that bring mean probabilities to them."""

import math
from typing import NamedTuple

from streamcl.rules.arrays import F64, I32, clipped, fill, softmax
from streamcl.rules.weighing import WeighingState, mean_weight

MAX_BIAS = 1.0
#: Twice the mean distance of the classes' arrivals from the stream's middle is 0 where the mix is
#: steady, and 1/2 in a sorted file. Between these values, shares cease to say what comes next.
TURNOVER = (0.06, 0.12)
#: There a class keeps its share only if it is surely steady: between these distances of its mean
#: arrival from the middle of its time, with a standard error added, it takes the usual share.
TREND = (0.08, 0.15)
#: A class is new if it first came so many of its own gaps into the stream. It has the usual share
#: too, and half of its own once it has this many samples.
LATENESS, NEW_SAMPLES = (3.0, 6.0), 20
#: The offsets are worked out again once the counts have grown by this share.
GROWTH = 0.02
#: For each class: the operations of settling, and of comparing one prediction with its label.
SETTLE_FLOPS, COMPARE_FLOPS = 70, 18


class BiasState(NamedTuple):
    biases: F64
    information: F64
    predictions: F64
    caution: float
    #: Spare: the classes' surprises, and then their information.
    tally: F64


class PriorState(NamedTuple):
    counts: F64
    first: F64
    last: F64
    times: F64
    offsets: F64
    growth: F64
    bias: BiasState
    weighing: WeighingState
    #: Spare, with a number for each class.
    spare: F64


def add_to_tally(b: BiasState, chances: F64, label: int, classes: int, weight: float) -> None:
    """The probabilities that it gave to a sample not yet learned."""
    b.tally[label] += weight
    for other in range(classes):
        b.tally[other] -= weight * chances[other]
        b.tally[classes + other] += weight * chances[other] * (1 - chances[other])


def step_biases(b: BiasState, rows: int, classes: int) -> None:
    """A Newton step, from the tally of this many samples."""
    b.predictions[0] += rows
    kept = 1 - rows / (b.predictions[0] + rows)  # A young learner's answers count for less.
    for label in range(classes):
        b.information[label] = b.information[label] * kept * kept + b.tally[classes + label]
        step = b.tally[label] / (b.information[label] + b.caution * classes)
        b.biases[label] = clipped(b.biases[label] + step, -MAX_BIAS, MAX_BIAS)


def compare_logits(
    p: PriorState, logits: F64, factor: float, labels: I32, weights: F64, shape: tuple[int, int]
) -> None:
    """`factor` calibrates them, and they lack the offsets."""
    (rows, classes), chances = shape, p.spare
    fill(p.bias.tally, 2 * classes, 0.0)
    for i in range(rows):
        for label in range(classes):
            chances[label] = logits[i * classes + label] * factor + p.offsets[label]
        softmax(chances, classes)
        add_to_tally(p.bias, chances, labels[i], classes, weights[i])
    step_biases(p.bias, rows, classes)


def count_class(counts: F64, first: F64, last: F64, times: F64, label: int, arrival: int) -> float:
    """Returns the share by which its count has grown."""
    if not counts[label] or arrival < first[label]:
        first[label] = arrival
    counts[label] += 1
    last[label] = max(float(arrival), last[label])
    times[label] += arrival
    return 1 / counts[label]


def settle_prior(p: PriorState, classes: int) -> None:
    if p.growth[0] < GROWTH:
        return
    counts, first, last, shares, own = p.counts, p.first, p.last, p.offsets, p.spare
    p.growth[0], known, now, whole = 0, 0, 0.0, 0.0
    fill(shares, classes, 0.0)
    for c in range(classes):
        if counts[c]:
            known, now, whole = known + 1, max(now, last[c]), whole + counts[c]
    usual, away, top = 0.0, 0.0, -math.inf
    for c in range(classes):
        if counts[c]:
            # One sample has no gap to go by, so it counts for less the longer it stays alone.
            alone = max(now - first[c] + 1, float(known))
            own[c] = max(counts[c] - 1, 1.0) / (last[c] - first[c] if last[c] > first[c] else alone)
            shares[c] = math.log(own[c])
            usual += counts[c] / whole * min(shares[c], 0.0)
            away += counts[c] / whole * abs(p.times[c] / counts[c] / (now + 1) - 0.5)
    turnover = _between(2 * away, TURNOVER)
    for c in range(classes):
        count = counts[c]
        if count:
            # One short run must not make a class commoner than the usual one.
            share = min(shares[c], max(usual, math.log(count / whole)))
            middle = (p.times[c] / count - first[c] + 0.5) / (now - first[c] + 1)
            trend = _between(abs(middle - 0.5) + 0.3 / math.sqrt(count), TREND)
            novelty = _between(first[c] * own[c], LATENESS) / (1 + count * count / NEW_SAMPLES**2)
            unsteady = max(turnover * trend, novelty)
            shares[c] = share + unsteady * (usual - share) + (1 - turnover) * p.bias.biases[c]
            shares[c] += math.log(mean_weight(p.weighing, c))
            top = max(top, shares[c])
    for c in range(classes):
        if counts[c]:
            shares[c] -= top


def _between(value: float, ends: tuple[float, float]) -> float:
    return clipped((value - ends[0]) / (ends[1] - ends[0]), 0.0, 1.0)
