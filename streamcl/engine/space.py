"""The bytes that a learner's state takes, as classes and larger inputs arrive."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from streamcl.budget.ledger import Ledger
from streamcl.core.shape import Shape
from streamcl.core.state import Part
from streamcl.engine.kit import Rig
from streamcl.samples.keys import key_width
from streamcl.samples.kind import INPUTS, Encoded
from streamcl.samples.labels import Label, LabelMap, TaskIds, label_nbytes

#: Per-class tables grow by this many rows. Doubling would take slots from the memory in lumps.
CLASS_ROW_STEP = 16
#: Set aside with each class row, so that a class with a row to go to always fits.
LABEL_NBYTES_PER_ROW = 32
#: The generator's state and the ledger's counters, rounded up.
COUNTER_NBYTES = 512


@dataclass(frozen=True)
class Promise:
    """What samples will ask for that were accepted, and may not have been learned yet."""

    labels: frozenset[Label] = frozenset()
    shape: Shape = Shape(1, 1, 1)  # noqa: RUF009 (it is a tuple)
    #: Where the schedule ends tasks: their ids, in order.
    tasks: TaskIds = ()
    #: Whether its samples wait in a queue, so that others may be learned before the newest.
    queued: bool = False
    key_width: int = 0


@dataclass(frozen=True)
class Demand:
    """What the state must have room for, beside the memory's slots."""

    classes: int
    label_nbytes: int
    slot_shape: Shape
    key_width: int = 0

    @property
    def class_rows(self) -> int:
        return math.ceil(self.classes / CLASS_ROW_STEP) * CLASS_ROW_STEP


class Space:
    """The memory gets the bytes that all else leaves. Nothing here spends FLOPs."""

    def __init__(
        self,
        rig: Rig,
        ledger: Ledger,
        tables: dict[str, Part],
        itemised: Callable[[dict[str, int]], dict[str, int]],
        on_growth: Callable[[], None],
    ) -> None:
        """`itemised` adds a schedule's bytes to the weights'. `on_growth` hears of the head's."""
        self.weights, self.memory, self.store = rig.weights, rig.memory, rig.memory.store
        self.inputs, self.rng = rig.weights.network.inputs, rig.rng
        self.ledger, self.itemised, self.on_growth = ledger, itemised, on_growth
        self.labels = LabelMap()
        self.tables: dict[str, Part] = {
            **self.memory.tables(),
            **rig.parts.stateful(),
            **self.inputs.tables,
            **rig.target.tables,
            **tables,
        }
        for table in self.tables.values():
            table.move_to(self.inputs.device)
        #: What a compressed store could not grow to at once. Until it does, images are reduced.
        self.wanted_shape: Shape | None = None
        #: A store must hold a batch.
        self.least_slots = rig.weights.network.trace.rows if self.memory.admission else 0

    @property
    def outgrown(self) -> bool:
        """Whether a memory with no cap needs more slots."""
        full = self.store.size == self.store.capacity and self.least_slots > 0
        return full and self.ledger.byte_cap is None and self.memory.doubles

    def raised(self, promise: Promise, samples: Iterable[Encoded]) -> Promise:
        """With what these ask for. Few samples ask for more, and then it is the same object."""
        shape, held, new = promise.shape, self.store.shape, set()
        width = promise.key_width
        for sample in samples:
            if len(sample.key) > self.store.key_width and self.memory.correctable:
                width = max(width, key_width(sample.key))
            if INPUTS in sample.fields:
                needed = self.inputs.slot_shape(sample.fields[INPUTS])
                if needed != held and held.covering(needed) != held:
                    shape = shape.covering(needed)
            group = sample.group
            if not (group is None or group in self.labels.indices or group in promise.labels):
                new.add(group)
        if new or shape != promise.shape or width != promise.key_width:
            return replace(promise, labels=promise.labels | new, shape=shape, key_width=width)
        return promise

    def demand(self, promise: Promise | None = None) -> Demand:
        """Now, or once a promise's samples have arrived."""
        promise = promise or Promise()
        new = [label for label in promise.labels if label not in self.labels.indices]
        nbytes = self.labels.nbytes + sum(map(label_nbytes, new))
        shape, width = self.store.shape.covering(promise.shape), self.store.key_width
        return Demand(len(self.labels) + len(new), nbytes, shape, max(width, promise.key_width))

    def check_room(self, demand: Demand) -> None:
        """Refuse a demand that would leave the memory less than a batch of slots."""
        slots = self.least_slots or self.memory.window
        classes = f"{demand.classes} classes" if demand.classes > 1 else "the model"
        purpose = f"{classes} and a batch of {slots} {self.inputs.describe(demand.slot_shape)}"
        self.ledger.require(self.least_nbytes(demand), purpose)

    def least_nbytes(self, demand: Demand) -> dict[str, int]:
        return self.nbytes_by_item(demand, self.least_slots)

    def held(self) -> dict[str, int]:
        return self.nbytes_by_item(self.demand(), self.store.capacity)

    def nbytes_by_item(self, demand: Demand, slots: int) -> dict[str, int]:
        rows = max(demand.class_rows, len(self.weights.network.head.weight))  # They never shrink.
        held = {
            **self.memory.nbytes_by_item(slots, demand.slot_shape, rows),
            **self.itemised(self.weights.nbytes_by_item(rows)),
            "statistics": COUNTER_NBYTES,
            "labels": max(rows * LABEL_NBYTES_PER_ROW, demand.label_nbytes),
        }
        if demand.key_width:
            held["keys"] = (slots + self.memory.window) * demand.key_width
        for table in self.tables.values():
            held[table.item] = held.get(table.item, 0) + table.nbytes(rows)
        return held

    def make_room(self, demand: Demand) -> None:
        """The memory gives up its bytes first; only then do the other tables grow."""
        least, slots = self.least_slots, 0
        if self.store.decoding_flops and demand.slot_shape != self.store.shape:
            self.wanted_shape = demand.slot_shape.covering(self.wanted_shape or demand.slot_shape)
            demand = replace(demand, slot_shape=self.store.shape)
        if least:
            slots = self.memory.wanted_slots(least, self.affordable_slots(demand))
        self.memory.resize(slots, demand.slot_shape, self.rng)
        for store in (self.store, self.memory.recent):
            store.widen_keys(demand.key_width)
        self.grow(demand.class_rows)
        self.ledger.hold(self.nbytes_by_item(demand, slots))

    def mend(self) -> None:
        """After an exception at any point: bring what belongs together into agreement again."""
        heads = [self.weights.network, *(copy.network for copy in self.weights.copies().values())]
        rows = max(len(table) for network in heads for table in network.head.parameters())
        self.grow(rows)
        for network in heads:
            network.head.classes = min(network.head.classes, len(self.labels))
        self.labels = LabelMap(self.labels.labels)
        for store in self.memory.tables().values():
            store.recount()
        self.ledger.add_up()

    def add_class(self, label: Label) -> None:
        """There must be room for it."""
        self.weights.add_classes(len(self.labels) + 1, self.rng)
        self.labels.add(label)

    def grow(self, class_rows: int) -> None:
        """The store's table grows last, so that an interrupted call is done again."""
        if class_rows > len(self.store.class_sizes):
            self.weights.grow(class_rows)
            self.on_growth()
            for table in reversed(self.tables.values()):
                table.grow(class_rows)

    def affordable_slots(self, demand: Demand) -> int | None:
        if (cap := self.ledger.byte_cap) is None:
            return None
        fixed, with_one = (self.ledger.counted(self.nbytes_by_item(demand, n)) for n in (0, 1))
        return (cap - fixed) // (with_one - fixed)
