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
from streamcl.engine.space import Space
from streamcl.memory.transform import LEAST_NBYTES, Tiling, TransformCode
from streamcl.samples.kind import INPUTS

#: What is left of each code, each time that the memory is full.
SHORTENING = 0.85
#: It stays raw where encoding would take more than this share of a sample's FLOPs.
MOST_SHARE = 0.5
#: The bits are shared out by the spectrum of about this many tiles.
FITTED_TILES = 512
#: A memory of fewer tiles would lose to the tables much of what it gains.
LEAST_TILES = 64


class Packing:
    def __init__(self, space: Space, most_ratio: float) -> None:
        self.space, self.memory, self.store = space, space.memory, space.store
        self.most_ratio = most_ratio
        self.raw = self.store.codecs[INPUTS]
        self.code: TransformCode | None = None

    def due(self, rate: Callable[[], Fraction]) -> Work | None:
        """It goes before any update. Until it is paid for, the memory evicts as a raw one does."""
        store, space = self.store, self.space
        if self.code and space.wanted_shape:
            return Work(store.size * store.decoding_flops, self._unpack)
        if self.code or store.size < store.capacity or space.ledger.byte_cap is None:
            return None
        tiling = Tiling.of(store.shape)
        if tiling.longest < LEAST_NBYTES or tiling.flops > MOST_SHARE * rate():
            return None
        if store.size * tiling.tiles < LEAST_TILES + 8192 // math.prod(tiling.tile):
            return None
        fitted = min(store.size, math.ceil(FITTED_TILES / tiling.tiles))
        flops = (store.size + fitted) * tiling.flops
        return Work(flops, partial(self._pack, fitted, flops))

    def make_way(self) -> None:
        """Shorten the codes of a full memory. It takes no arithmetic."""
        if (code := self.code) and self.store.size == self.store.capacity:
            shortest = max(LEAST_NBYTES, math.ceil(math.prod(code.tiling.tile) / self.most_ratio))
            if code.width > shortest:
                code.width = max(shortest, int(SHORTENING * code.width))
                self.store.reallocate(self.store.size, self.store.shape, np.arange(self.store.size))
                self.space.make_room(self.space.demand())

    def state_dict(self) -> State:
        if not self.code:
            return {}
        wanted = self.space.wanted_shape
        return {"width": self.code.width, "wanted_shape": wanted and list(wanted)}

    def load_state_dict(self, state: State, shape: Shape) -> None:
        """Before the tables, which then fill the code's own."""
        self._use(code := TransformCode(shape))
        code.width, self.store.codecs = state["width"], {**self.store.codecs, INPUTS: code}
        self.space.wanted_shape = state["wanted_shape"] and Shape(*state["wanted_shape"])

    def _pack(self, fitted: int, flops: int) -> Iterator[Bill]:
        yield Bill({"encoding": flops})
        store = self.store
        self._use(code := TransformCode(store.shape))
        examples = store.samples(np.linspace(0, store.size - 1, fitted).astype(np.int64))
        code.fit(sample[INPUTS] for sample in examples)
        store.recode(code, store.shape, store.size, np.arange(store.size))
        self.space.make_room(self.space.demand())

    def _unpack(self) -> Iterator[Bill]:
        """A larger image, or the first in colour, needs another code. So it starts raw again."""
        store, space, shape = self.store, self.space, self.space.wanted_shape
        assert shape
        demand, space.wanted_shape = replace(space.demand(), slot_shape=shape), None
        if (slots := space.affordable_slots(demand) or 0) < space.least_slots:
            return
        keep = self.memory.survivors(slots, space.rng)
        yield Bill({"encoding": len(keep) * store.decoding_flops})
        store.recode(self.raw, shape, len(keep), keep)
        self._use(None)
        space.make_room(demand)

    def _use(self, code: TransformCode | None) -> None:
        self.code = code
        self.space.tables.pop("codec", None)
        if code:
            self.space.tables["codec"] = code
