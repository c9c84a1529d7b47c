"""All the samples that a learner holds, and batches of them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from streamcl.core.devices import upload
from streamcl.core.shape import Shape
from streamcl.memory.admission import Admission
from streamcl.memory.store import Store, Values
from streamcl.samples.kind import Fields

NOT_STORED = -1


@dataclass(frozen=True)
class Batch:
    """The first `stream_rows` rows are the newest arrivals, and the rest are replayed."""

    fields: Fields
    #: Each row's class or group, as an index.
    targets: Tensor
    #: Each row's slot in the store, or `NOT_STORED`.
    slots: Tensor
    stream_rows: int = 0

    def followed_by(self, replay: Self) -> "Batch":
        return Batch(
            {name: torch.cat([own, replay.fields[name]]) for name, own in self.fields.items()},
            torch.cat([self.targets, replay.targets]),
            torch.cat([self.slots, replay.slots]),
            self.stream_rows,
        )

    def take(self, rows: Tensor) -> "Batch":
        fields = {name: field[rows] for name, field in self.fields.items()}
        return Batch(fields, self.targets[rows], self.slots[rows])


class Memory:
    """`store` takes the bytes that are left, and `recent` the newest `window` samples.

    With no admission there is no store, and with no window no `recent`: each then has no slots.
    """

    #: Whether, with no cap on bytes, it keeps every sample.
    doubles = True

    def __init__(self, admission: Admission | None, window: int, store: Store) -> None:
        self.admission = admission
        self.window = window
        self.store = store
        self.recent = Store(
            store.codecs, store.device, {"stored_at": np.int32, "learned": np.bool_}
        )

    def tables(self) -> dict[str, Store]:
        return {"store": self.store} | ({"recent": self.recent} if self.window else {})

    def offer(self, sample: Values, label: int, rng: Generator) -> None:
        slot = self.admission.offer(self.store, sample, label, rng) if self.admission else None
        if self.window:
            recent, position = self.recent, int(self.recent.arrivals) % self.window
            recent.write(position, sample, label)
            recent.arrivals += 1
            stored_at = recent.column("stored_at")
            stored_at[stored_at == slot] = NOT_STORED
            stored_at[position] = NOT_STORED if slot is None else slot

    def newest(self) -> Batch:
        """The window, repeated if it is not yet full."""
        return self._from_window(np.arange(self.window) % self.recent.size)

    def latest(self, count: int) -> Batch:
        """The last `count` arrivals, which the window must hold."""
        return self._from_window((self.recent.arrivals + np.arange(-count, 0)) % self.window)

    def _from_window(self, rows: np.ndarray) -> Batch:
        recent = self.recent
        numbers = np.array([recent.labels[rows], recent.column("stored_at")[rows]], np.int64)
        targets, slots = upload(numbers, recent.device)
        return Batch(recent.read(rows), targets, slots, len(rows))

    def replay(self, slots: Tensor, labels: Tensor, rows: int) -> Batch:
        """Too few slots are repeated, so that every update has one shape and price."""
        batch = Batch(self.store.read(slots), labels, slots)
        if len(slots) == rows:
            return batch
        return batch.take(torch.arange(rows, device=slots.device) % len(slots))

    def wanted_slots(self, least: int, affordable: int | None) -> int:
        """With no cap there is no `affordable`, and a full store doubles."""
        if affordable is not None:
            return affordable
        store = self.store
        return max(2 * store.capacity, least) if store.size == store.capacity else store.capacity

    def resize(self, slots: int, shape: Shape, rng: Generator) -> None:
        store, recent = self.store, self.recent
        if (slots, shape) != (store.capacity, store.shape):
            store.reallocate(slots, shape, self.survivors(slots, rng))
        if self.window and (self.window, shape) != (recent.capacity, recent.shape):
            recent.reallocate(self.window, shape, np.arange(recent.size))

    def survivors(self, slots: int, rng: Generator) -> np.ndarray:
        """What stays when the store gets this many slots."""
        if not self.admission or slots >= self.store.size:
            return np.arange(self.store.size)
        self.recent.column("stored_at")[:] = NOT_STORED
        return self.admission.survivors(self.store, slots, rng)

    def nbytes_by_item(self, slots: int, shape: Shape, class_rows: int) -> dict[str, int]:
        raw_nbytes, as_held = self.recent.sample_nbytes(shape), shape == self.store.shape
        return {
            "samples": slots * (self.store.sample_nbytes(shape) if as_held else raw_nbytes),
            "recent_samples": self.window * raw_nbytes,
            "slot_metadata": slots * self.store.metadata_nbytes_per_slot
            + self.window * self.recent.metadata_nbytes_per_slot,
            "logits": slots * class_rows * self.store.nbytes_per_slot_and_class,
        }
