"""A memory of one task's samples, with a few of them set aside for validation."""

import math

import numpy as np
import torch
from numpy.random import Generator

from streamcl.core.images import Shape
from streamcl.memory.admission import Admission
from streamcl.memory.episodic import Memory
from streamcl.memory.store import Columns, Store


class TaskBuffer(Memory):
    admission: Admission

    def __init__(
        self, admission: Admission, held_slots: int, device: torch.device, columns: Columns
    ) -> None:
        super().__init__(admission, 0, device, {**columns, "embedded": np.bool_})
        self.held_slots = held_slots
        self.held = Store({}, device)
        #: Set for each sample by the engine.
        self.holds_out = False

    def tables(self) -> dict[str, Store]:
        return super().tables() | {"held": self.held}

    def offer(self, pixels: np.ndarray, label: int, rng: Generator) -> None:
        """Every other sample of a class is held out, so the first one always trains."""
        held = self.held
        has_twin = self.store.class_sizes[label] > held.class_sizes[label]
        if self.holds_out and has_twin and held.size < self.held_slots:
            held.write(held.size, pixels, label)
        else:
            super().offer(pixels, label, rng)

    def release(self, rng: Generator) -> None:
        """Let the held samples train."""
        images = self.held.images[: self.held.size].cpu().numpy()
        for pixels, label in zip(images, self.held.labels.tolist(), strict=True):
            self.admission.offer(self.store, pixels, label, rng)
        self.held.clear()

    def clear(self) -> None:
        self.store.clear()
        self.held.clear()

    def resize(self, slots: int, shape: Shape, rng: Generator) -> None:
        super().resize(slots, shape, rng)
        if (self.held_slots, shape) != (self.held.capacity, self.held.shape):
            self.held.reallocate(self.held_slots, shape, np.arange(self.held.size))

    def nbytes_by_item(self, slots: int, shape: Shape, class_rows: int) -> dict[str, int]:
        nbytes = super().nbytes_by_item(slots, shape, class_rows)
        nbytes["samples"] += self.held_slots * math.prod(shape)
        nbytes["slot_metadata"] += self.held_slots * self.held.metadata_nbytes_per_slot
        return nbytes
