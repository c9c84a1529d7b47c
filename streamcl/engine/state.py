"""A learner's lasting state, and the bytes it takes as classes and larger images arrive."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from streamcl.budget.ledger import Ledger
from streamcl.core.images import Shape
from streamcl.core.labels import Label, LabelMap, label_nbytes
from streamcl.core.part import State
from streamcl.engine.base import Engine
from streamcl.engine.predict import Prediction

#: Per-class tables grow by this many rows. Doubling would take slots from the memory in lumps.
CLASS_ROW_STEP = 16
#: Set aside with each class row, so that a class with a row to go to always fits.
LABEL_NBYTES_PER_ROW = 32
#: The generator's state and the ledger's counters, rounded up.
COUNTER_NBYTES = 512


@dataclass(frozen=True)
class Demand:
    """What the state must have room for, beside the memory's slots."""

    classes: int
    label_nbytes: int
    slot_shape: Shape

    @property
    def class_rows(self) -> int:
        return math.ceil(self.classes / CLASS_ROW_STEP) * CLASS_ROW_STEP


class LearnerState:
    def __init__(self, engine: Engine, ledger: Ledger, rng: Generator) -> None:
        self.engine = engine
        self.network = engine.network
        self.memory = engine.memory
        self.store = engine.memory.store
        self.ledger = ledger
        self.rng = rng
        self.labels = LabelMap()
        self.tables = {**self.memory.tables(), **engine.tables()}
        for table in self.tables.values():
            table.move_to(self.network.device)
        #: A store must hold a batch.
        self.least_slots = engine.trace.rows if self.memory.admission else 0

    def shape_of(self, sample: np.ndarray) -> Shape:
        return Shape(*sample.shape)

    def admit(
        self, images: Sequence[np.ndarray], labels: Sequence[Label], task: Label | None
    ) -> None:
        """Refuse samples that could not all be learned."""
        shapes = [*map(self.shape_of, images)]
        if any(map(self.is_new, shapes, labels)):
            self.check_room(self.demand(shapes, labels))

    def prediction(self, task: Label | None) -> Prediction:
        return Prediction(self.engine)

    def learn(
        self, pixels: np.ndarray, label: Label, task: Label | None, earns: bool = True
    ) -> None:
        """Store a sample that `admit` has passed, then take the updates it pays for.

        Without `earns` it brings no FLOPs, which is how a wall-clock budget saves time.
        """
        engine, ledger, shape = self.engine, self.ledger, Shape(*pixels.shape)
        if self.is_new(shape, label) or self._outgrown():
            self._make_room(self.demand([shape], [label]))
        if label not in self.labels.indices:
            self.labels.add(label)
            engine.add_class(self.rng)
        self._announce(self.labels.indices[label], task)
        self.memory.offer(pixels, self.labels.indices[label], self.rng)
        ledger.count_sample(engine.full_flops(), earns)
        self._spend()

    def is_new(self, shape: Shape, label: Label) -> bool:
        """Whether a sample raises the demand. Few do, so the usual answer comes first."""
        if label in self.labels.indices and shape == self.store.shape:
            return False
        return self.demand([shape], [label]) != self.demand()

    def demand(self, shapes: Sequence[Shape] = (), labels: Sequence[Label] = ()) -> Demand:
        """The demand now, or once images of these shapes and these labels have arrived."""
        shape = self.store.shape
        for arriving in shapes:
            shape = shape.covering(arriving.within(self.network.input_shape))
        new = {label for label in labels if label not in self.labels.indices}
        nbytes = self.labels.nbytes + sum(map(label_nbytes, new))
        return Demand(len(self.labels) + len(new), nbytes, shape)

    def check_room(self, demand: Demand) -> None:
        """Refuse a demand that would leave the memory less than a batch of slots."""
        slots = self.least_slots or self.memory.window
        classes = f"{demand.classes} classes" if demand.classes > 1 else "the model"
        purpose = f"{classes} and a batch of {slots} {self.network.describe(demand.slot_shape)}"
        self.ledger.require(self.least_nbytes(demand), purpose)

    def least_nbytes(self, demand: Demand) -> dict[str, int]:
        return self.nbytes_by_item(demand, self.least_slots)

    def held(self) -> dict[str, int]:
        return self.nbytes_by_item(self.demand(), self.store.capacity)

    def nbytes_by_item(self, demand: Demand, slots: int) -> dict[str, int]:
        rows = demand.class_rows
        held = {
            **self.memory.nbytes_by_item(slots, demand.slot_shape, rows),
            **self.engine.nbytes_by_item(rows),
            "statistics": COUNTER_NBYTES,
            "labels": max(rows * LABEL_NBYTES_PER_ROW, demand.label_nbytes),
        }
        for table in self.tables.values():
            held[table.item] += table.nbytes(rows)
        return held

    def _spend(self) -> None:
        self.engine.spend(self.ledger, self.rng)

    def _announce(self, label: int, task: Label | None) -> None:
        self.engine.announce(label, task)

    def _make_room(self, demand: Demand) -> None:
        """The memory gives up its bytes first; only then do the other tables grow."""
        slots = self._affordable_slots(demand) if self.least_slots else 0
        self.memory.resize(slots, demand.slot_shape, self.rng)
        self._grow(demand.class_rows)
        self.ledger.hold(self.nbytes_by_item(demand, slots))

    def _outgrown(self) -> bool:
        """Whether a memory with no cap needs more slots."""
        full = self.store.size == self.store.capacity
        return full and self.ledger.byte_cap is None and self.least_slots > 0

    def _affordable_slots(self, demand: Demand) -> int:
        store, ledger = self.store, self.ledger
        if ledger.byte_cap is None:
            return max(2 * store.capacity, self.least_slots) if self._outgrown() else store.capacity
        fixed, with_one = (ledger.counted(self.nbytes_by_item(demand, slots)) for slots in (0, 1))
        return (ledger.byte_cap - fixed) // (with_one - fixed)

    def _grow(self, class_rows: int) -> None:
        if class_rows > len(self.network.head.weight):
            self.engine.grow(class_rows)
            for table in self.tables.values():
                table.grow(class_rows)

    def state_dict(self) -> State:
        return {
            "labels": self.labels.labels,
            "rng": self.rng.bit_generator.state,
            "ledger": self.ledger.state_dict(),
            **self.engine.state_dict(),
            "tables": {name: table.state_dict() for name, table in self.tables.items()},
        }

    def load_state_dict(self, state: State) -> None:
        self.labels = LabelMap(state["labels"])
        self._grow(self.demand().class_rows)
        self.network.head.classes = len(self.labels)
        self.rng.bit_generator.state = state["rng"]
        self.ledger.load_state_dict(state["ledger"])
        self.engine.load_state_dict(state)
        for name, table in self.tables.items():
            table.load_state_dict(state["tables"][name])
