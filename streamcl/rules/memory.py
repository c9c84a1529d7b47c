"""Which sample a balanced memory evicts, and which ones a batch replays."""

import math
from typing import Any, NamedTuple

from streamcl.rules.arrays import F32, F64, I32, I64, U8, bit_length, fill, highest

#: The most slots that one draw or eviction looks at, so that its cost is bounded.
POOL_SLOTS = 4096
#: How many of a class's samples an eviction from a large store hopes to compare.
COMPARED_SAMPLES = 32
#: `by_uses` has a sample's weight for fewer uses than this.
TABLED_USES = 256


class DrawState(NamedTuple):
    labels: I32
    uses: F32
    class_sizes: I32
    classes: int
    doubted: U8
    freshness: float
    balance: float
    by_uses: F64
    #: Spare: for each slot; for each of a pool, and eight; for each class; for each of a batch.
    trusted: I64
    pool: I64
    marks: I64
    by_class: F64
    best: F64


def up_to(rng: Any, last: int) -> int:
    return rng.integers(0, last + 1)


def uniform(rng: Any) -> float:
    return rng.random()


def class_to_shrink(sizes: I32, classes: int, label: int, rng: Any) -> int:
    """The arrival's own, unless another is larger. Then it is any of the largest."""
    largest, count = sizes[highest(sizes, classes)], 0
    if sizes[label] == largest:
        return label
    for other in range(classes):
        count += sizes[other] == largest
    passed, label = up_to(rng, count - 1), -1
    while passed >= 0:
        label += 1
        passed -= sizes[label] == largest
    return label


def members(labels: I32, size: int, label: int, tries: int, rng: Any, slots: I64, pool: int) -> int:
    """A class's slots: all or, in a store beyond a `pool`, at least one from rounds of tries.

    `slots` has room for a pool and one more. Returns their number.
    """
    count = 0
    for slot in range(size if size <= pool else 0):
        slots[count] = slot
        count += labels[slot] == label
    while not count:
        for _ in range(min(pool, tries)):
            slots[count] = slot = up_to(rng, size - 1)
            count += labels[slot] == label
    return count


def most_used(
    labels: I32, uses: F32, size: int, label: int, of_class: int, rng: Any, slots: I64, pool: int
) -> int:
    """Of a class that has this many samples. Chance decides among equals."""
    victim, most, tries = 0, -1.0, COMPARED_SAMPLES * size // of_class
    for i in range(members(labels, size, label, tries, rng, slots, pool)):
        dispensability = uniform(rng) + uses[slots[i]]
        if dispensability > most:
            victim, most = slots[i], dispensability
    return victim


def draw_fresh(d: DrawState, sizes: tuple[int, int, int, int], rng: Any, slots: I64) -> int:
    """By weight and without replacement: those whose exponential waits end first.

    `sizes` are of the store, of its quarantine, of a pool and of a batch. Returns how many it drew.
    """
    stored, quarantined, pooled, rows = sizes
    labels, by_class, pool, best, whole = d.labels, d.by_class, d.pool, d.best, stored
    for label in range(d.classes):
        by_class[label] = d.class_sizes[label]
    is_sifted = 0 < quarantined < stored
    if is_sifted:
        whole = 0
        for slot in range(stored):
            if d.doubted[slot]:
                by_class[labels[slot]] -= 1
            else:
                d.trusted[whole], whole = slot, whole + 1
    for label in range(d.classes):
        by_class[label] = by_class[label] ** d.balance
    count, size = min(rows, whole), min(whole, pooled)
    _choose(whole, size, rng, pool, d.marks)
    fill(best, count, math.inf)
    for i in range(size):
        slot = d.trusted[pool[i]] if is_sifted else pool[i]
        uses, chance, place = d.uses[slot], uniform(rng), count - 1
        wear = d.by_uses[int(uses)] if uses < TABLED_USES else (1.0 + uses) ** d.freshness
        mean_wait = min(wear * by_class[labels[slot]], 1e300)
        if chance * mean_wait >= best[place]:  # The wait is longer still, so it needs no logarithm.
            continue
        wait = -math.log1p(-chance) * mean_wait
        if wait < best[place]:
            while place and wait < best[place - 1]:
                best[place], slots[place] = best[place - 1], slots[place - 1]
                place -= 1
            best[place], slots[place] = wait, slot
    return count


def _choose(whole: int, size: int, rng: Any, pool: I64, marks: I64) -> None:
    """Floyd's sampling without replacement. `marks` is a hash set of those chosen."""
    if size == whole:
        for i in range(whole):
            pool[i] = i
        return
    mask = (4 << bit_length(size - 1)) - 1
    fill(marks, mask + 1, -1)
    for i in range(size):
        last = whole - size + i
        pool[i] = drawn = up_to(rng, last)
        place = drawn & mask
        while marks[place] >= 0 and marks[place] != drawn:
            place = (place + 1) & mask
        if marks[place] == drawn:
            pool[i], place = last, last & mask
            while marks[place] >= 0:
                place = (place + 1) & mask
        marks[place] = pool[i]
