"""Similarity-aware retrieval: draw what, with the samples like it, was used least."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from streamcl.core.devices import add_rows_, upload
from streamcl.memory.retrieval import Pool, Weighted
from streamcl.memory.store import Store
from streamcl.recipes.al_sar.similarity import ClassSimilarity

#: Use counts settle at this mean; the paper's k.
MEAN_USES = 4
BALANCED_WARMUP_SAMPLES = 50
#: Keeps exp(-uses) above zero for the lone sample of a new class.
_MAX_OWN_USES = 100


@dataclass(frozen=True)
class Uses:
    """The terms of the effective use frequency. `pool.uses` has each slot's own."""

    pool: Pool
    #: For each class, every class's use count, weighted by their similarity.
    similar: Tensor
    self_similarity: Tensor

    def by_slot(self, by_class: Tensor) -> Tensor:
        return by_class.index_select(0, self.pool.labels)


def undivided(uses: Uses, temperature: float) -> Tensor:
    """The paper's formula, as written."""
    return (uses.pool.uses + uses.by_slot(uses.similar)).double() / -temperature


def divided(uses: Uses, temperature: float) -> Tensor:
    """The form that the authors ran, which is nearly a weighting of classes."""
    effective = uses.by_slot(uses.similar) + uses.pool.uses * uses.by_slot(1 - uses.self_similarity)
    return effective.clamp_(min=0).double() / -(uses.pool.store_size * temperature)


def stratified(uses: Uses, temperature: float) -> Tensor:
    """Similar uses set each class's share of the draws; own uses divide it among its samples."""
    pool = uses.pool
    own = pool.uses.clamp(max=_MAX_OWN_USES).double().neg_()
    totals = add_rows_(own.new_zeros(len(pool.class_sizes)), pool.labels, own.exp())
    if len(own) < pool.store_size:  # A small class makes up for the pools that miss it.
        totals *= 1 - torch.pow(1 - len(own) / pool.store_size, pool.class_sizes.double())
    by_class = totals.log_() + uses.similar.double() / (pool.store_size * temperature)
    return own - uses.by_slot(by_class)


#: Each form gives the logarithm of every slot's weight in a draw.
FREQUENCIES = {form.__name__: form for form in (stratified, divided, undivided)}


class SimilarityAware(ClassSimilarity, Weighted):
    """Prefers samples that, with those like them, were trained on least lately."""

    class_arrays = (*ClassSimilarity.class_arrays, "class_uses")
    flops_per_slot = 16

    def __init__(
        self, coordinates: int, max_groups: int, frequency: str, temperature: float
    ) -> None:
        super().__init__(coordinates, max_groups)
        # Not the sum over stored samples: evicting a sample does not undo the training on it.
        self.class_uses = np.zeros(0, np.float64)
        self.frequency = frequency
        self.temperature = temperature

    def log_weights(self, pool: Pool, store: Store) -> Tensor:
        if store.arrivals <= BALANCED_WARMUP_SAMPLES:
            return -pool.class_sizes[pool.labels].log()
        similar, alike = self.weigh(upload(self.class_uses.astype(np.float32), store.device))
        return FREQUENCIES[self.frequency](Uses(pool, similar, alike), self.temperature)

    def fade(self, store: Store, pooled: np.ndarray, count: int) -> None:
        """Only pooled slots fade, by as much more as they are more rarely pooled."""
        store.column("uses")[pooled] *= 1 - count / (MEAN_USES * len(pooled))
        self.class_uses *= 1 - count / (MEAN_USES * store.drawable)

    def count_uses(self, store: Store, slots: np.ndarray) -> None:
        super().count_uses(store, slots)
        np.add.at(self.class_uses, store.labels[slots], 1)

    def flops(self, store: Store, rows: int) -> int:
        return super().flops(store, rows) + self.similarity_flops(rows)
