"""Each input's running mean and spread, healed of a wild value among its first; and a target's."""

import math
from typing import NamedTuple

from streamcl.rules.arrays import F32, F64, I64, U8, clipped

#: A value counts as at most this many standard deviations from the mean, once there is a spread.
OUTLIER_SPREADS = 20
#: A column's first different values are kept until it has this many, so that a wild one among them
#: can be told. It is judged once it has had the second number of values.
FIRST_VALUES, MIN_JUDGED = 15, 5
#: However many they are, values are wild that lie this many times further out than the others.
GULF = 1e6
#: Amounts err by a share of their size. So an error weighs as its answer over the mean, to this
#: power, with that ratio within these limits. A weight that goes by the answer leaves it a mean.
SIZE_POWER, SIZES = -1.5, (0.2, 10.0)
#: A standard score is clipped at this many.
MAX_SPREADS = 6.0
#: A column grows while over this share of about so many of its last values are records.
GROWING, GROWTH_REACH = 0.25, 16


class ColumnState(NamedTuple):
    width: int
    samples: I64
    counts: F64
    means: F64
    squares: F64
    first: F64
    healed: U8
    #: With this it has the next five, and no `first`.
    is_surveyed: int
    lowest: F64
    highest: F64
    records: F32
    centres: F64
    spans: F64
    #: Spare, for twice `FIRST_VALUES`.
    spare: F64


class ScaleState(NamedTuple):
    mean: F64
    spread: F64
    reach: F64
    zeros: I64
    negatives: I64
    floor: F64
    farthest: F64
    tilt: F64
    #: The targets' range, where that is kept.
    lowest: F64
    highest: F64


def observe_columns(c: ColumnState, values: F64, used: int) -> None:
    """Welford's update, over those of the first `used` columns that are present."""
    counts, means, squares, first, width = c.counts, c.means, c.squares, c.first, c.width
    c.samples[0] += 1
    for column in range(used):
        value = values[column]
        if math.isnan(value):
            continue
        count, step = counts[column] + 1, value - means[column]
        if count > FIRST_VALUES and squares[column] > 0:  # One wild value must not flatten it.
            reach = OUTLIER_SPREADS * math.sqrt(squares[column] / count)
            step = clipped(step, -reach, reach)
        counts[column] = count
        means[column] += step / count
        squares[column] += step * (step - step / count)
        if c.is_surveyed:
            low, high = c.lowest[column], c.highest[column]
            if count > 1 and value != low and value != high:
                c.records[column] += ((not low < value < high) - c.records[column]) / GROWTH_REACH
            c.lowest[column], c.highest[column] = min(low, value), max(high, value)
        if c.is_surveyed or not math.isnan(first[(FIRST_VALUES - 1) * width + column]):
            continue
        place, is_new = column, True  # Beside a constant nothing can be judged, so it counts once.
        while not math.isnan(first[place]):
            is_new &= first[place] != value
            place += width
        if is_new:
            first[place] = value
        if count == MIN_JUDGED or (is_new and count > MIN_JUDGED):
            heal(c, column)
        if is_new and place >= (FIRST_VALUES - 1) * width:
            for held in range(FIRST_VALUES):
                first[held * width + column] = math.inf


