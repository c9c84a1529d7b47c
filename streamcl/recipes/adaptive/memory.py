"""A memory of features that keeps each input too, packed into as many bytes as it needs."""

import math
import sys

import numpy as np
from numpy.random import Generator

from streamcl.budget.spec import AUTO_SAMPLE_NBYTES
from streamcl.core.shape import Shape
from streamcl.core.state import Counters
from streamcl.engine.byte_budget import ByteBudget, Reservation
from streamcl.memory.admission import Admission
from streamcl.memory.episodic import Notes
from streamcl.memory.store import ARRIVED, SOURCE, Codecs, Columns, Store
from streamcl.recipes.closed_form.memory import FeatureMemory

#: Columns for a packed input's size, and for its pass through the frozen and an adapted encoder.
NBYTES, FROZEN_FLOPS, ADAPTED_FLOPS = "source_nbytes", "frozen_flops", "adapted_flops"
_COLUMNS: Columns = {SOURCE: object, ARRIVED: np.uint32, NBYTES: np.int32}
_COLUMNS = {**_COLUMNS, FROZEN_FLOPS: np.int64, ADAPTED_FLOPS: np.int64}
#: A slot's allowance is this much over the inputs' mean size, and is lowered once it is that much.
MARGIN, EXCESS = 1.04, 1.12
#: No input is kept that would take more than this share of the memory.
MAX_SHARE = 1 / 32


class InputMemory(FeatureMemory):
    """The inputs share a pool, to which each slot brings the same allowance of bytes."""

    auto_nbytes = 2 * AUTO_SAMPLE_NBYTES

    def __init__(
        self, codecs: Codecs, admission: Admission | None, window: int, store: Store
    ) -> None:
        super().__init__(codecs, admission, window, store)
        self.pool = Counters("allowance")
        for table in (self.store, self.recent):
            table.add_columns(_COLUMNS, lasting=True)

    def with_room(
        self, packed: bytes, byte_budget: ByteBudget, reserved: Reservation, spare_nbytes: int
    ) -> Notes:
        """Make room for an arriving input. The notes are empty if it cannot be kept."""
        store, allowance, nbytes = self.store, self.pool.allowance, sys.getsizeof(packed)
        if nbytes > MAX_SHARE * spare_nbytes:
            return {}
        mean = (self._used() + 2 * nbytes) / (store.size + 2 * self.recent.size + 2)
        if mean > allowance or (store.size == store.capacity and EXCESS * mean < allowance):
            before, allowance[...] = int(allowance), math.ceil(MARGIN * mean)
            if byte_budget.ledger.fits(byte_budget.min_nbytes(byte_budget.footprint(reserved))):
                byte_budget.make_room(byte_budget.footprint())
            else:
                allowance[...] = before
        return {SOURCE: packed, NBYTES: nbytes} if self._make_way(2 * nbytes) else {}

    def resize(self, slots: int, shape: Shape, rng: Generator) -> None:
        super().resize(slots, shape, rng)
        self._make_way(0)

    def nbytes_by_item(self, slots: int, shape: Shape, class_rows: int) -> dict[str, int]:
        return super().nbytes_by_item(slots, shape, class_rows) | {"inputs": self._room(slots)}

    def _room(self, slots: int) -> int:
        return (slots + 2 * self.window) * int(self.pool.allowance)

    def _used(self) -> int:
        """An input in the window counts twice, since it may have yet to reach the store."""
        return int(self.store.column(NBYTES).sum() + 2 * self.recent.column(NBYTES).sum())

    def _make_way(self, nbytes: int) -> bool:
        """By evicting the largest inputs, where that is enough."""
        if (excess := self._used() + nbytes - self._room(self.store.capacity)) <= 0:
            return True
        largest = np.argsort(-(sizes := self.store.column(NBYTES)), kind="stable")
        if (count := int(sizes[largest].cumsum().searchsorted(excess)) + 1) > len(largest):
            return False
        self.evict(largest[:count])
        return True
