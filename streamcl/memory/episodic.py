"""All the samples that a learner holds, and batches of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from streamcl.budget.spec import AUTO_SAMPLE_NBYTES
from streamcl.core.devices import upload
from streamcl.core.shape import Shape
from streamcl.memory.admission import Admission
from streamcl.memory.long_keys import LongKeys
from streamcl.memory.store import KEY, Store, Values
from streamcl.memory.weighing import Weighing
from streamcl.samples.kind import Fields

NOT_STORED = -1
#: Values for a new slot's columns. A store takes those that it has.
Notes = Mapping[str, Any]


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
    #: Whether the store holds inputs to train on.
    replays = True
    #: Whether single samples can be found by key, changed and removed.
    correctable = True
    #: What an automatic cap leaves it.
    auto_nbytes = AUTO_SAMPLE_NBYTES

    def __init__(self, admission: Admission | None, window: int, store: Store) -> None:
        self.admission = admission
        self.window = window
        self.store = store
        marks = {"stored_at": np.int32, "learned": np.bool_}
        self.recent = Store(store.codecs, store.device, marks)
        self.long_keys, self.weighing = LongKeys(), Weighing()

    @property
    def is_empty(self) -> bool:
        """Whether it could not fill a batch."""
        lacks_old = self.admission and not self.store.size and self.replays
        return bool(lacks_old or (self.window and not self.recent.size))

    def tables(self) -> dict[str, Store]:
        return {"store": self.store} | ({"recent": self.recent} if self.window else {})

    def key_of(self, store: Store, slot: int) -> bytes:
        """Packed, and empty for none."""
        return self.long_keys.whole(store.columns[KEY][slot]) if KEY in store.columns else b""

    def keys(self) -> set[bytes]:
        """Of all the samples that it holds."""
        held = (s.column(KEY).tolist() for s in (self.store, self.recent) if KEY in s.columns)
        entries = self.long_keys.entries
        whole = dict(zip(entries["alias"].tolist(), entries["key"].tolist(), strict=True))
        return {whole.get(key, key) for keys in held for key in keys} - {b""}

    def key_columns(self) -> list[np.ndarray]:
        """All of `keys`, and more, with no Python step for each."""
        held = (s.column(KEY) for s in (self.store, self.recent) if KEY in s.columns)
        return [*held, self.long_keys.entries["key"][: self.long_keys.used]]

    def offer(self, sample: Values, label: int, rng: Generator, notes: Notes) -> int | None:
        """Returns its slot in the store or, where there is none, in the window."""
        slot = self.admit(sample, label, rng, notes)
        position = self.enter(sample, label, notes, slot)
        return slot if self.admission else position

    def admit(self, sample: Values, label: int, rng: Generator, notes: Notes) -> int | None:
        slot = self.admission.offer(self.store, sample, label, rng) if self.admission else None
        if slot is not None:
            _note(self.store, slot, notes)
            if self.window:
                stored_at = self.recent.column("stored_at")
                stored_at[stored_at == slot] = NOT_STORED
        return slot

    def enter(self, sample: Values, label: int, notes: Notes, slot: int | None) -> int | None:
        """Into the window, if there is one."""
        if not self.window:
            return None
        recent, position = self.recent, int(self.recent.arrivals) % self.window
        recent.write(position, sample, label)
        recent.arrivals += 1
        _note(recent, position, {**notes, "stored_at": NOT_STORED if slot is None else slot})
        return position

    def remove(self, slots: np.ndarray, positions: np.ndarray) -> None:
        """From the store, and from the window. What is left moves up, in its order."""
        store, recent = self.store, self.recent
        if len(slots):
            store.move_down(self._followed(np.delete(np.arange(store.size), slots)))
        if len(positions):
            oldest_first = np.roll(np.arange(recent.size), -int(recent.arrivals))
            keep = oldest_first[~np.isin(oldest_first, positions)]
            recent.reallocate(self.window, recent.shape, keep)
            recent.arrivals[...] = len(keep)

    def evict(self, slots: np.ndarray) -> None:
        """From the store. The last samples take their slots."""
        keep, last = (
            np.arange(size := self.store.size - len(slots)),
            np.arange(size, self.store.size),
        )
        keep[slots[slots < size]] = np.setdiff1d(last, slots)
        self.store.move_down(self._followed(keep))

    def places(self) -> list[tuple[Store, np.ndarray]]:
        """Where its samples lie. One that is in both the store and the window is listed once."""
        unstored = np.flatnonzero(self.recent.column("stored_at") == NOT_STORED)
        return [(self.store, np.arange(self.store.size)), (self.recent, unstored)]

    def newest(self) -> Batch:
        """The window, repeated if it is not yet full."""
        return self._from_window(np.arange(self.window) % self.recent.size)

    def latest(self, count: int) -> Batch:
        """The last `count` arrivals, repeated if the window holds fewer."""
        return self._from_window((self.recent.arrivals + np.arange(-count, 0)) % self.recent.size)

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

    def wanted_slots(self, minimum: int, affordable: int | None) -> int:
        """With no cap there is no `affordable`, and a full store doubles."""
        if affordable is not None:
            return affordable
        store = self.store
        return max(2 * store.capacity, minimum) if store.size == store.capacity else store.capacity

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
        return self._followed(self.admission.survivors(self.store, slots, rng))

    def _followed(self, keep: np.ndarray) -> np.ndarray:
        """Tell the window where its samples will lie, once the store holds just these."""
        moved = np.full(self.store.size + 1, NOT_STORED)
        moved[keep] = np.arange(len(keep))
        stored_at = self.recent.column("stored_at")
        stored_at[:] = moved[stored_at]
        return keep

    def nbytes_by_item(self, slots: int, shape: Shape, class_rows: int) -> dict[str, int]:
        raw_nbytes, as_held = self.recent.sample_nbytes(shape), shape == self.store.shape
        return {
            "samples": slots * (self.store.sample_nbytes(shape) if as_held else raw_nbytes),
            "recent_samples": self.window * raw_nbytes,
            "slot_metadata": slots * self.store.metadata_nbytes_per_slot
            + self.window * self.recent.metadata_nbytes_per_slot,
            "logits": slots * class_rows * self.store.nbytes_per_slot_and_class,
        }


def _note(store: Store, slot: int, notes: Notes) -> None:
    for name, value in notes.items():
        if name in store.columns:
            store.columns[name][slot] = value
