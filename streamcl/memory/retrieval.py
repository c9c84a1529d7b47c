"""Which stored samples make up a batch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cache
from typing import ClassVar

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from streamcl.core.devices import upload
from streamcl.core.jit import compiled
from streamcl.memory.store import QUARANTINED, Columns, Store, StorePart
from streamcl.rules.arrays import Spare
from streamcl.rules.memory import POOL_SLOTS, TABLED_USES, DrawState, draw_fresh

#: A pool of much fewer batches would leave the weights little say.
POOL_BATCHES = 16


@dataclass(frozen=True)
class Sketch:
    """Each sample's gradient at a few weights, shallowest first."""

    #: Batch rows × live coordinates.
    gradients: Tensor
    #: Coordinates before this one lie in frozen blocks, and have no column.
    first_live: int


class Retriever(StorePart, ABC):
    #: Whether `count_uses` needs the drawn slots back from the device.
    counts_uses: ClassVar[bool] = False

    @abstractmethod
    def draw(
        self, store: Store, count: int, rng: Generator, one_in: int = 1
    ) -> tuple[Tensor, Tensor]:
        """`count` different slots and their labels; `count` is at most `store.drawable`.

        `one_in` says what share of them will be trained on.
        """

    def count_uses(self, store: Store, slots: np.ndarray) -> None:
        """Take the slots of the last draw."""

    def observe(self, labels: Tensor, sketch: Sketch) -> None:
        """Learn from the batch's gradients. Only called if the recipe has a probe."""

    def flops(self, store: Store, rows: int) -> int:
        """The cost of one `draw` and one `observe`."""
        return 0


class Uniform(Retriever):
    def draw(
        self, store: Store, count: int, rng: Generator, one_in: int = 1
    ) -> tuple[Tensor, Tensor]:
        trusted = store.trusted()
        slots = rng.choice(store.size if trusted is None else trusted, count, replace=False)
        labels = store.labels[slots].astype(np.int64)
        return upload(slots, store.device), upload(labels, store.device)


@dataclass(frozen=True)
class Pool:
    """The slots that one draw chooses among, on the device."""

    labels: Tensor
    uses: Tensor
    #: For each class, its samples in the whole store.
    class_sizes: Tensor
    store_size: int
    #: On the host.
    slots: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    #: Where the retriever `reads` them.
    losses: Tensor | None = None
    ages: Tensor | None = None
    features: Tensor | None = None


class Pooled(Retriever, ABC):
    """Draws by weight from every slot or, in a large store, from a uniform pool of them.

    The Gumbel trick draws without replacement, and no weight can underflow it. Its noise comes
    from the host, so that a seed means the same on every device.
    """

    columns: ClassVar[Columns] = {"uses": np.float32}
    counts_uses = True
    #: A pool has this many slots, or `POOL_BATCHES` batches if that is more.
    pool_slots = POOL_SLOTS

    def __init_subclass__(cls) -> None:
        cls.columns = {**Pooled.columns, **cls.columns}

    def pooled(self, store: Store, count: int, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
        """The slots to choose among, and each class's samples that may be replayed."""
        trusted = store.trusted()
        total = store.size if trusted is None else len(trusted)
        if (size := self.pool_size(total, count)) == total:
            slots = np.arange(size)
        else:
            slots = rng.choice(total, size, replace=False, shuffle=False)
        if trusted is None:
            return slots, store.class_sizes
        return trusted[slots], np.bincount(store.labels[trusted], minlength=len(store.class_sizes))

    def count_uses(self, store: Store, slots: np.ndarray) -> None:
        store.column("uses")[slots] += 1

    def flops(self, store: Store, rows: int) -> int:
        return self.flops_per_slot * self.pool_size(store.size, rows)

    def pool_size(self, slots: int, count: int) -> int:
        return min(slots, max(self.pool_slots, POOL_BATCHES * count))

    @property
    @abstractmethod
    def flops_per_slot(self) -> int: ...


class Weighted(Pooled, ABC):
    """Its weights are worked out on the device."""

    def draw(
        self, store: Store, count: int, rng: Generator, one_in: int = 1
    ) -> tuple[Tensor, Tensor]:
        (slots, sizes), device = self.pooled(store, count, rng), store.device
        pool = Pool(
            upload(store.labels.take(slots).astype(np.int64), device),
            upload(store.column("uses").take(slots), device),
            upload(sizes, device),
            store.drawable,
            slots,
            **{name: upload(getattr(store, name)[slots], device) for name in self.reads},
        )
        chosen = draw_weighted(self.log_weights(pool, store), count, rng)
        self.fade(store, slots, count // one_in)
        return upload(slots, device).index_select(0, chosen), pool.labels.index_select(0, chosen)

    @abstractmethod
    def log_weights(self, pool: Pool, store: Store) -> Tensor: ...

    def fade(self, store: Store, pooled: np.ndarray, count: int) -> None:
        """Age the use counts, before a draw of `count` adds to them."""


class FreshFirst(Pooled):
    """A slot weighs (1 + its uses)^-freshness × (its class's size)^-balance.

    The host has all of that, so it draws for every device.
    """

    flops_per_slot = 10

    def __init__(
        self, freshness: float, balance: float = 0.5, pool_slots: int = POOL_SLOTS
    ) -> None:
        self.freshness, self.balance, self.pool_slots = freshness, balance, pool_slots

    def state(self, store: Store, rows: int, spare: Spare = np.empty) -> DrawState:
        pool, classes = self.pool_size(store.capacity, rows), len(store.class_sizes)
        return DrawState(
            *(store.columns["label"], store.columns["uses"], store.class_sizes, classes),
            store.columns.get(QUARANTINED, np.zeros(0, np.bool_)),
            *(float(self.freshness), float(self.balance), _by_uses(self.freshness)),
            *(spare(size, np.int64) for size in (store.capacity, pool, 8 * pool)),
            *(spare(size, np.float64) for size in (classes, rows)),
        )

    def draw(
        self, store: Store, count: int, rng: Generator, one_in: int = 1
    ) -> tuple[Tensor, Tensor]:
        sizes = store.size, store.size - store.drawable, self.pool_size(store.size, count), count
        slots = np.empty(count, np.int64)
        compiled(draw_fresh)(self.state(store, count), sizes, rng, slots)
        labels = store.labels.take(slots).astype(np.int64)
        return upload(slots, store.device), upload(labels, store.device)


@cache
def _by_uses(freshness: float) -> np.ndarray:
    return np.arange(1.0, TABLED_USES + 1) ** freshness


def draw_weighted(log_weights: Tensor, count: int, rng: Generator) -> Tensor:
    exponentials = upload(rng.standard_exponential(len(log_weights)), log_weights.device)
    return torch.topk(log_weights - exponentials.log_(), count).indices
