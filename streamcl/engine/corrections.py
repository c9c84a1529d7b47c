"""Changing and removing what a learner was told. Each checks first, and then cannot fail."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from streamcl.engine.byte_budget import Reservation
from streamcl.engine.loop import Engine
from streamcl.memory.episodic import NOT_STORED
from streamcl.memory.store import QUARANTINED, StorePart
from streamcl.samples.labels import Label, LabelMap, label_nbytes


class Corrections:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.byte_budget, self.unlearner = (
            engine,
            engine.byte_budget,
            engine.schedule.unlearner,
        )
        self.memory = memory = engine.memory
        self.store, self.recent = memory.store, memory.recent

    def relabel(self, key: bytes, label: Label) -> int:
        byte_budget = self.byte_budget
        mixture = self.engine.schedule.mixture
        if not (
            self._count(*self._with_keys([key]))
            or (mixture and mixture.window.with_keys([key]).any())
        ):
            return 0
        if label not in byte_budget.labels.indices:
            footprint = byte_budget.footprint(Reservation(frozenset([label])))
            byte_budget.check_room(footprint)
            byte_budget.make_room(footprint)
            byte_budget.add_class(label)
        slots, positions = self._with_keys([key])
        count = self._recount([key], slots, positions, byte_budget.labels.indices[label])
        self._withdraw(slots, positions)
        self.store.relabel(slots, byte_budget.labels.indices[label])
        self.recent.relabel(positions, byte_budget.labels.indices[label])
        self.unlearner.restore(slots)
        self._finish(self.unlearner.withdrawal_flops(len(slots)))
        return count

    def forget(self, keys: Collection[bytes], label: Label | None) -> int:
        slots, positions = self._with_keys(keys)
        if (
            index := None if label is None else self.byte_budget.labels.indices.get(label)
        ) is not None:
            slots = np.union1d(slots, np.flatnonzero(self.store.labels == index))
            positions = np.union1d(positions, np.flatnonzero(self.recent.labels == index))
        count = self._recount(keys, slots, positions, None)
        self._withdraw(slots, positions)
        if self.engine.inputs.vocabulary and len(slots):
            self.engine.inputs.withdraw(self.store.read(slots))
        self.memory.remove(slots, positions)
        self.engine.inputs.erase()
        self.engine.target.erase()
        if index is not None:
            self._drop(index, None)
        self._finish()
        return count

    def rename(self, old: Label, new: Label) -> None:
        byte_budget, labels = self.byte_budget, self.byte_budget.labels
        index, into = labels.indices[old], labels.indices.get(new)
        if into is None or into == index:
            nbytes = labels.nbytes - label_nbytes(old) + label_nbytes(new)
            byte_budget.check_room(
                footprint := replace(byte_budget.footprint(), label_nbytes=nbytes)
            )
            byte_budget.make_room(footprint)
            byte_budget.labels = LabelMap(new if label == old else label for label in labels.labels)
            return
        for store in (self.store, self.recent):
            store.labels[store.labels == index] = into
        self._drop(index, into)
        self._finish()

    def _with_keys(self, keys: Collection[bytes]) -> tuple[np.ndarray, np.ndarray]:
        return self.store.with_keys(keys), self.recent.with_keys(keys)

    def _count(self, slots: np.ndarray, positions: np.ndarray) -> int:
        """A sample that is in both the store and the window counts once."""
        return len(slots) + int(np.sum(self.recent.column("stored_at")[positions] == NOT_STORED))

    def _recount(
        self, keys: Collection[bytes], slots: np.ndarray, positions: np.ndarray, label: int | None
    ) -> int:
        """Move them to `label` in the prior and the quick readers, or else take them out."""
        schedule, count = self.engine.schedule, self._count(slots, positions)
        if prior := schedule.prior:
            for old in self.store.labels[slots].tolist():
                arrival = prior.withdraw(old)
                if label is not None:
                    prior.observe(label, arrival)
        if not schedule.mixture:
            return count
        read, flops = schedule.mixture.correct(keys, label, len(self.byte_budget.labels))
        self._spent(flops)
        return max(count, read)

    def _withdraw(self, slots: np.ndarray, positions: np.ndarray) -> None:
        if QUARANTINED in self.store.columns:  # Those are out already.
            slots = slots[~self.store.column(QUARANTINED)[slots]]
        self.unlearner.withdraw(slots)
        self._spent(self.unlearner.withdrawal_flops(len(slots)))
        self._spent(self.unlearner.correcting(positions))

    def _drop(self, index: int, into: int | None) -> None:
        byte_budget = self.byte_budget
        self.engine.weights.drop_class(index, into)
        for table in byte_budget.tables.values():
            table.drop_class(index, into)
        for part in vars(self.engine.parts).values():
            if isinstance(part, StorePart):
                part.renumber(self.store, index)
        byte_budget.labels = LabelMap(
            byte_budget.labels.labels[:index] + byte_budget.labels.labels[index + 1 :]
        )
        if self.engine.monitor and self.engine.monitor.drift:
            self.engine.monitor.drift.drop_class(index)

    def _finish(self, flops: int = 0) -> None:
        if self.engine.schedule.prior:
            self.engine.schedule.prior.settle()
        self._spent(flops + self.unlearner.corrected())

    def _spent(self, flops: int) -> None:
        self.engine.ledger.counts["correction_flops"] += flops
