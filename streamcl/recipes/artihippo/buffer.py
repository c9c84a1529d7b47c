"""A memory of one task's samples, with a few of them set aside for validation."""

from typing import Any

import numpy as np
from numpy.random import Generator

from streamcl.core.shape import Shape
from streamcl.memory.admission import Admission
from streamcl.memory.episodic import Memory, Notes
from streamcl.memory.store import Store, Values
from streamcl.recipes.artihippo.plan import GrowthRules
from streamcl.samples.kind import Fields

#: The most of the free bytes that a task's buffer takes.
BUFFER_SHARE = 0.5


class TaskBuffer(Memory):
    admission: Admission
    doubles = correctable = False

    def __init__(self, rules: GrowthRules, admission: Any, window: int, store: Store) -> None:
        super().__init__(admission, window, store)
        store.columns["embedded"] = np.zeros(0, np.bool_)
        self.max_slots, self.held_slots = rules.buffer, rules.held_slots
        self.held = Store(store.codecs, store.device, {})
        #: Set for each sample by the schedule.
        self.holds_out = False

    def tables(self) -> dict[str, Store]:
        return super().tables() | {"held": self.held}

    def offer(self, sample: Values, label: int, rng: Generator, notes: Notes) -> None:
        """Every other sample of a class is held out, so the first one always trains."""
        held = self.held
        has_twin = self.store.class_sizes[label] > held.class_sizes[label]
        if self.holds_out and has_twin and held.size < self.held_slots:
            held.write(held.size, sample, label)
        else:
            super().offer(sample, label, rng, notes)

    def release(self, rng: Generator) -> None:
        """Let the held samples train."""
        samples = self.held.samples(np.arange(self.held.size))
        for sample, label in zip(samples, self.held.labels.tolist(), strict=True):
            self.admission.offer(self.store, sample, label, rng)
        self.held.clear()

    def validation(self) -> Fields:
        return self.held.read(np.arange(self.held.size))

    def wanted_slots(self, minimum: int, affordable: int | None) -> int:
        """The buffer is sized as a task starts, and after that only gives way."""
        if affordable is None:
            return self.max_slots
        if self.store.size:
            return min(self.store.capacity, affordable)
        return min(self.max_slots, minimum + int(BUFFER_SHARE * (affordable - minimum)))

    def clear(self) -> None:
        self.store.clear()
        self.held.clear()

    def resize(self, slots: int, shape: Shape, rng: Generator) -> None:
        super().resize(slots, shape, rng)
        if (self.held_slots, shape) != (self.held.capacity, self.held.shape):
            self.held.reallocate(self.held_slots, shape, np.arange(self.held.size))

    def nbytes_by_item(self, slots: int, shape: Shape, class_rows: int) -> dict[str, int]:
        nbytes = super().nbytes_by_item(slots, shape, class_rows)
        nbytes["samples"] += self.held_slots * self.held.sample_nbytes(shape)
        nbytes["slot_metadata"] += self.held_slots * self.held.metadata_nbytes_per_slot
        return nbytes
