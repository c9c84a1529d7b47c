"""Each input's running mean and spread, healed of a wild value among its first; and a target's."""

import math
from typing import NamedTuple

from streamcl.rules.arrays import F64, I64, U8, clipped

#: A value counts as at most this many standard deviations from the mean, once there is a spread.
OUTLIER_SPREADS = 20
#: A column's first different values are kept until it has this many, so that a wild one among them
#: can be told. It is judged once it has had the second number of values.
FIRST_VALUES, MIN_JUDGED = 15, 5
#: However many they are, values are wild that lie this many times further out than the others.
GULF = 1e6


class ColumnState(NamedTuple):
    width: int
    samples: I64
    counts: F64
    means: F64
    squares: F64
    first: F64
    healed: U8
    #: Spare, for twice `FIRST_VALUES`.
    spare: F64


class ScaleState(NamedTuple):
    mean: F64
    spread: F64
    reach: F64
    zeros: I64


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
        if not math.isnan(first[(FIRST_VALUES - 1) * width + column]):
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


def standardise(c: ColumnState, used: int, found: F64) -> None:
    """3 × width: a value becomes (value − mean) × scale + offset, and a missing one 0.

    The offset is the share of samples that lack the column, so that a category or a rare word
    still counts for being there.
    """
    width = c.width
    for column in range(used):
        count, mean = c.counts[column], c.means[column]
        spread = math.sqrt(c.squares[column] / max(count, 1.0))
        found[column] = mean
        # The mean of equal values is off by its rounding, which is no spread.
        found[width + column] = (count > 0) / (spread if spread > 1e-30 + 1e-15 * abs(mean) else 1)
        found[2 * width + column] = 1 - count / c.samples[0] if count > 0 else 0.0


def note_target(scale: ScaleState, running: ColumnState, amount: float) -> None:
    """Once `running` has observed it. Until there is a spread, the answer is the mean."""
    scale.zeros[0] += amount == 0
    if not scale.spread[0]:
        scale.mean[0] = running.means[0]


def refresh_scale(scale: ScaleState, running: ColumnState) -> None:
    count = running.counts[0]
    scale.mean[0] = running.means[0]
    scale.spread[0] = math.sqrt(running.squares[0] / max(count, 1.0))
    # Zeros shrink the spread, and must not make every other target look wild.
    scale.reach[0] = OUTLIER_SPREADS * math.sqrt(count / max(1.0, count - scale.zeros[0]))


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
