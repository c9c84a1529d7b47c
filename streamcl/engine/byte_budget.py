"""The bytes that a learner's state takes, as classes and larger inputs arrive."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from streamcl.budget.ledger import Ledger
from streamcl.core.shape import Shape
from streamcl.core.state import Part
from streamcl.engine.components import TrainContext
from streamcl.memory.weighing import CLASS_NBYTES, SLOT_NBYTES
from streamcl.samples.keys import KEY_STEP, key_width
from streamcl.samples.kind import INPUTS, Encoded
from streamcl.samples.labels import Label, LabelMap, TaskIds, label_nbytes

#: Per-class tables grow by this many rows. Doubling would take slots from the memory in lumps.
CLASS_ROW_STEP = 16
#: Set aside with each class row, so that a class with a row to go to always fits.
LABEL_NBYTES_PER_ROW = 32
#: The generator's state, the ledger's counters and the recent doubts, rounded up.
COUNTER_NBYTES = 512


@dataclass(frozen=True)
class Reservation:
    """What samples will ask for that were accepted, and may not have been learned yet."""

    labels: frozenset[Label] = frozenset()
    shape: Shape = Shape(1, 1, 1)  # noqa: RUF009 (it is a tuple)
    #: Where the schedule ends tasks: their ids, in order.
    tasks: TaskIds = ()
    #: Whether its samples wait in a queue, so that others may be learned before the newest.
    queued: bool = False
    key_width: int = 0
    weighs: bool = False


@dataclass(frozen=True)
class Footprint:
    """What the state must have room for, beside the memory's slots."""

    classes: int
    label_nbytes: int
    slot_shape: Shape
    key_width: int = 0
    weighs: bool = False

    @property
    def class_rows(self) -> int:
        return math.ceil(self.classes / CLASS_ROW_STEP) * CLASS_ROW_STEP


