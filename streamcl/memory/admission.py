"""Which samples a full memory keeps."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
from numpy.random import Generator

from streamcl.core.jit import compiled
from streamcl.memory.store import Columns, Store, StorePart, Values
from streamcl.rules.memory import POOL_SLOTS, class_to_shrink, members, most_used

#: The most samples that a rare class keeps beyond its share, and that share of the memory for all.
FLOOR_SAMPLES, FLOOR_SHARE = 64, 1 / 4


class Admission(StorePart, ABC):
    def offer(self, store: Store, sample: Values, label: int, rng: Generator) -> int | None:
        """The slot that the sample went to, if it was stored."""
        store.arrivals[...] = int(store.arrivals) + 1
        if (slot := self.slot_for(store, label, rng)) is not None:
            store.write(slot, sample, label)
        return slot

    def slot_for(self, store: Store, label: int, rng: Generator) -> int | None:
        return store.size if store.size < store.capacity else self.victim(store, label, rng)

    @abstractmethod
    def victim(self, store: Store, label: int, rng: Generator) -> int | None:
        """The slot that an arriving sample takes over, or None to turn it away."""

    @abstractmethod
    def survivors(self, store: Store, count: int, rng: Generator) -> np.ndarray:
        """The `count` slots to keep when the memory must shrink."""


class Reservoir(Admission):
    """Every sample so far is equally likely to be stored."""

    def victim(self, store: Store, label: int, rng: Generator) -> int | None:
        slot = int(rng.integers(store.arrivals))
        return slot if slot < store.capacity else None

    def survivors(self, store: Store, count: int, rng: Generator) -> np.ndarray:
        return rng.choice(store.size, count, replace=False)


class Balanced(Admission):
    """Every arrival is stored, in place of a random sample of the largest class."""

    def victim(self, store: Store, label: int, rng: Generator) -> int | None:
        label = compiled(class_to_shrink)(store.class_sizes, len(store.class_sizes), label, rng)
        return self._victim_within(store, label, rng)

    def survivors(self, store: Store, count: int, rng: Generator) -> np.ndarray:
        # Number each class's samples, and keep the lowest numbers.
        by_class = np.lexsort(
            (self._dispensability(store, np.arange(store.size), rng), store.labels)
        )
        starts = np.cumsum(store.class_sizes) - store.class_sizes
        ranks = np.arange(store.size) - starts[store.labels[by_class]]
        return by_class[np.argsort(ranks + rng.random(store.size))[:count]]

    def _victim_within(self, store: Store, label: int, rng: Generator) -> int:
        slots = np.empty(POOL_SLOTS + 1, np.int64)
        tries = 2 * store.size // int(store.class_sizes[label])
        count = compiled(members)(store.labels, store.size, label, tries, rng, slots, POOL_SLOTS)
        return int(slots[rng.integers(count)])

    def _dispensability(self, store: Store, slots: np.ndarray, rng: Generator) -> np.ndarray:
        return rng.random(len(slots))


class BalancedFresh(Balanced):
    """Evicts a class's most used sample, so that few leave before they were trained on."""

    #: Counted by the retriever. If it counts none, this is `Balanced`.
    columns: ClassVar[Columns] = {"uses": np.float32}

    def _victim_within(self, store: Store, label: int, rng: Generator) -> int:
        held, slots = int(store.class_sizes[label]), np.empty(POOL_SLOTS + 1, np.int64)
        uses = store.columns["uses"]
        return compiled(most_used)(
            store.labels, uses, store.size, label, held, rng, slots, POOL_SLOTS
        )

    def _dispensability(self, store: Store, slots: np.ndarray, rng: Generator) -> np.ndarray:
        return rng.random(len(slots)) + store.column("uses")[slots]


class Proportional(Balanced):
    """Every arrival is stored, and classes keep their shares of the stream, down to a floor."""

    class_arrays = ("seen",)

    def __init__(self) -> None:
        self.seen = np.zeros(0, np.int64)

    def offer(self, store: Store, sample: Values, label: int, rng: Generator) -> int | None:
        self.seen[label] += 1
        return super().offer(store, sample, label, rng)

    def victim(self, store: Store, label: int, rng: Generator) -> int | None:
        sizes = store.class_sizes
        floor = min(FLOOR_SAMPLES, FLOOR_SHARE * store.capacity / np.count_nonzero(sizes))
        excess = (sizes > max(1, floor)) * sizes / np.maximum(self.seen, 1)
        return self._victim_within(store, int((excess if excess.any() else sizes).argmax()), rng)

    def drop_class(self, index: int, into: int | None) -> None:
        if into is not None:
            self.seen[into] += self.seen[index]
        super().drop_class(index, into)


class Greedy(Balanced):
    """GDumb's sampler: a class that has its share keeps the samples it has."""

    def victim(self, store: Store, label: int, rng: Generator) -> int | None:
        # A class one short of the largest has its share: growing would only swap the two.
        has_share = store.class_sizes[label] >= max(1, store.class_sizes.max() - 1)
        return None if has_share else super().victim(store, label, rng)


ADMISSIONS: dict[str, type[Admission]] = {
    "balanced": Balanced,
    "balanced-fresh": BalancedFresh,
    "greedy": Greedy,
    "reservoir": Reservoir,
}
