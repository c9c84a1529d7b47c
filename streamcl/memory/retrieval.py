"""Which stored samples make up a batch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from streamcl.core.devices import upload
from streamcl.memory.store import POOL_SLOTS, Columns, Store, StorePart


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
        """`count` different slots and their labels; `count` is at most the store's size.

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
        slots = rng.choice(store.size, count, replace=False)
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


class Weighted(Retriever, ABC):
    """Draws by weight from every slot or, in a large store, from a uniform pool of them."""

    columns: ClassVar[Columns] = {"uses": np.float32}
    counts_uses = True

    def draw(
        self, store: Store, count: int, rng: Generator, one_in: int = 1
    ) -> tuple[Tensor, Tensor]:
        size, device = _pool_size(store, count), store.device
        if size == store.size:
            slots = np.arange(size)
        else:
            slots = rng.choice(store.size, size, replace=False, shuffle=False)
        pool = Pool(
            upload(store.labels[slots], device).long(),
            upload(store.column("uses")[slots], device),
            upload(store.class_sizes, device),
            store.size,
        )
        chosen = draw_weighted(self.log_weights(pool, store), count, rng)
        self.fade(store, slots, count // one_in)
        return upload(slots, device)[chosen], pool.labels[chosen]

    def count_uses(self, store: Store, slots: np.ndarray) -> None:
        store.column("uses")[slots] += 1

    def flops(self, store: Store, rows: int) -> int:
        return self.flops_per_slot * _pool_size(store, rows)

    @property
    @abstractmethod
    def flops_per_slot(self) -> int: ...

    @abstractmethod
    def log_weights(self, pool: Pool, store: Store) -> Tensor: ...

    def fade(self, store: Store, pooled: np.ndarray, count: int) -> None:
        """Age the use counts, before a draw of `count` adds to them."""


class FreshFirst(Weighted):
    """A slot weighs (1 + its uses)^-freshness / sqrt(its class's size)."""

    flops_per_slot = 10

    def __init__(self, freshness: float) -> None:
        self.freshness = freshness

    def log_weights(self, pool: Pool, store: Store) -> Tensor:
        by_class = pool.class_sizes.log().mul_(-0.5).index_select(0, pool.labels)
        return by_class.sub_(pool.uses.log1p(), alpha=self.freshness)


def draw_weighted(log_weights: Tensor, count: int, rng: Generator) -> Tensor:
    """Draw without replacement, by the Gumbel trick, which no weight can underflow.

    The noise comes from the host, so that a seed means the same on every device.
    """
    exponentials = upload(rng.standard_exponential(len(log_weights)), log_weights.device)
    return torch.topk(log_weights - exponentials.log_(), count).indices


def _pool_size(store: Store, count: int) -> int:
    """A pool much smaller than 16 batches would leave the weights little say."""
    return min(store.size, max(POOL_SLOTS, 16 * count))
