"""Compressing the memory as it fills: raw while samples fit, and then ever shorter codes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from fractions import Fraction
from functools import partial

import numpy as np

from streamcl.budget.ledger import Bill, Work
from streamcl.core.shape import Shape
from streamcl.core.state import State
from streamcl.engine.byte_budget import ByteBudget
from streamcl.memory.transform import MIN_NBYTES, Tiling, TransformCode
from streamcl.samples.kind import INPUTS

#: What is left of each code, each time that the memory is full.
SHORTENING = 0.85
#: It stays raw where encoding would take more than this share of a sample's FLOPs.
MAX_SHARE = 0.5
#: The bits are shared out by the spectrum of about this many tiles.
FITTED_TILES = 512
#: A memory of fewer tiles would lose to the tables much of what it gains.
MIN_TILES = 64


class Compression:
    def __init__(self, byte_budget: ByteBudget, max_ratio: float) -> None:
        self.byte_budget, self.memory, self.store = (
            byte_budget,
            byte_budget.memory,
            byte_budget.store,
        )
        self.max_ratio = max_ratio
        self.raw = self.store.codecs[INPUTS]
        self.code: TransformCode | None = None

    def due(self, rate: Callable[[], Fraction]) -> Work | None:
        """It goes before any update. Until it is paid for, the memory evicts as a raw one does."""
        store, byte_budget = self.store, self.byte_budget
        if self.code and byte_budget.wanted_shape:
            return Work(store.size * store.decoding_flops, self._decompress)
        if self.code or store.size < store.capacity or byte_budget.ledger.byte_cap is None:
            return None
        tiling = Tiling.of(store.shape)
        if tiling.longest < MIN_NBYTES or tiling.flops > MAX_SHARE * rate():
            return None
        if store.size * tiling.tiles < MIN_TILES + 8192 // math.prod(tiling.tile):
            return None
        fitted = min(store.size, math.ceil(FITTED_TILES / tiling.tiles))
        flops = (store.size + fitted) * tiling.flops
        return Work(flops, partial(self._compress, fitted, flops))

    def make_way(self) -> None:
        """Shorten the codes of a full memory. It takes no arithmetic."""
        if (code := self.code) and self.store.size == self.store.capacity:
            shortest = max(MIN_NBYTES, math.ceil(math.prod(code.tiling.tile) / self.max_ratio))
            if code.width > shortest:
                code.width = max(shortest, int(SHORTENING * code.width))
                self.store.reallocate(self.store.size, self.store.shape, np.arange(self.store.size))
                self.byte_budget.make_room(self.byte_budget.footprint())

    def state_dict(self) -> State:
        if not self.code:
            return {}
        wanted = self.byte_budget.wanted_shape
        return {"width": self.code.width, "wanted_shape": wanted and list(wanted)}

    def load_state_dict(self, state: State, shape: Shape) -> None:
        """Before the tables, which then fill the code's own."""
        self._use(code := TransformCode(shape))
        code.width, self.store.codecs = state["width"], {**self.store.codecs, INPUTS: code}
        self.byte_budget.wanted_shape = state["wanted_shape"] and Shape(*state["wanted_shape"])

    def _compress(self, fitted: int, flops: int) -> Iterator[Bill]:
        yield Bill({"encoding": flops})
        store = self.store
        self._use(code := TransformCode(store.shape))
        examples = store.samples(np.linspace(0, store.size - 1, fitted).astype(np.int64))
        code.fit(sample[INPUTS] for sample in examples)
        store.recode(code, store.shape, store.size, np.arange(store.size))
        self.byte_budget.make_room(self.byte_budget.footprint())

    def _decompress(self) -> Iterator[Bill]:
        """A larger image, or the first in colour, needs another code. So it starts raw again."""
        store, byte_budget, shape = self.store, self.byte_budget, self.byte_budget.wanted_shape
        assert shape
        footprint, byte_budget.wanted_shape = (
            replace(byte_budget.footprint(), slot_shape=shape),
            None,
        )
        if (slots := byte_budget.affordable_slots(footprint) or 0) < byte_budget.min_slots:
            return
        keep = self.memory.survivors(slots, byte_budget.rng)
        yield Bill({"encoding": len(keep) * store.decoding_flops})
        store.recode(self.raw, shape, len(keep), keep)
        self._use(None)
        byte_budget.make_room(footprint)

    def _use(self, code: TransformCode | None) -> None:
        self.code = code
        self.byte_budget.tables.pop("codec", None)
        if code:
            self.byte_budget.tables["codec"] = code