class ByteBudget:
    """The memory gets the bytes that all else leaves. Nothing here spends FLOPs."""

    def __init__(
        self,
        context: TrainContext,
        ledger: Ledger,
        tables: dict[str, Part],
        itemised: Callable[[dict[str, int]], dict[str, int]],
        on_growth: Callable[[], None],
    ) -> None:
        """`itemised` adds a schedule's bytes to the weights'. `on_growth` hears of the head's."""
        self.weights, self.memory, self.store = (
            context.weights,
            context.memory,
            context.memory.store,
        )
        self.inputs, self.rng = context.weights.network.inputs, context.rng
        self.ledger, self.itemised, self.on_growth = ledger, itemised, on_growth
        self.labels = LabelMap()
        self.tables: dict[str, Part] = {
            **self.memory.tables(),
            "long_keys": self.memory.long_keys,
            "weighing": self.memory.weighing,
            **context.parts.stateful(),
            **self.inputs.tables,
            **context.target.tables,
            **tables,
        }
        for table in self.tables.values():
            table.move_to(self.inputs.device)
        #: What a compressed store could not grow to at once. Until it does, images are reduced.
        self.wanted_shape: Shape | None = None
        #: A store must hold a batch.
        self.min_slots = context.weights.network.trace.rows if self.memory.admission else 0

    @property
    def outgrown(self) -> bool:
        """Whether a memory with no cap needs more slots."""
        full = self.store.size == self.store.capacity and self.min_slots > 0
        return full and self.ledger.byte_cap is None and self.memory.doubles

    def raised(self, reservation: Reservation, samples: Iterable[Encoded]) -> Reservation:
        """With what these ask for. Few samples ask for more, and then it is the same object."""
        shape, held, new = reservation.shape, self.store.shape, set()
        width, weighs = reservation.key_width, reservation.weighs
        for sample in samples:
            weighs = weighs or (sample.weight not in (0, 1) and not self.memory.weighing.is_on)
            if len(sample.key) > self.store.key_width and self.memory.correctable:
                width = max(width, key_width(sample.key))
            if INPUTS in sample.fields:
                needed = self.inputs.slot_shape(sample.fields[INPUTS])
                if needed != held and held.covering(needed) != held:
                    shape = shape.covering(needed)
            for label in (sample.group, *sample.more):
                if not (
                    label is None or label in self.labels.indices or label in reservation.labels
                ):
                    new.add(label)
        if new or (shape, width, weighs) != (
            reservation.shape,
            reservation.key_width,
            reservation.weighs,
        ):
            labels = reservation.labels | new
            return replace(reservation, labels=labels, shape=shape, key_width=width, weighs=weighs)
        return reservation

    def footprint(self, reservation: Reservation | None = None) -> Footprint:
        """Now, or once a reservation's samples have arrived."""
        reservation = reservation or Reservation()
        new = [label for label in reservation.labels if label not in self.labels.indices]
        nbytes = self.labels.nbytes + sum(map(label_nbytes, new))
        shape, width = self.store.shape.covering(reservation.shape), self.store.key_width
        width, weighs = max(width, reservation.key_width), self.memory.weighing.is_on
        return Footprint(
            len(self.labels) + len(new), nbytes, shape, width, weighs or reservation.weighs
        )

    def check_room(self, footprint: Footprint) -> None:
        """Refuse a footprint that would leave the memory less than a batch of slots."""
        slots = self.min_slots or self.memory.window
        classes = f"{footprint.classes} classes" if footprint.classes > 1 else "the model"
        purpose = f"{classes} and a batch of {slots} {self.inputs.describe(footprint.slot_shape)}"
        self.ledger.require(self.min_nbytes(footprint), purpose)

    def min_nbytes(self, footprint: Footprint) -> dict[str, int]:
        return self.nbytes_by_item(footprint, self.min_slots)

    def held(self) -> dict[str, int]:
        return self.nbytes_by_item(self.footprint(), self.store.capacity)

    def nbytes_by_item(self, footprint: Footprint, slots: int) -> dict[str, int]:
        rows = max(
            footprint.class_rows, len(self.weights.network.head.weight)
        )  # They never shrink.
        held = {
            **self.memory.nbytes_by_item(slots, footprint.slot_shape, rows),
            **self.itemised(self.weights.nbytes_by_item(rows)),
            "statistics": COUNTER_NBYTES,
            "labels": max(rows * LABEL_NBYTES_PER_ROW, footprint.label_nbytes),
        }
        if footprint.key_width:
            held["keys"] = (slots + self.memory.window) * footprint.key_width
        if footprint.weighs:
            held["sample_weights"] = (
                slots + self.memory.window
            ) * SLOT_NBYTES + rows * CLASS_NBYTES
        for table in self.tables.values():
            held[table.item] = held.get(table.item, 0) + table.nbytes(rows)
        return held if footprint.key_width else {k: v for k, v in held.items() if k != "keys"}

    def make_room_for_key(self, key: bytes, reserved: Reservation) -> None:
        """For one that is longer than the slots' own: a row of the long keys, or wider slots."""
        long_keys, stores = self.memory.long_keys, (self.store, self.memory.recent)
        if long_keys.used < long_keys.room:
            return
        long_keys.collect(stores)
        width, wanted = max(self.store.key_width, KEY_STEP), key_width(key)
        slots = self.store.capacity + self.memory.window
        if long_keys.freed_by(wanted) >= (wanted - width) * max(1, slots):
            width = wanted
        else:
            before, long_keys.room = long_keys.room, 2 * long_keys.used + 1
            if not self.ledger.fits(self.min_nbytes(self.footprint(reserved))):
                width, long_keys.room = wanted, before  # Room for that was reserved.
        self.make_room(replace(self.footprint(), key_width=width))
        if width == wanted and long_keys.used:
            long_keys.collect(stores)
            self.make_room(self.footprint())

    def plan_vocabulary(self, sample: Encoded, reserved: Reservation) -> bool:
        """Whether it is to grow for this sample. It never takes what others were promised."""
        if not (vocabulary := self.inputs.vocabulary):
            return False
        before = vocabulary.wanted_buckets
        tokens = self.inputs.count_tokens(sample.fields[INPUTS])
        if not (tokens and vocabulary.plan_for(tokens)):
            return False
        if not self.ledger.fits(self.min_nbytes(self.footprint(reserved))):
            vocabulary.wanted_buckets = before
        return vocabulary.wanted_buckets > before

    def make_room(self, footprint: Footprint) -> None:
        """The memory gives up its bytes first; only then do the other tables grow."""
        minimum, slots = self.min_slots, 0
        if self.store.decoding_flops and footprint.slot_shape != self.store.shape:
            self.wanted_shape = footprint.slot_shape.covering(
                self.wanted_shape or footprint.slot_shape
            )
            footprint = replace(footprint, slot_shape=self.store.shape)
        if minimum:
            slots = self.memory.wanted_slots(minimum, self.affordable_slots(footprint))
        self.memory.resize(slots, footprint.slot_shape, self.rng)
        for store in (self.store, self.memory.recent):
            store.widen_keys(footprint.key_width)
        self.grow(footprint.class_rows)
        if footprint.weighs and not self.memory.weighing.is_on:
            self._begin_weighing()
        if self.inputs.vocabulary:
            self.inputs.vocabulary.grow(footprint.class_rows)
        self.ledger.hold(self.nbytes_by_item(footprint, slots))

    def _begin_weighing(self) -> None:
        for store in self.memory.tables().values():
            store.add_weights()
        counts = getattr(self.tables.get("prior"), "counts", self.store.class_sizes)
        self.memory.weighing.begin(counts)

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

    def add_classes(self, labels: Iterable[Label]) -> None:
        """Those that are new. There must be room for them."""
        for label in labels:
            if label not in self.labels.indices:
                self.weights.add_classes(len(self.labels) + 1, self.rng)
                self.labels.add(label)

    def group_among(self, indices: Sequence[int]) -> int:
        """A sample of several classes is stored under the rarest, so that each keeps some."""
        return min(indices, key=self.store.class_sizes.__getitem__, default=0)

    def grow(self, class_rows: int) -> None:
        """The store's table grows last, so that an interrupted call is done again."""
        if class_rows > len(self.store.class_sizes):
            self.weights.grow(class_rows)
            self.on_growth()
            for table in reversed(self.tables.values()):
                table.grow(class_rows)

    def affordable_slots(self, footprint: Footprint) -> int | None:
        if (cap := self.ledger.byte_cap) is None:
            return None
        fixed, with_one = (self.ledger.counted(self.nbytes_by_item(footprint, n)) for n in (0, 1))
        return (cap - fixed) // (with_one - fixed)
