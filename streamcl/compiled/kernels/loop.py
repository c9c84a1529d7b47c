"""`Engine.learn` and `Engine.spend`, and the one function that Python calls."""

import math

import numpy as np

from streamcl.budget.ledger import FLOP_ITEMS
from streamcl.compiled.kernels.answers import answer, show_readers
from streamcl.compiled.kernels.inputs import place_entries, place_values, tokens_fit
from streamcl.compiled.kernels.memory import draw, offer, weight_in
from streamcl.compiled.kernels.network import backward, differentiate_loss, forward
from streamcl.compiled.kernels.tokens import find_in_batch, observe_tokens, step_tokens
from streamcl.compiled.kernels.watching import examine_slots, unwatched, watch
from streamcl.compiled.layout import (
    ANSWER,
    BOUND,
    DONE,
    EXAMINE,
    GENERAL,
    NOT_FINITE,
    RESOLVE,
    RESOLVED,
    SHOW,
    SPEND,
    TEST_THEN_TRAIN,
)
from streamcl.compiled.native import Pointer, State, state_at, viewed
from streamcl.engine.readers import FLOP_SHARE
from streamcl.memory.retrieval import FreshFirst
from streamcl.rules.arrays import bit_length, highest, total
from streamcl.rules.columns import limit, note_target, observe_columns, refresh_scale, standardise
from streamcl.rules.intervals import half_width
from streamcl.rules.memory import uniform
from streamcl.rules.mixture import readers_flops
from streamcl.rules.prior import count_class, settle_prior
from streamcl.rules.weighing import count_weight, loss_weight
from streamcl.samples.spelled import MAX_MAGNITUDE
from streamcl.samples.vocabulary import FLOPS_PER_WEIGHT

_ITEMS, _SLOT_FLOPS = len(FLOP_ITEMS), FreshFirst.flops_per_slot
_READERS, _WATCHING, _RETRIEVAL, _VOCABULARY = map(
    FLOP_ITEMS.index, ("quick_readers", "watching", "retrieval", "vocabulary")
)


def _pay(s: State, item: int, flops: int) -> None:
    s.spent[item] += flops
    s.credit -= flops * s.unit


def _max_flops(s: State) -> int:
    tokens = FLOPS_PER_WEIGHT * s.rows * s.granted * s.classes
    return s.update_flops + _SLOT_FLOPS * min(s.size, s.pool) + tokens


def _take(s: State, target: Pointer) -> bool:
    """False, with nothing changed, for a sample that the general engine must take."""
    label, amount = (0, target[0]) if s.is_amount else (int(target[0]), 0.0)
    flops, w = 0, s.window
    if w.rows:
        own = readers_flops(w.size[0], w.used[0], s.width, s.classes, s.mixture.readers, True)
        flops = s.row_flops + own
    if label < 0 or (s.can_grow and s.size == s.capacity) or (s.tokens and not tokens_fit(s)):
        return False
    if 0 < FLOP_SHARE * s.flops_per_sample < flops or not abs(amount) <= MAX_MAGNITUDE:
        return False
    if w.rows:
        s.spent[_READERS] += flops
        show_readers(s, label, amount)
    s.is_examined = 0
    if s.tokens:
        observe_tokens(s)
        s.lengths[bit_length(s.tokens - 1)] += 1
    observe_columns(s.columns, s.row, s.used)
    if s.is_amount:
        observe_columns(s.targets, target, 1)
        note_target(s.scale, s.targets, amount)
    s.samples += 1
    change = count_weight(s.weighing, label, s.given_weights[s.place]) if s.weighs else 0.0
    if s.has_prior:
        p = s.prior
        p.growth[0] += count_class(p.counts, p.first, p.last, p.times, label, s.samples) + change
    offer(s, label, amount, s.samples % 2**32)
    if s.earns:
        s.credit += (
            (s.flops_per_sample - flops) * s.unit
            if s.flops_per_sample
            else s.updates * _max_flops(s)
        )
    return True


