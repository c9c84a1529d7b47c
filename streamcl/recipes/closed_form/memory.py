"""A memory of features, so that a sample can be taken out of the sums again, exactly."""

from numpy.random import Generator

from streamcl.core.devices import download
from streamcl.core.shape import Shape
from streamcl.memory.admission import Admission
from streamcl.memory.episodic import Memory, Notes
from streamcl.memory.store import Codecs, Store, Values
from streamcl.samples.kind import Fields


class FeatureMemory(Memory):
    """Inputs wait in the window. The store gets each one's features, once they are in the sums."""

    replays = False

    def __init__(
        self, codecs: Codecs, admission: Admission | None, window: int, store: Store
    ) -> None:
        super().__init__(admission, window, store)
        self.store = Store(codecs, store.device, {})

    def offer(self, sample: Values, label: int, rng: Generator, notes: Notes) -> None:
        self.enter(sample, label, notes, None)

    def keep(self, position: int, fields: Fields, rng: Generator) -> None:
        recent, columns = self.recent, self.recent.columns
        notes = {name: columns[name][position] for name in recent.lasting & columns.keys()}
        values = {name: download(fields[name]).reshape(-1, 1, 1) for name in self.store.codecs}
        if (slot := self.admit(values, int(recent.labels[position]), rng, notes)) is not None:
            columns["stored_at"][position] = slot

    def nbytes_by_item(self, slots: int, shape: Shape, class_rows: int) -> dict[str, int]:
        held = super().nbytes_by_item(slots, shape, class_rows)
        return held | {"samples": slots * self.store.sample_nbytes(shape)}
