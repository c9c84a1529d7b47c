"""Exemplars: those whose mean best tracks their class's."""

from typing import ClassVar

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import normalize

from streamcl.memory.admission import Balanced
from streamcl.memory.store import Columns, Store


def herding_order(features: Tensor) -> np.ndarray:
    """Each next row brings the mean of the unit features so far closest to the mean of all."""
    units = normalize(features).cpu()
    mean = units.mean(0)
    wanted, taken, order = mean.clone(), torch.zeros(len(units)), []
    for _ in units:
        # Among unit vectors, the nearest has the largest dot product.
        order.append(int((units @ wanted + taken).argmax()))
        taken[order[-1]] = -torch.inf
        wanted += mean - units[order[-1]]
    return np.array(order)


def herding_flops(count: int, width: int) -> int:
    return count * (2 * count * width + count + 6 * width)


class Herded(Balanced):
    """Evicts a class's unranked samples first, and then from the end of its herding order."""

    #: 0 until a slot is ranked; the first of the order has the highest.
    columns: ClassVar[Columns] = {"merit": np.int32}

    def rank(self, store: Store, slots: np.ndarray, features: Tensor) -> None:
        store.column("merit")[slots[herding_order(features)]] = np.arange(len(slots), 0, -1)

    def unranked_classes(self, store: Store) -> np.ndarray:
        return np.unique(store.labels[store.column("merit") == 0])

    def _victim_within(self, store: Store, label: int, rng: Generator) -> int:
        """Among all of them, however many, so that the herding order is kept exactly."""
        slots = np.flatnonzero(store.labels == label)
        return int(slots[self._dispensability(store, slots, rng).argmax()])

    def _dispensability(self, store: Store, slots: np.ndarray, rng: Generator) -> np.ndarray:
        return rng.random(len(slots)) - store.column("merit")[slots]
