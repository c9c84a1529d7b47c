"""Storing a sample under `BalancedFresh`, and drawing a batch as `FreshFirst` does."""

import numpy as np

from streamcl.compiled.native import State, viewed
from streamcl.rules.arrays import fill
from streamcl.rules.memory import POOL_SLOTS, class_to_shrink, draw_fresh, most_used
from streamcl.rules.threshold import MAX_LABELS


def offer(s: State, label: int, amount: float, arrival: int) -> None:
    """`row` goes to a slot."""
    s.arrivals[0] += 1
    slot, sizes = s.size, s.class_sizes
    if slot < s.capacity:
        s.size += 1
    else:
        shrunk = class_to_shrink(sizes, s.classes, label, s)
        count = sizes[shrunk]
        slot = most_used(s.labels, s.uses, s.size, shrunk, count, s, s.candidates, POOL_SLOTS)
        sizes[shrunk] -= 1
        if s.follows_drift:
            s.quarantined -= s.doubted[slot]
    length = s.width + 2 * s.slot_tokens
    held, row, kept = s.stored + slot * length, s.row, s.width + 2 * min(s.tokens, s.granted)
    for i in range(kept):
        held[i] = row[i]
    fill(held + kept, length - kept, 0.0)
    key = viewed(s.key, np.uint8) + s.place * s.key_length
    for i in range(s.key_width):
        s.keys[slot * s.key_width + i] = key[i] if i < s.key_length else 0
    s.labels[slot], s.uses[slot] = label, 0
    sizes[label] += 1
    if s.weighs:
        s.slot_weights[slot] = s.given_weights[s.place]
    if s.is_amount:
        s.amounts[slot] = amount
    for i in range(MAX_LABELS if s.has_lists else 0):
        s.lists[slot * MAX_LABELS + i] = s.given_list[i]
    if s.watches:
        s.arrived[slot], s.newest_slots[arrival % s.noted] = arrival, slot
    if s.follows_drift:
        s.doubted[slot] = 0


def weight_in(s: State, slot: int) -> float:
    """`Store.weights`."""
    return float(s.slot_weights[slot]) if s.weighs and s.slot_weights[slot] else 1.0


def draw(s: State) -> None:
    """Fills `slots`, with repeats if there are too few, and counts the uses."""
    count = draw_fresh(s.draws, (s.size, s.quarantined, s.pool, s.rows), s, s.slots)
    for i in range(s.rows):
        s.slots[i] = slot = s.slots[i % count]
        s.uses[slot] += i < count
        s.fresh[i] = s.rows if i < count and s.uses[slot] == 1 else 0