def _spend(s: State, is_resolved: bool) -> int:
    work = _max_flops(s)
    while s.credit >= work * s.unit:
        may_watch = s.watches != 0 and s.purse[0] >= 0
        doubts = s.follows_drift and (s.suspected[0] or 0 < s.review_at[0] <= s.samples)
        if not is_resolved and (doubts or s.survey_at[0] <= s.samples):
            return RESOLVE
        if (
            may_watch
            and s.flops_per_sample
            and s.credit < (work + s.noted * s.watching_flops) * s.unit
        ):
            break
        is_resolved, s.is_examined = False, 0
        count = unwatched(s) if may_watch and s.newest_seen[0] else 0
        if count:
            flops = count * s.watching_flops
            s.credit += flops * s.unit * (not s.flops_per_sample)
            _pay(s, _WATCHING, flops)
            s.purse[0] -= flops
            watch(s, count)
        if s.watches:
            s.newest_seen[0], s.purse[0] = (
                s.samples,
                min(0, s.purse[0] + int(s.watching_share * work)),
            )
        standardise(s.columns, s.used, s.standardisation)
        limit(s.columns, s.used, s.standardisation, s.limits)
        if s.is_amount:
            refresh_scale(s.scale, s.targets)
        if s.has_prior:
            settle_prior(s.prior, s.classes)
        if not _update(s):
            return NOT_FINITE
    return DONE


def _update(s: State) -> bool:
    uniform(s)  # It takes as many bits as the general engine's seed for dropout.
    draw(s)
    outputs = forward(s)
    found = find_in_batch(s, outputs) if s.slot_tokens else 0
    if not math.isfinite(total(outputs, s.classes * s.lanes)):
        return False
    for item in range(_ITEMS):
        _pay(s, item, s.price[item])
    _pay(s, _RETRIEVAL, _SLOT_FLOPS * min(s.size, s.pool))
    _pay(s, _VOCABULARY, FLOPS_PER_WEIGHT * found * s.classes)
    differentiate_loss(s, outputs)
    if s.weighs:
        _weigh(s, outputs)
    backward(s)
    if found:
        step_tokens(s, found, outputs)
    s.steps, s.skipped = s.steps + 1, 0
    return True


def _weigh(s: State, at_outputs: Pointer) -> None:
    for i in range(s.rows):
        weight = loss_weight(s.weighing, s.labels[s.slots[i]], weight_in(s, s.slots[i]))
        for label in range(s.classes):
            at_outputs[label * s.lanes + i] *= weight


def run(state: int, mode: int, given: int, wanted: int, count: int) -> int:
    """It takes the addresses of the state, the values, and the targets or the answers.

    With the address of their `starts`, the values are entries.
    """
    s, values, targets = state_at(state), viewed(given, np.float64), viewed(wanted, np.float64)
    if mode in (SPEND, RESOLVED):
        return _spend(s, mode == RESOLVED)
    if mode == EXAMINE:
        examine_slots(s, viewed(given, np.int64), count, targets)
        return DONE
    s.done, starts = 0, viewed(s.starts, np.int64)
    answers = viewed(s.answers if mode == TEST_THEN_TRAIN else wanted, np.float64)
    for i in range(count):
        if s.starts:
            place_entries(s, values + 4 * starts[i], starts[i + 1] - starts[i])
        elif not place_values(s, values + i * s.given):
            return GENERAL
        s.place, row = i, answers + i * s.answer_width
        if mode in (ANSWER, BOUND, TEST_THEN_TRAIN) and not answer(s, row):
            return GENERAL if mode == TEST_THEN_TRAIN else NOT_FINITE
        if mode in (ANSWER, BOUND):
            s.done, s.best = i + 1, highest(row, s.answer_width)
            if mode == BOUND:
                asked = targets[0], targets[1]
                targets[1] = half_width(s.error_evidence, s.scale, s.embedding, s.width, asked)
            continue
        if mode == SHOW:
            show_readers(s, 0 if s.is_amount else int(targets[0]), targets[0])
            return DONE
        if not _take(s, targets + i):
            return GENERAL
        s.done = i + 1
        status = _spend(s, False)
        if status:
            return status
    return DONE
