"""`Columns.observe`: the running statistics, and healing them of a wild value among the first."""

import math

from streamcl.compiled.kernels.compiler import jit
from streamcl.compiled.kernels.native import Pointer
from streamcl.compiled.kernels.numerics import clipped
from streamcl.samples.columns import FIRST_VALUES, GULF, MIN_JUDGED, OUTLIER_SPREADS

#: The counts, the means, the squares and the first values.
Tables = tuple[Pointer, Pointer, Pointer, Pointer]


@jit
def observe(values: Pointer, used: int, width: int, tables: Tables, spare: Pointer) -> bool:
    """Returns whether it healed a column."""
    (counts, means, squares, first), healed = tables, False
    for column in range(used):
        value = values[column]
        if math.isnan(value):
            continue
        count, step = counts[column] + 1, value - means[column]
        if count > FIRST_VALUES and squares[column] > 0:
            reach = OUTLIER_SPREADS * math.sqrt(squares[column] / count)
            step = clipped(step, -reach, reach)
        counts[column] = count
        means[column] += step / count
        squares[column] += step * (step - step / count)
        if math.isnan(first[(FIRST_VALUES - 1) * width + column]):
            healed |= _note_first(
                value,
                width,
                (counts + column, means + column, squares + column, first + column),
                spare,
            )
    return healed


@jit
def _note_first(value: float, width: int, own: Tables, spare: Pointer) -> bool:
    count, first, held, is_new, healed = own[0][0], own[3], 0, True, False
    while not math.isnan(first[held * width]):
        is_new &= first[held * width] != value
        held += 1
    if is_new:
        first[held * width], held = value, held + 1
    if count == MIN_JUDGED or (is_new and count > MIN_JUDGED):
        kept = 0
        for place in range(held):
            spare[kept] = first[place * width]
            kept += math.isfinite(spare[kept])
        healed = kept > 1 and _heal(spare, kept, own)
    for place in range(held if held == FIRST_VALUES else 0):
        first[place * width] = math.inf
    return healed


@jit
def _sort(values: Pointer, count: int) -> None:
    for i in range(1, count):
        for j in range(i, 0, -1):
            values[j - 1], values[j] = min(values[j - 1], values[j]), max(values[j - 1], values[j])


@jit
def _heal(values: Pointer, count: int, own: Tables) -> bool:
    _sort(values, count)
    median, ranked = values[(count - 1) // 2], values + count
    for i in range(count):
        ranked[i] = abs(values[i] - median)
    _sort(ranked, count)
    usual, tame, mean, squares = ranked[max(3 * (count - 1) // 4, 1)], 0, 0.0, 0.0
    for i in range(1, count - 1):
        usual = min(usual, ranked[i]) if ranked[i + 1] > GULF * ranked[i] else usual
    for i in range(count):
        if abs(values[i] - median) <= OUTLIER_SPREADS * usual:
            values[tame], tame, mean = values[i], tame + 1, mean + values[i]
    if math.sqrt(own[2][0] / own[0][0]) <= values[tame - 1] - values[0]:
        return False
    for i in range(tame):
        squares += (values[i] - mean / tame) * (values[i] - mean / tame)
    own[1][0], own[2][0] = mean / tame, squares / tame * own[0][0]
    return True
