"""`ClassPrior`, and the `Biases` that it shares with the quick readers."""

import math

from streamcl.compiled.kernels.compiler import jit
from streamcl.compiled.kernels.native import Pointer, State
from streamcl.compiled.kernels.numerics import clipped, fill
from streamcl.engine.biases import MAX_BIAS
from streamcl.engine.prior import GROWTH, LATENESS, NEW_SAMPLES, TREND, TURNOVER


@jit
def add_to_tally(s: State, chances: Pointer, label: int) -> None:
    """`tally` has the classes' surprises, and then their information."""
    s.tally[label] += 1
    for other in range(s.classes):
        s.tally[other] -= chances[other]
        s.tally[s.classes + other] += chances[other] * (1 - chances[other])


@jit
def step_biases(
    s: State, biases: Pointer, information: Pointer, seen: Pointer, rows: int, caution: float
) -> None:
    seen[0] += rows
    kept = 1 - rows / (seen[0] + rows)
    for label in range(s.classes):
        information[label] = information[label] * kept * kept + s.tally[s.classes + label]
        step = s.tally[label] / (information[label] + caution * s.classes)
        biases[label] = clipped(biases[label] + step, -MAX_BIAS, MAX_BIAS)


@jit
def count_class(s: State, label: int, arrival: int) -> None:
    if not s.prior_counts[label] or arrival < s.prior_first[label]:
        s.prior_first[label] = arrival
    s.prior_counts[label] += 1
    s.prior_last[label] = max(float(arrival), s.prior_last[label])
    s.prior_times[label] += arrival
    s.growth[0] += 1 / s.prior_counts[label]


@jit
def _between(value: float, ends: tuple[float, float]) -> float:
    return clipped((value - ends[0]) / (ends[1] - ends[0]), 0.0, 1.0)


@jit
def settle_prior(s: State) -> None:
    if s.growth[0] < GROWTH:
        return
    counts, first, last, shares, own = (
        s.prior_counts,
        s.prior_first,
        s.prior_last,
        s.offsets,
        s.tally,
    )
    s.growth[0], known, now, whole = 0, 0, 0.0, 0.0
    fill(shares, s.classes, 0.0)
    for c in range(s.classes):
        if counts[c]:
            known, now, whole = known + 1, max(now, last[c]), whole + counts[c]
    usual, away, top = 0.0, 0.0, -math.inf
    for c in range(s.classes):
        if counts[c]:
            span = (
                last[c] - first[c] if last[c] > first[c] else max(now - first[c] + 1, float(known))
            )
            own[c] = max(counts[c] - 1, 1.0) / span
            shares[c] = math.log(own[c])
            usual += counts[c] / whole * min(shares[c], 0.0)
            away += counts[c] / whole * abs(s.prior_times[c] / counts[c] / (now + 1) - 0.5)
    turnover = _between(2 * away, TURNOVER)
    for c in range(s.classes):
        count = counts[c]
        if count:
            share = min(shares[c], max(usual, math.log(count / whole)))
            middle = (s.prior_times[c] / count - first[c] + 0.5) / (now - first[c] + 1)
            trend = _between(abs(middle - 0.5) + 0.3 / math.sqrt(count), TREND)
            novelty = _between(first[c] * own[c], LATENESS) / (1 + count * count / NEW_SAMPLES**2)
            unsteady = max(turnover * trend, novelty)
            shares[c] = share + unsteady * (usual - share) + (1 - turnover) * s.prior_biases[c]
            top = max(top, shares[c])
    for c in range(s.classes):
        if counts[c]:
            shares[c] -= top
