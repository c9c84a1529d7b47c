"""Changing and removing what a learner was told. Each checks first, and then cannot fail."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import torch

from streamcl.core.devices import download
from streamcl.engine.byte_budget import Reservation
from streamcl.engine.loop import Engine
from streamcl.engine.monitor.novelty import NoveltyScore
from streamcl.memory.episodic import NOT_STORED
from streamcl.memory.long_keys import alias
from streamcl.memory.store import QUARANTINED, Store, StorePart
from streamcl.samples.kind import INPUTS, Encoded
from streamcl.samples.labels import Label, LabelMap, label_hash, label_nbytes

#: How many stored samples show what the loss of a class's mean does to the distances.
PROBED_ROWS = 256


class Corrections:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.byte_budget, self.unlearner = (
            engine,
            engine.byte_budget,
            engine.schedule.unlearner,
        )
        self.memory = memory = engine.memory
        self.store, self.recent = memory.store, memory.recent

    def relabel(self, key: bytes, target: Encoded, marks: Sequence[int] = ()) -> int:
        """A number or an answer stays in its group. Any `marks` choose among the key's samples."""
        engine, byte_budget, group = self.engine, self.byte_budget, None
        if not self._holds([key]):
            return 0
        fields = dict(target.fields)
        if engine.target.has_labels():
            assert target.group is not None
            if (asked := byte_budget.raised(Reservation(), [target])).labels:
                byte_budget.check_room(footprint := byte_budget.footprint(asked))
                byte_budget.make_room(footprint)
                byte_budget.add_classes((target.group, *target.more))
            indices = [byte_budget.labels.indices[label] for label in target.more]
            group = byte_budget.group_among(indices) or byte_budget.labels.indices[target.group]
            fields |= engine.target.indexed(indices)
        (slots, positions), had = self._with_keys([key]), self._stored_classes()
        keys = [key] * (not marks or self._count(slots, positions) == 1)
        if marks:  # The quick readers know a sample by its key alone.
            slots = slots[np.isin(self.store.marks()[slots], marks)]
            positions = positions[np.isin(self.recent.marks()[positions], marks)]
        count = self._recount(keys, slots, positions, group or 0, engine.target.amount(target))
        self._discount(slots, positions)
        self._withdraw(slots, positions)
        for store, places in ((self.store, slots), (self.recent, positions)):
            store.relabel(places, store.labels[places] if group is None else group)
            store.overwrite(places, fields)
        self.unlearner.restore(slots)
        self._erase_targets()
        self._finish(had, self.unlearner.withdrawal_flops(len(slots)))
        return count

    def forget(self, keys: Collection[bytes], label: Label | None, marks: Sequence[int]) -> int:
        index = None if label is None else self.byte_budget.labels.indices.get(label)
        whole = -1 if index is None or self.engine.target.index_field else index

        def chosen(store: Store, keyed: np.ndarray) -> np.ndarray:
            marked = np.isin(store.marks(), marks) if marks else False
            return np.union1d(keyed, np.flatnonzero((store.labels == whole) | marked))

        slots, positions = map(chosen, (self.store, self.recent), self._with_keys(keys))
        if index is None and not (len(slots) or len(positions) or self._holds(keys)):
            return 0
        count, had = self._recount(keys, slots, positions, None), self._stored_classes()
        before = None if index is None else self._strangeness()
        self._discount(slots, positions)
        self._withdraw(slots, positions)
        if self.engine.inputs.vocabulary and len(slots):
            self.engine.inputs.withdraw(self.store.read(slots))
        self._spent(self.unlearner.forgetting(slots, positions))
        self.memory.remove(slots, positions)
        self._erase_single_values()
        if names := self.engine.inputs.key_names:
            names.forget(count, None if whole < 0 else self.store.size)
        if index is not None:
            count += self._drop(index, None, None)
        self._finish(had)
        self._keep_rejection_rate(before)
        return count

    def rename(self, old: Label, new: Label) -> None:
        byte_budget, labels = self.byte_budget, self.byte_budget.labels
        index, into = labels.indices[old], labels.indices.get(new)
        if into == index:
            return
        if into is None:
            nbytes = labels.nbytes - label_nbytes(old) + label_nbytes(new)
            byte_budget.check_room(
                footprint := replace(byte_budget.footprint(), label_nbytes=nbytes)
            )
            byte_budget.make_room(footprint)
            byte_budget.labels = LabelMap(new if label == old else label for label in labels.labels)
            self.unlearner.renamed(index)
            return
        self._drop(index, into, self._strangeness())
        self._finish(set())

    def marks(self, label: Label | None) -> np.ndarray:
        """Of a class's stored samples, or of all. A list of labels is no one class's."""
        index = None if label is None else self.byte_budget.labels.indices.get(label, -1)
        found = [
            s.marks()[(s.labels == index) | (index is None)] for s in (self.store, self.recent)
        ]
        return np.concatenate(found)[: 0 if self.engine.target.index_field else None]

    def _with_keys(self, keys: Collection[bytes]) -> tuple[np.ndarray, np.ndarray]:
        forms = [*keys, *map(alias, keys)]
        return self.store.with_keys(forms), self.recent.with_keys(forms)

    def _holds(self, keys: Collection[bytes]) -> bool:
        mixture = self.engine.schedule.mixture
        in_window = mixture and mixture.window.with_keys(keys).any()
        return bool(in_window or self._count(*self._with_keys(keys)))

    def _erase_single_values(self) -> None:
        """Running statistics and the table of long keys may hold some of the forgotten ones."""
        inputs, stores = self.engine.inputs, (self.store, self.recent)
        self.memory.long_keys.collect(stores)
        self._erase_targets()
        if inputs.observes:
            newest = self.recent.fields[INPUTS][: self.recent.size]
            columns = [inputs.columns_of(newest)] if self.recent.size else []
            columns += [self.engine.schedule.stored.columns()] if self.store.size else []
            width = inputs.columns_of(torch.zeros(0, *inputs.shape)).shape[1]
            kept = np.concatenate([np.zeros((0, width)), *map(download, columns)])
            if survey := self.engine.schedule.survey:
                survey.erase(kept)
            if inputs.erase(kept):
                self.unlearner.restandardised()

    def _erase_targets(self) -> None:
        if self.engine.target.erase([self.store.filled(), self.recent.filled()]):
            self.unlearner.restandardised()

    def _stored_classes(self) -> set[Label]:
        """Without a store, a class may have been learned from any number of samples."""
        target, labels = self.engine.target, self.engine.labels
        if not (self.memory.admission and target.has_labels()):
            return set()
        indices = (target.class_indices(s.labels, s.filled()) for s in (self.store, self.recent))
        return {*target.classes(labels[index] for index in np.union1d(*indices))}

    def _discount(self, slots: np.ndarray, positions: np.ndarray) -> None:
        """The monitor has scored these samples against targets that no longer hold."""
        if monitor := self.engine.monitor:
            places = slots if monitor.source is self.store else positions
            self._spent(monitor.discount(places, self.engine.ledger.samples))

    def _count(self, slots: np.ndarray, positions: np.ndarray) -> int:
        """A sample that is in both the store and the window counts once."""
        return len(slots) + int(np.sum(self.recent.column("stored_at")[positions] == NOT_STORED))

    def _recount(
        self,
        keys: Collection[bytes],
        slots: np.ndarray,
        positions: np.ndarray,
        label: int | None,
        amount: float = 0,
    ) -> int:
        """Move them to `label` in the prior and the quick readers, or else take them out."""
        schedule, count = self.engine.schedule, self._count(slots, positions)
        weighing, weights = self.memory.weighing, self.store.weights(slots)
        weighing.withdraw(self.store.labels[slots], weights)
        for weight in weights.tolist() if label is not None else ():
            weighing.observe(label or 0, weight)
        if prior := schedule.prior:
            for old in self.store.labels[slots].tolist():
                arrival = prior.withdraw(old)
                if label is not None:
                    prior.observe(label, arrival)
        if not schedule.mixture:
            return count
        read, flops = schedule.mixture.correct(keys, label, amount, len(self.byte_budget.labels))
        self._spent(flops)
        return max(count, read)

    def _withdraw(self, slots: np.ndarray, positions: np.ndarray) -> None:
        self._spent(self.unlearner.correcting(positions))  # It may sum up the whole store again.
        if QUARANTINED in self.store.columns:  # Those are out already.
            slots = slots[~self.store.column(QUARANTINED)[slots]]
        self.unlearner.withdraw(slots)
        self._spent(self.unlearner.withdrawal_flops(len(slots)))

    def _drop(self, index: int, into: int | None, before: np.ndarray | None) -> int:
        """Returns how many stored samples lost it from their lists. `before` is `_strangeness`."""
        byte_budget, count = self.byte_budget, 0
        if self.engine.target.index_field:
            count = self._replace_in_lists(index, into)
        for store in (self.store, self.recent):
            store.labels[store.labels == index] = into or 0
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
        self._keep_rejection_rate(before)
        return count

    def _replace_in_lists(self, index: int, into: int | None) -> int:
        """The samples stay, for the sake of their other labels. Later classes move down."""
        stores = self.store, self.recent
        slots, positions = (np.flatnonzero((self._lists(s) == index).any(1)) for s in stores)
        self._withdraw(slots, positions)
        for store, places in zip(stores, (slots, positions), strict=True):
            for place, row in zip(places, self._lists(store)[places].tolist(), strict=True):
                kept = sorted({*row, -1 if into is None else into} - {index, -1})
                store.overwrite(np.array([place]), self.engine.target.indexed(kept))
                if store.labels[place] == index:
                    store.labels[place] = self.byte_budget.group_among(kept)
        self.unlearner.restore(slots)
        self._spent(self.unlearner.withdrawal_flops(len(slots)))
        for store in stores:
            lists = store.fields[str(self.engine.target.index_field)][: store.size]
            lists -= (lists > index).int()
        return self._count(slots, positions)

    def _lists(self, store: Store) -> np.ndarray:
        return download(store.fields[str(self.engine.target.index_field)][: store.size].flatten(1))

    def _strangeness(self) -> np.ndarray | None:
        """Of some stored samples, where it is measured from the classes' means."""
        monitor, stored = self.engine.monitor, self.engine.schedule.stored
        if not (monitor and isinstance(monitor.novelty, NoveltyScore) and monitor.source.size):
            return None
        slots = np.unique(np.linspace(0, monitor.source.size - 1, PROBED_ROWS).astype(np.int64))
        self._spent(stored.flops(len(slots)) + len(slots) * monitor.flops())
        batches = np.array_split(slots, -(-len(slots) // self.engine.inputs.prediction_rows()))
        embeddings = (stored.examine(monitor.source, batch).embeddings for batch in batches)
        return np.concatenate(list(map(monitor.novelty.distances, embeddings)))

    def _keep_rejection_rate(self, before: np.ndarray | None) -> None:
        if before is not None and (after := self._strangeness()) is not None:
            assert self.engine.monitor
            assert isinstance(self.engine.monitor.novelty, NoveltyScore)
            self.engine.monitor.novelty.follow(before, after)

    def _finish(self, had: set[Label], flops: int = 0) -> None:
        """A class that `had` samples and has lost its last one, such as a typo, is dropped."""
        engine = self.engine
        emptied = had - self._stored_classes()
        for label in [label for label in engine.labels if label in emptied]:
            self._drop(self.byte_budget.labels.indices[label], None, self._strangeness())
            engine.emptied.append(label_hash(label))
        if engine.schedule.prior:
            engine.schedule.prior.settle()
        self._spent(flops + self.unlearner.corrected())

    def _spent(self, flops: int) -> None:
        self.engine.ledger.counts["correction_flops"] += flops
