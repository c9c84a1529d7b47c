"""Storing a sample under `BalancedFresh`, and drawing a batch as `FreshFirst` does."""

import math

from streamcl.compiled.kernels.compiler import jit
from streamcl.compiled.kernels.inputs import bit_length
from streamcl.compiled.kernels.native import State, integer_from
from streamcl.compiled.kernels.numerics import fill, highest, uniform, up_to
from streamcl.compiled.layout import TABLED_USES
from streamcl.memory.admission import COMPARED_SAMPLES
from streamcl.memory.store import POOL_SLOTS


@jit
def offer(s: State, label: int, amount: float, arrival: int) -> int:
    """`row` goes to the slot that it returns."""
    s.arrivals[0] += 1
    slot = s.size
    if slot < s.capacity:
        s.size += 1
    else:
        slot = _victim(s, label)
        s.class_sizes[s.labels[slot]] -= 1
        if s.follows_drift:
            s.quarantined -= s.doubted[slot]
    length = s.width + 2 * s.slot_tokens
    held, row, kept = s.stored + slot * length, s.row, s.width + 2 * min(s.tokens, s.granted)
    for i in range(kept):
        held[i] = row[i]
    fill(held + kept, length - kept, 0.0)
    for i in range(s.key_width):
        s.keys[slot * s.key_width + i] = s.key[i] if i < s.key_length else 0
    s.labels[slot], s.uses[slot] = label, 0
    s.class_sizes[label] += 1
    if s.is_amount:
        s.amounts[slot] = amount
    if s.watches:
        s.arrived[slot], s.newest_slots[arrival % s.noted] = arrival, slot
    if s.follows_drift:
        s.doubted[slot] = 0
    return slot


@jit
def _victim(s: State, label: int) -> int:
    sizes, slots, count = s.class_sizes, s.candidates, 0
    largest = sizes[highest(sizes, s.classes)]
    if sizes[label] < largest:
        for other in range(s.classes):
            slots[count] = other
            count += sizes[other] == largest
        label, count = slots[up_to(s, count - 1)], 0
    for slot in range(s.size if s.size <= POOL_SLOTS else 0):
        slots[count] = slot
        count += s.labels[slot] == label
    while not count:
        for _ in range(min(POOL_SLOTS, COMPARED_SAMPLES * s.size // sizes[label])):
            slots[count] = slot = up_to(s, s.size - 1)
            count += s.labels[slot] == label
    victim, most = 0, -1.0
    for i in range(count):
        dispensability = uniform(s) + s.uses[slots[i]]
        if dispensability > most:
            victim, most = slots[i], dispensability
    return victim


@jit
def draw(s: State) -> int:
    """Fills `slots`, and counts the uses. Returns how many of them differ."""
    sizes, whole, pool, waits = s.trusted_sizes, s.size, s.candidates, s.waits
    for label in range(s.classes):
        sizes[label] = s.class_sizes[label]
    is_sifted = 0 < s.quarantined < s.size
    if is_sifted:
        whole = 0
        for slot in range(s.size):
            s.trusted[whole] = slot
            whole += not s.doubted[slot]
            if s.doubted[slot]:
                sizes[s.labels[slot]] -= 1
    count, size = min(s.rows, whole), min(whole, s.pool)
    _choose(s, whole, size)
    integer_from(s.exponentials, (s.generator, size, waits))
    by_class, best = s.chances, s.logits
    for label in range(s.classes):
        by_class[label] = float(sizes[label]) ** s.balance
    fill(best, count, math.inf)
    for i in range(size):
        slot = s.trusted[pool[i]] if is_sifted else pool[i]
        uses = s.uses[slot]
        wear = s.by_uses[int(uses)] if uses < TABLED_USES else (1.0 + uses) ** s.freshness
        wait, place = min(waits[i] * wear * by_class[s.labels[slot]], 1e300), count - 1
        if wait < best[place]:
            while place and wait < best[place - 1]:
                best[place], s.slots[place] = best[place - 1], s.slots[place - 1]
                place -= 1
            best[place], s.slots[place] = wait, slot
    for i in range(s.rows):
        if i < count:
            s.uses[s.slots[i]] += 1
        else:
            s.slots[i] = s.slots[i % count]
    return count


@jit
def _choose(s: State, whole: int, size: int) -> None:
    """`Generator.choice` with no replacement and no shuffle, by both of numpy's ways."""
    pool, marks = s.candidates, s.marks
    if size == whole or (whole > 10_000 and size > whole // 20):
        for i in range(whole):
            pool[i] = i
        for i in range(whole - 1, whole - size - 1 if size < whole else whole, -1):
            other = up_to(s, i)
            pool[i], pool[other] = pool[other], pool[i]
        for i in range(size):
            pool[i] = pool[whole - size + i]
        return
    mask = (4 << bit_length(size - 1)) - 1  # `marks` is a hash set of those chosen.
    fill(marks, mask + 1, -1)
    for i in range(size):
        last = whole - size + i
        pool[i] = drawn = up_to(s, last)
        place = drawn & mask
        while marks[place] >= 0 and marks[place] != drawn:
            place = (place + 1) & mask
        if marks[place] == drawn:
            pool[i], place = last, last & mask
            while marks[place] >= 0:
                place = (place + 1) & mask
        marks[place] = pool[i]
