"""`PrequentialMonitor.look`, with `NoveltyScore` and `Calibration`."""

import math

import numpy as np

from streamcl.compiled.kernels.compiler import jit
from streamcl.compiled.kernels.error_log import log_guesses
from streamcl.compiled.kernels.inputs import decoded
from streamcl.compiled.kernels.native import (
    LANES,
    Pointer,
    State,
    filled,
    lane_sum,
    load,
    store,
)
from streamcl.compiled.kernels.network import examine
from streamcl.compiled.kernels.numerics import decayed, fill, highest, softmax
from streamcl.compiled.kernels.prior import add_to_tally, step_biases
from streamcl.engine.monitor.calibration import (
    FACTORS,
    MAX_LOSS,
    MAX_REACH,
    MIN_REACH,
    NEWEST_SHARE,
)
from streamcl.engine.monitor.novelty import MEAN_ROWS
from streamcl.engine.monitor.prequential import ERROR_REACH, WRONG_BEYOND
from streamcl.engine.prior import ClassPrior

_FACTORS, _CAUTION = len(FACTORS), float(ClassPrior.caution)


@jit
def unwatched(s: State) -> int:
    """Puts their slots in `slots`, the oldest first, and returns their number."""
    slots, count = s.slots, 0
    for i in range(s.noted):
        slot = s.newest_slots[i]
        is_new = slot < s.size and s.arrived[slot] > s.newest_seen[0]
        for j in range(count):
            is_new &= slots[j] != slot
        if is_new:
            place, count = count, count + 1
            while place and s.arrived[slots[place - 1]] > s.arrived[slot]:
                slots[place] = slots[place - 1]
                place -= 1
            slots[place] = slot
    return count


@jit
def watch(s: State, count: int) -> None:
    classes, is_finite, guesses = s.classes, True, s.candidates
    for i in range(count):
        row = s.stored + s.slots[i] * (s.width + 2 * s.slot_tokens)
        is_finite &= examine(
            s, row, s.slot_tokens, s.embeddings + i * s.width, s.logits + i * classes
        )
    if is_finite:
        _follow_novelty(s, count)
        if s.is_amount:
            _follow_errors(s, count, guesses)
        else:
            _calibrate(s, count)
            _compare_prior(s, count if s.has_prior else 0)
            for i in range(count):
                guesses[i] = highest(s.logits + i * classes, classes)
        if s.follows_drift:
            log_guesses(s, count, guesses)
    best = 0
    for k in range(_FACTORS):
        if s.losses[k] + s.distrust[k] < s.losses[best] + s.distrust[best]:
            best = k
    s.factor[0] = s.factors[best]


@jit
def _squared_distance(left: Pointer, right: Pointer, count: int) -> float:
    lanes, whole = filled(left, 0), count & -LANES
    for i in range(0, whole, LANES):
        gap = load(left + i) - load(right + i)
        lanes += gap * gap
    found = lane_sum(lanes)
    for i in range(whole, count):
        found += (left[i] - right[i]) * (left[i] - right[i])
    return found


@jit
def _follow_novelty(s: State, count: int) -> None:
    width, counts, means = s.width, s.class_counts, s.class_means
    for i in range(count):
        if counts[s.labels[s.slots[i]]] > 1:
            least = math.inf
            for label in range(s.classes):
                if counts[label] > 0:
                    least = min(
                        least,
                        _squared_distance(s.embeddings + i * width, means + label * width, width),
                    )
            s.scores[s.scored[0] % s.kept_scores] = least
            s.scored[0] += 1
    for i in range(count):
        label = s.labels[s.slots[i]]
        counts[label] += 1
        embedding, mean = s.embeddings + i * width, means + label * width
        for k in range(width):
            embedding[k] -= mean[k]
    for i in range(count):
        label, same = s.labels[s.slots[i]], 0
        for j in range(count):
            same += s.labels[s.slots[j]] == label
        share = np.float32(1 / max(min(counts[label], MEAN_ROWS), same))
        offset, mean = s.embeddings + i * width, means + label * width
        for k in range(width):
            mean[k] += share * offset[k]


@jit
def _follow_errors(s: State, count: int, guesses: Pointer) -> None:
    whole = 0.0
    for i in range(count):
        error = abs(decoded(s, s.logits[i]) - s.amounts[s.slots[i]])
        guesses[i], whole = -1 if error > WRONG_BEYOND * s.usual_error[0] else 0, whole + error
    s.errors[0] += count
    s.usual_error[0] += count / min(s.errors[0], ERROR_REACH) * (whole / count - s.usual_error[0])


@jit
def _calibrate(s: State, count: int) -> None:
    reach = min(max(NEWEST_SHARE * s.observed[0], float(MIN_REACH)), float(MAX_REACH))
    s.observed[0] += count
    kept, sums, shares = (1 - 1 / reach) ** count, s.system, s.chances
    for k in range(_FACTORS):
        s.losses[k] *= kept
    for label in range(s.classes):
        shares[label] = math.exp(s.offsets[label]) if s.has_prior else 1.0
    for i in range(count):
        logits, own = s.logits + i * s.classes, s.labels[s.slots[i]]
        top = logits[highest(logits, s.classes)]
        for k in range(0, _FACTORS, LANES):
            lanes, factors = filled(sums, 0), load(s.factors + k)
            for label in range(s.classes):
                lanes += shares[label] * decayed(factors * (top - logits[label]), 60.0, 8)
            store(sums + k, lanes)
        for k in range(_FACTORS):
            loss = math.log(sums[k] / shares[own]) + min((top - logits[own]) * s.factors[k], 60.0)
            s.losses[k] += min(loss, float(MAX_LOSS))


@jit
def _compare_prior(s: State, count: int) -> None:
    fill(s.tally, 2 * s.classes, 0.0)
    for i in range(count):
        for label in range(s.classes):
            s.chances[label] = s.logits[i * s.classes + label] * s.factor[0] + s.offsets[label]
        softmax(s.chances, s.classes)
        add_to_tally(s, s.chances, s.labels[s.slots[i]])
    if count:
        step_biases(s, s.prior_biases, s.prior_information, s.prior_predictions, count, _CAUTION)
