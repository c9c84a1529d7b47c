"""Adaptive conformal prediction (Gibbs and Candès, 2021), on errors in units of their usual size.

That size's logarithm is a small model of the answer and the sample. It learns by gradient steps.
"""

import math
from typing import NamedTuple

from streamcl.rules.arrays import F32, F64, clipped, dot, fill, total
from streamcl.rules.columns import ScaleState, spread_of

#: The histogram of the logarithms of those errors.
LOWEST, STEP, BINS = -5.0, 1 / 16, 192
#: It reaches back over about this share of the samples, within these limits.
NEWEST_SHARE, MIN_REACH, MAX_REACH = 1 / 3, 50.0, 2000.0
#: The shares of misses that it steers towards, and by how much one sample moves each level.
MISSES, GAIN = (0.5, 0.3, 0.2, 0.1, 0.05, 0.02, 0.01), 0.02
#: A level with more misses than this takes shorter steps, or it would wander.
QUICKEST = 0.1
#: An embedding is folded into this many values, and each counts by its size too.
FOLDED = 128
#: The answer is read on two rulers of this many knots: one even, and one logarithmic.
KNOTS = 32
#: The steps of the constant, of the rulers and of the embedding's weights.
LEVEL_RATE, KNOT_RATE, LINEAR_RATE = 0.01, 0.01, 0.02
#: An error counts for no more than this many usual ones.
MAX_RATIO = 4.0
#: For each folded value, and for the histogram.
VALUE_FLOPS, COUNT_FLOPS = 16, 3 * BINS
_LEVELS = len(MISSES)
#: Among the `sums`.
SEEN, HELD, LEVEL, LENGTH = range(4)


class IntervalState(NamedTuple):
    counts: F32
    #: For each of `MISSES`: the logarithm of the factor by which it has been steered.
    steering: F64
    sums: F64
    knots: F32
    #: For each folded value and its size: a weight, and a running mean.
    slopes: F32
    centres: F32
    is_kept: int
    #: Spare, for those values.
    features: F32


def note_error(
    v: IntervalState,
    scale: ScaleState,
    embedding: F32,
    width: int,
    sample: tuple[float, float, float],
) -> None:
    """`sample` is the answer, the target and the weight."""
    answer, amount, weight = sample
    error, sums, weight = abs(answer - amount), v.sums, min(weight, 1 / LEVEL_RATE / 10)
    if not (v.is_kept and scale.spread[0] and math.isfinite(error)):
        return
    if not sums[SEEN]:
        sums[LEVEL] = math.log(scale.spread[0])
    score = math.log(error + 1e-9 * spread_of(scale)) - log_size(v, scale, embedding, width, answer)
    sums[SEEN] += 1
    _count(v, int(clipped((score - LOWEST) / STEP, 0.0, BINS - 1.0)), weight)
    step = weight * (min(math.exp(min(score, 9.0)), MAX_RATIO) - 1)
    sums[LEVEL] += max(LEVEL_RATE, 1 / (sums[SEEN] + 2)) * step
    for ruler in range(2):
        knot, beyond = _place(scale, answer, ruler)
        v.knots[knot] += KNOT_RATE * step * (1 - beyond)
        v.knots[knot + 1] += KNOT_RATE * step * beyond
    count, newness = 2 * min(width, FOLDED), max(1 / MAX_REACH, 1 / sums[SEEN])
    length = dot(v.features, v.features, count)
    sums[LENGTH] += newness * (length - sums[LENGTH])
    step *= LINEAR_RATE / (max(length, sums[LENGTH]) + 1e-12)
    for i in range(count):
        v.slopes[i] += step * v.features[i]
        v.centres[i] += newness * v.features[i]


def half_width(
    v: IntervalState, scale: ScaleState, embedding: F32, width: int, asked: tuple[float, float]
) -> float:
    """`asked` is the answer and the coverage. It is infinite until enough errors are known."""
    answer, coverage = asked
    if (v.sums[SEEN] + 1) * (1 - coverage) < 1 - 1e-9:
        return math.inf
    level = 0
    while level < _LEVELS - 2 and MISSES[level + 1] > 1 - coverage:
        level += 1
    share = clipped((MISSES[level] - 1 + coverage) / (MISSES[level] - MISSES[level + 1]), 0.0, 1.0)
    steering = (1 - share) * v.steering[level] + share * v.steering[level + 1]
    misses = min((1 - coverage) * math.exp(steering), 1 - coverage / 2)
    left, place = max(0.0, misses - 1 / (v.sums[HELD] + 1)) * total(v.counts, BINS), BINS - 1
    while place and v.counts[place] <= left:
        left, place = left - v.counts[place], place - 1
    score = LOWEST + STEP * (place + 1 - left / (v.counts[place] + 1e-30))
    return math.exp(max(score, LOWEST) + log_size(v, scale, embedding, width, answer))


def log_size(
    v: IntervalState, scale: ScaleState, embedding: F32, width: int, answer: float
) -> float:
    """Of this sample's usual error. It leaves the centred `features`."""
    features, folded = v.features, min(width, FOLDED)
    fill(features, 2 * folded, 0.0)
    for i in range(width):
        features[i % FOLDED] += clipped(embedding[i], -4.0, 4.0)
    for i in range(folded):
        features[folded + i] = abs(features[i]) - v.centres[folded + i]
        features[i] -= v.centres[i]
    found = v.sums[LEVEL] + dot(v.slopes, features, 2 * folded)
    for ruler in range(2):
        knot, beyond = _place(scale, answer, ruler)
        found += (1 - beyond) * v.knots[knot] + beyond * v.knots[knot + 1]
    return found


def _place(scale: ScaleState, answer: float, ruler: int) -> tuple[int, float]:
    """The knot below, and how far the answer lies towards the next."""
    spread = spread_of(scale)
    place = math.asinh(32 * answer / spread) if ruler else (answer - scale.mean[0]) / spread
    place = clipped(2 * place + KNOTS / 2, 0.0, KNOTS - 1.001)
    return ruler * KNOTS + int(place), place - int(place)


def _count(v: IntervalState, place: int, weight: float) -> None:
    """Steer each level by whether its interval would have missed, and then take the error in."""
    counts, sums = v.counts, v.sums
    beyond = (total(counts[place:], BINS - place) - counts[place] / 2) / (
        total(counts, BINS) + 1e-30
    )
    for level in range(_LEVELS if sums[SEEN] > MIN_REACH else 0):
        is_missed = beyond < MISSES[level] * math.exp(v.steering[level])
        step = GAIN * min(1.0, QUICKEST / MISSES[level]) * weight * (MISSES[level] - is_missed)
        v.steering[level] = clipped(v.steering[level] + step, -3.0, 0.7)
    reach = clipped(NEWEST_SHARE * sums[SEEN], MIN_REACH, MAX_REACH)
    kept = min(1.0, (reach - 1) / max(1.0, sums[HELD]))
    for i in range(BINS):
        counts[i] = counts[i] * kept if counts[i] > 1e-20 else 0.0
    counts[place] += weight
    sums[HELD] = sums[HELD] * kept + 1
