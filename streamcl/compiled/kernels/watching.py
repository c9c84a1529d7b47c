"""`PrequentialMonitor.look`."""

import numpy as np

from streamcl.compiled.kernels.memory import weight_in
from streamcl.compiled.kernels.network import examine
from streamcl.compiled.native import Pointer, State, viewed
from streamcl.rules.arrays import highest
from streamcl.rules.calibration import calibrate, settle_factor
from streamcl.rules.chances import note_lists, note_logits
from streamcl.rules.columns import decoded, floored
from streamcl.rules.drift import judge_errors, log_guesses
from streamcl.rules.intervals import note_error
from streamcl.rules.novelty import follow_means, measure, note_scores
from streamcl.rules.prior import compare_logits
from streamcl.rules.threshold import MAX_LABELS, count_logits, settle_threshold
from streamcl.rules.weighing import relative_weight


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


def examine_slots(s: State, slots: Pointer, count: int, out: Pointer) -> None:
    """`StorePredictor.examine`: a row of outputs for each, and then all their embeddings."""
    embeddings = viewed(out + count * s.classes, np.float32)
    for i in range(count):
        row = s.stored + slots[i] * (s.width + 2 * s.slot_tokens)
        examine(s, row, s.slot_tokens, embeddings + i * s.width, out + i * s.classes)


def watch(s: State, count: int) -> None:
    is_finite = True
    for i in range(count):
        slot, outputs = s.slots[i], s.logits + i * s.classes
        row = s.stored + slot * (s.width + 2 * s.slot_tokens)
        is_finite &= examine(s, row, s.slot_tokens, s.embeddings + i * s.width, outputs)
        s.watched_labels[i], s.watched_arrivals[i] = s.labels[slot], s.arrived[slot]
        s.watched_weights[i] = relative_weight(s.weighing, weight_in(s, slot))
    if is_finite:
        _observe(s, count)
    settle_factor(s.calibration)
    if s.has_lists:
        settle_threshold(s.threshold)


def _observe(s: State, count: int) -> None:
    classes, labels, logits, guesses = s.classes, s.watched_labels, s.logits, s.guesses
    weights, shape = s.watched_weights, (count, classes)
    measure(s.novelty, s.embeddings, count, classes, s.strangeness)
    note_scores(s.novelty, s.strangeness, labels, count)
    if s.is_amount:
        for i in range(count):
            answer, amount = floored(s.scale, decoded(s.scale, logits[i])), s.amounts[s.slots[i]]
            logits[i], sample = abs(answer - amount), (answer, amount, weights[i])
            if not s.window.rows:
                note_error(s.error_evidence, s.scale, s.embeddings + i * s.width, s.width, sample)
        judge_errors(logits, count, s.usual_error, s.errors, guesses)
    elif s.has_lists:
        for i in range(count * MAX_LABELS):
            s.watched_lists[i] = s.lists[s.slots[i // MAX_LABELS] * MAX_LABELS + i % MAX_LABELS]
        note_lists(s.chance_evidence, logits, s.threshold.line, s.watched_lists, weights, shape)
        count_logits(s.threshold, logits, s.watched_lists, weights, shape)
    else:
        if not s.window.rows:
            note_logits(s.chance_evidence, logits, s.factor[0], s.offsets, labels, weights, shape)
        calibrate(s.calibration, logits, s.offsets, labels, weights, shape)
        if s.has_prior:
            compare_logits(s.prior, logits, s.factor[0], labels, weights, shape)
        for i in range(count):
            guesses[i] = highest(logits + i * classes, classes)
    follow_means(s.novelty, s.embeddings, labels, count)
    if s.follows_drift:
        label, guess, start, rate = log_guesses(s.log, labels, guesses, s.watched_arrivals, count)
        if label >= 0:  # As `DriftAdapter.suspect` does.
            s.suspected_label[0], s.suspected_guess[0], s.suspected[0] = label, guess, start
            s.permille[0] = int(1000 * rate)