def heal(c: ColumnState, column: int) -> None:
    """Start over from the tame values, where the spread is more than they could explain."""
    values, ranked, count = c.spare, c.spare[FIRST_VALUES:], 0
    for held in range(FIRST_VALUES):
        values[count] = c.first[held * c.width + column]
        count += math.isfinite(values[count])
    if count < 2:
        return
    _sort(values, count)
    median = values[(count - 1) // 2]
    for i in range(count):
        ranked[i] = abs(values[i] - median)
    _sort(ranked, count)
    usual, tame, mean, squares = ranked[max(3 * (count - 1) // 4, 1)], 0, 0.0, 0.0
    for i in range(1, count - 1):
        usual = min(usual, ranked[i]) if ranked[i + 1] > GULF * ranked[i] else usual
    for i in range(count):
        if abs(values[i] - median) <= OUTLIER_SPREADS * usual:
            values[tame], tame, mean = values[i], tame + 1, mean + values[i]
    if math.sqrt(c.squares[column] / c.counts[column]) <= values[tame - 1] - values[0]:
        return
    for i in range(tame):
        squares += (values[i] - mean / tame) * (values[i] - mean / tame)
    c.means[column], c.squares[column] = mean / tame, squares / tame * c.counts[column]
    c.healed[0] = True


def _sort(values: F64, count: int) -> None:
    for i in range(1, count):
        for j in range(i, 0, -1):
            if values[j] < values[j - 1]:
                values[j - 1], values[j] = values[j], values[j - 1]


def moments(c: ColumnState, column: int) -> tuple[float, float]:
    """The mean and the spread: the running ones, unless a survey has found those unfit."""
    if c.is_surveyed and c.spans[column]:
        return c.centres[column], c.spans[column]
    return c.means[column], math.sqrt(c.squares[column] / max(c.counts[column], 1.0))


def limit(c: ColumnState, used: int, standardisation: F64, found: F32) -> None:
    """4 × width: the lowest and highest standard scores that count; and the range that was seen.

    A column that only grows stops at its newest value, so that later rows are not strange.
    """
    width = c.width
    for column in range(used):
        mean, scale = standardisation[column], standardisation[width + column]
        low, high = -MAX_SPREADS, MAX_SPREADS
        if c.lowest[column] <= c.highest[column]:
            low = clipped((c.lowest[column] - mean) * scale, -MAX_SPREADS, 0.0)
            high = clipped((c.highest[column] - mean) * scale, 0.0, MAX_SPREADS)
        grows = c.records[column] > GROWING
        found[column] = low if grows else -MAX_SPREADS
        found[width + column] = high if grows else MAX_SPREADS
        found[2 * width + column], found[3 * width + column] = low, high


def standardise(c: ColumnState, used: int, found: F64) -> None:
    """3 × width: a value becomes (value − mean) × scale + offset, and a missing one 0.

    The offset is the share of samples that lack the column, so that a category or a rare word
    still counts for being there.
    """
    width = c.width
    for column in range(used):
        count, (mean, spread) = c.counts[column], moments(c, column)
        found[column] = mean
        # The mean of equal values is off by its rounding, which is no spread.
        found[width + column] = (count > 0) / (spread if spread > 1e-30 + 1e-15 * abs(mean) else 1)
        found[2 * width + column] = 1 - count / c.samples[0] if count > 0 else 0.0


def note_target(scale: ScaleState, running: ColumnState, amount: float) -> None:
    """Once `running` has observed it. Until there is a spread, the answer is the mean."""
    scale.zeros[0] += amount == 0
    scale.negatives[0] += amount < 0
    if not scale.spread[0]:
        scale.mean[0] = running.means[0]


def refresh_scale(scale: ScaleState, running: ColumnState) -> None:
    count = running.counts[0]
    scale.mean[0], scale.spread[0] = moments(running, 0)
    scale.floor[0] = -math.inf if scale.negatives[0] else 0.0
    # Zeros shrink the spread, and must not make every other target look wild.
    scale.reach[0] = OUTLIER_SPREADS * math.sqrt(count / max(1.0, count - scale.zeros[0]))
    scale.reach[0] = max(scale.reach[0], scale.farthest[0] / spread_of(scale))


def spread_of(scale: ScaleState) -> float:
    return scale.spread[0] if scale.spread[0] else 1.0


def standard(amount: float, mean: float, spread: float, reach: float) -> float:
    """A wild one counts as one spread."""
    score = (amount - mean) / spread
    return clipped(score, -1.0, 1.0) if abs(score) > reach else score


def standard_of(scale: ScaleState, amount: float) -> float:
    return standard(amount, scale.mean[0], spread_of(scale), scale.reach[0])


def decoded(scale: ScaleState, output: float) -> float:
    return output * scale.spread[0] + scale.mean[0]


def floored(scale: ScaleState, answer: float) -> float:
    """A target that has never been negative gets no negative answer."""
    return clipped(answer, scale.floor[0], math.inf)


def relative_spread(scale: ScaleState) -> float:
    """Over the mean, where errors are weighed by the answer's size; otherwise 0."""
    is_sized = scale.tilt[0] and scale.floor[0] == 0 and scale.mean[0] > 0
    return scale.spread[0] / scale.mean[0] if is_sized else 0.0
