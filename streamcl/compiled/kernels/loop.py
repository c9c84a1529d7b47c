"""`Engine.learn` and `Engine.spend`, and the one function that Python calls."""

import hashlib
import math
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from streamcl.budget.ledger import FLOP_ITEMS
from streamcl.compiled.kernels import inputs, network
from streamcl.compiled.kernels.answers import answer, readers_flops, show_readers
from streamcl.compiled.kernels.columns import observe
from streamcl.compiled.kernels.compiler import jit
from streamcl.compiled.kernels.error_log import replay
from streamcl.compiled.kernels.memory import draw, offer
from streamcl.compiled.kernels.native import Pointer, State, state_at, viewed
from streamcl.compiled.kernels.numerics import highest, total, up_to
from streamcl.compiled.kernels.prior import count_class, settle_prior
from streamcl.compiled.kernels.vocabulary import find_in_batch, observe_tokens, step_tokens
from streamcl.compiled.kernels.watching import unwatched, watch
from streamcl.compiled.layout import (
    ANSWER,
    ARRAYS,
    DONE,
    GENERAL,
    LEARN,
    NOT_FINITE,
    PLACES,
    RECOUNT,
    RESOLVE,
    RESOLVED,
)
from streamcl.core.jit import dispatcher_of
from streamcl.engine.readers import FLOP_SHARE
from streamcl.memory.retrieval import FreshFirst
from streamcl.samples.features import MAX_MAGNITUDE
from streamcl.samples.vocabulary import FLOPS_PER_WEIGHT

_ITEMS, _SLOT_FLOPS = len(FLOP_ITEMS), FreshFirst.flops_per_slot
_READERS, _WATCHING, _RETRIEVAL, _VOCABULARY = map(
    FLOP_ITEMS.index, ("quick_readers", "watching", "retrieval", "vocabulary")
)


@jit
def _pay(s: State, item: int, flops: int) -> None:
    s.spent[item] += flops
    s.credit -= flops * s.unit


@jit
def _max_flops(s: State) -> int:
    tokens = FLOPS_PER_WEIGHT * s.rows * s.granted * s.classes
    return s.update_flops + _SLOT_FLOPS * min(s.size, s.pool) + tokens


@jit
def _take(s: State, target: Pointer) -> bool:
    """False, with nothing changed, for a sample that the general engine must take."""
    label, amount = (0, target[0]) if s.is_amount else (int(target[0]), 0.0)
    flops = readers_flops(s) if s.window else 0
    if (
        label < 0
        or (s.can_grow and s.size == s.capacity)
        or (s.tokens and not inputs.tokens_fit(s))
    ):
        return False
    if 0 < FLOP_SHARE * s.flops_per_sample < flops or not abs(amount) <= MAX_MAGNITUDE:
        return False
    if s.window:
        s.spent[_READERS] += flops
        show_readers(s, label, amount)
    s.is_examined = 0
    if s.tokens:
        s.is_crowded = 0
        observe_tokens(s)
        s.lengths[inputs.bit_length(s.tokens - 1)] += 1
    s.healed[0] |= observe(
        s.row, s.used, s.width, (s.counts, s.means, s.squares, s.first), s.system
    )
    s.column_samples[0] += 1
    if s.is_amount:
        tables = s.target_counts, s.target_means, s.target_squares, s.target_first
        s.target_healed[0] |= observe(target, 1, 1, tables, s.system)
        s.target_samples[0] += 1
        s.zeros[0] += amount == 0
        if not s.scale_spread[0]:
            s.scale_mean[0] = s.target_means[0]
    s.samples += 1
    if s.has_prior:
        count_class(s, label, s.samples)
    offer(s, label, amount, s.samples % 2**32)
    if s.earns:
        s.credit += (
            (s.flops_per_sample - flops) * s.unit
            if s.flops_per_sample
            else s.updates * _max_flops(s)
        )
    return True


@jit
def _spend(s: State, is_resolved: bool) -> int:
    work = _max_flops(s)
    while s.credit >= work * s.unit:
        may_watch = s.watches != 0 and s.purse[0] >= 0
        if (
            s.follows_drift
            and not is_resolved
            and (s.suspected[0] or 0 < s.review_at[0] <= s.samples)
        ):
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
        inputs.refresh(s)
        if s.has_prior:
            settle_prior(s)
        if not _update(s):
            return NOT_FINITE
    return DONE


@jit
def _update(s: State) -> bool:
    up_to(s, 2**63 - 1)  # The general engine's seed for dropout.
    drawn, outputs = draw(s), network.forward(s)
    found = find_in_batch(s, outputs) if s.slot_tokens else 0
    if not math.isfinite(total(outputs, s.classes * s.lanes)):
        return False
    for item in range(_ITEMS):
        _pay(s, item, s.price[item])
    _pay(s, _RETRIEVAL, _SLOT_FLOPS * min(s.size, s.pool))
    _pay(s, _VOCABULARY, FLOPS_PER_WEIGHT * found * s.classes)
    network.differentiate_loss(s, outputs)
    network.backward(s)
    if found:
        step_tokens(s, found, drawn, outputs)
    s.steps, s.skipped = s.steps + 1, 0
    return True


@jit
def _run(s: State, mode: int, values: Pointer, targets: Pointer, count: int) -> int:
    """With no `count`, the one sample is in the entries. `targets` also takes the answers."""
    if mode == RECOUNT:
        s.is_examined, s.quarantined = 0, 0
        if s.follows_drift:
            replay(s)
            for slot in range(s.size):
                s.quarantined += s.doubted[slot]
        return DONE
    if mode != ANSWER and mode != LEARN:
        return _spend(s, mode == RESOLVED)
    s.done = 0
    for i in range(max(1, count)):
        if not count:
            inputs.place_entries(s)
        elif not inputs.place_values(s, values + i * s.given):
            return GENERAL
        if mode == ANSWER:
            if not answer(s, targets + i * s.classes):
                return NOT_FINITE
            s.done, s.best = i + 1, highest(targets + i * s.classes, s.classes)
            continue
        if not _take(s, targets + i):
            return GENERAL
        s.done = i + 1
        status = _spend(s, False)
        if status:
            return status
    return DONE


@cache
def compiled() -> Callable[[int, int, int, int, int], int]:
    """It takes the addresses of the state, the values and the targets."""
    # numba would take its cached code for current as long as this one file is.
    version = _digest()

    def run(state: int, mode: int, values: int, targets: int, count: int) -> int:
        assert version is not None
        given, wanted = viewed(values, np.float64), viewed(targets, np.float64)
        return _run(state_at(state), mode, given, wanted, count)

    return dispatcher_of(run).compile("int64(int64, int64, int64, int64, int64)")


def _digest() -> int:
    """Of every kernel's source, and of the constants that they take from the engine."""
    found = hashlib.sha256()
    for name in sorted(name for name in sys.modules if name.startswith(f"{__package__}.")):
        names = vars(sys.modules[name])
        constants = [
            (k, v) for k, v in names.items() if k.isupper() and isinstance(v, int | float | tuple)
        ]
        found.update(
            Path(names["__file__"]).read_bytes() + repr((constants, PLACES, ARRAYS)).encode()
        )
    return int.from_bytes(found.digest()[:4])
