"""Preallocated slots on the learner's device: each sample's fields, and numbers beside them."""

import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from streamcl.core.devices import download, upload
from streamcl.core.errors import BudgetError, InvalidValueError
from streamcl.core.shape import Shape
from streamcl.core.state import Part, State, copy_saved, drop_row, with_rows
from streamcl.memory.codecs import Codec
from streamcl.samples.kind import INPUTS, Fields

#: A numpy type puts a column on the host, where admission can see it; a torch type, on the device.
Columns = Mapping[str, DTypeLike | torch.dtype]
Codecs = Mapping[str, Codec]
Values = Mapping[str, np.ndarray]
#: Columns that say which sample a slot holds, and not what has been learned of it.
KEY, ARRIVED = "key", "arrived"
#: A column that comes with the first weight other than 1, and in which 0 stands for 1.
WEIGHT = "weight"
#: A column for samples that a change of rule may have outdated. They are not replayed.
QUARANTINED = "doubted"
#: A column of bytes objects: each sample's input as its kind packs it, or 0 for none.
SOURCE = "source"
#: Columns for what a sample's latest replay has shown.
LOSS, FEATURES = "latest_loss", "latest_features"


class StorePart(Part):
    """A part for which the store keeps numbers with each slot."""

    columns: ClassVar[Columns] = {}
    class_columns: ClassVar[tuple[str, ...]] = ()
    #: Those of the store's `losses`, `ages` and `features` that it reads. Each takes bytes.
    reads: ClassVar[tuple[str, ...]] = ()

    def replayed(self, store: "Store", slots: np.ndarray) -> None:
        """For a part with `reads`: these slots are being trained on, and have their records."""

    def renumber(self, store: "Store", dropped: int) -> None:
        """Mend its columns, now that the classes after this one have moved down."""


class Store(Part):
    """Slots 0 to `size` - 1 are filled.

    `columns` hold one number a slot, and `class_columns`, on the device, one for each slot and
    class. Writing a slot zeroes both.
    """

    arrays = ("arrivals",)
    class_arrays = ("class_sizes",)

    def __init__(
        self,
        codecs: Codecs,
        device: torch.device,
        columns: Columns,
        class_columns: Collection[str] = (),
    ) -> None:
        self.codecs = codecs
        self.device = device
        self.size = 0
        #: Count the times that samples changed slots, and that its tensors were replaced.
        self.generation = self.allocations = 0
        self.arrivals = np.zeros((), np.int64)
        self.class_sizes = np.zeros(0, np.int32)
        self.capacity, self.shape = 0, Shape(1, 1, 1)
        self.fields = self._allocate(0, self.shape, codecs)
        self.columns: dict[str, Any] = {"label": np.zeros(0, np.int32)}
        #: The columns that a new label leaves as they are.
        self.lasting = {KEY, ARRIVED, WEIGHT, "stored_at", "learned"}
        self.add_columns(columns)
        self.columns |= {name: torch.zeros(0, 0, device=device) for name in class_columns}

    def add_columns(self, columns: Columns, lasting: bool = False) -> None:
        """While it has no slots."""
        for name, dtype in columns.items():
            if isinstance(dtype, torch.dtype):
                self.columns[name] = torch.zeros(0, dtype=dtype, device=self.device)
            else:
                self.columns[name] = np.zeros(0, dtype)
        self.lasting.update(columns if lasting else ())

    @property
    def labels(self) -> np.ndarray:
        return self.column("label")

    @property
    def losses(self) -> np.ndarray:
        """At each one's latest replay, and infinite before its first."""
        known = self._recorded(LOSS, "losses")
        return np.where(known["is_known"], known["value"], np.float32(np.inf))

    @property
    def ages(self) -> np.ndarray:
        """How many samples have arrived since each one did."""
        return (int(self.arrivals) - self._recorded(ARRIVED, "ages").astype(np.int64)) % 2**32

    @property
    def features(self) -> np.ndarray:
        """The backbone's at each one's latest replay, and zeros before its first."""
        return self._recorded(FEATURES, "features")["values"]

    def _recorded(self, column: str, name: str) -> np.ndarray:
        if column not in self.columns:
            raise InvalidValueError(
                f"the store keeps {name} only for a part whose `reads` has them"
            )
        return self.column(column)

    @property
    def metadata_nbytes_per_slot(self) -> int:
        others = (column for name, column in self.columns.items() if name not in (KEY, WEIGHT))
        return sum(column.itemsize for column in others if column.ndim == 1)

    @property
    def key_width(self) -> int:
        """0 until a sample has had a key."""
        return self.columns[KEY].itemsize if KEY in self.columns else 0

    def widen_keys(self, width: int) -> None:
        if width > self.key_width:
            keys = self.columns.get(KEY, np.zeros(self.capacity, "S1"))
            self.columns[KEY] = keys.astype(f"S{width}")

    def add_weights(self) -> None:
        self.columns.setdefault(WEIGHT, np.zeros(self.capacity, np.float32))

    def weights(self, slots: np.ndarray) -> np.ndarray:
        if WEIGHT not in self.columns:
            return np.ones(np.shape(slots))
        held = self.columns[WEIGHT][slots].astype(np.float64)
        return np.where(held == 0, 1.0, held)

    def with_keys(self, keys: Collection[bytes]) -> np.ndarray:
        if KEY not in self.columns:
            return np.zeros(0, np.int64)
        return np.flatnonzero(np.isin(self.column(KEY), np.array(list(keys), np.bytes_)))

    def marks(self) -> np.ndarray:
        """A number for each sample that stays with it: when it arrived, or else its checksum."""
        if ARRIVED in self.columns:
            return self.column(ARRIVED).astype(np.int64)
        inputs = download(self.fields[INPUTS][: self.size])
        return np.array([zlib.crc32(values.tobytes()) for values in inputs], np.int64)

    def trusted(self) -> np.ndarray | None:
        """The slots that may be replayed; None for all of them."""
        if (
            QUARANTINED in self.columns
            and 0 < np.count_nonzero(self.column(QUARANTINED)) < self.size
        ):
            return np.flatnonzero(~self.column(QUARANTINED))
        return None

    @property
    def drawable(self) -> int:
        return self.size if (trusted := self.trusted()) is None else len(trusted)

    @property
    def nbytes_per_slot_and_class(self) -> int:
        return sum(column.itemsize for column in self.columns.values() if column.ndim == 2)

    @property
    def decoding_flops(self) -> int:
        return self.codecs[INPUTS].flops(self.shape)

    def sample_nbytes(self, shape: Shape) -> int:
        return sum(codec.slot_nbytes(shape) for codec in self.codecs.values())

    def grow(self, class_rows: int) -> None:
        for name, column in self.columns.items():
            if column.ndim == 2:
                self.columns[name] = with_rows(column.T, class_rows).T.contiguous()
        super().grow(class_rows)

    def column(self, name: str) -> Any:
        return self.columns[name][: self.size]

    def filled(self) -> Fields:
        """As they are held."""
        return {name: held[: self.size] for name, held in self.fields.items()}

    def write(self, slot: int, sample: Values, label: int) -> None:
        """Fill the next free slot, or overwrite a filled one."""
        self._put(self.fields, self.codecs, slot, sample, self.shape)
        labels = self.columns["label"]
        if slot < self.size:
            self.class_sizes[labels[slot]] -= 1
        self._wipe(slot, self.columns)
        labels[slot] = label
        self.class_sizes[label] += 1
        self.size = max(self.size, slot + 1)

    def overwrite(self, slots: np.ndarray, values: Values) -> None:
        """Just these fields."""
        for slot in slots.tolist():
            self._put(
                {name: self.fields[name] for name in values}, self.codecs, slot, values, self.shape
            )

    def relabel(self, slots: np.ndarray, label: int | np.ndarray) -> None:
        """They count as unused, so that they are soon replayed."""
        for slot in slots.tolist():
            self._wipe(slot, self.columns.keys() - self.lasting)
        self.labels[slots] = label
        self.recount()

    def drop_class(self, index: int, into: int | None) -> None:
        """No slot may hold that class any more."""
        self.labels[self.labels > index] -= 1
        self.recount()
        for column in self.columns.values():
            if column.ndim == 2:
                drop_row(column.T, index)

    def _wipe(self, slot: int, names: Iterable[str]) -> None:
        for name in names:
            if isinstance(column := self.columns[name], np.ndarray):
                column[slot] = b"" if name == KEY else 0
            else:
                column[slot].zero_()  # Assigning a number would copy it from the host, and wait.

    def clear(self) -> None:
        self.size = 0
        self.arrivals[...] = 0
        self.class_sizes[:] = 0

    def read(self, slots: np.ndarray | Tensor) -> dict[str, Tensor]:
        places = slots if isinstance(slots, Tensor) else upload(slots, self.device)
        return {
            name: codec.decode(self.fields[name].index_select(0, places), self.shape)
            for name, codec in self.codecs.items()
        }

    def samples(self, slots: np.ndarray) -> Iterator[Values]:
        """On the host, one at a time."""
        for slot in slots:
            yield {name: download(batch[0]) for name, batch in self.read(slot[None]).items()}

    def recode(self, codec: Codec, shape: Shape, capacity: int, keep: np.ndarray) -> None:
        """Like `reallocate`, with the inputs held by another codec from now on."""
        codecs = {**self.codecs, INPUTS: codec}
        fields = self._allocate(capacity, shape, codecs)
        for slot, sample in enumerate(self.samples(keep)):
            self._put(fields, codecs, slot, sample, shape)
        self._take(keep, capacity, fields=fields, shape=shape, codecs=codecs)

    def reallocate(self, capacity: int, shape: Shape, keep: np.ndarray) -> None:
        """Move the slots in `keep` to new storage. Slicing would leave the old bytes held."""
        if shape != self.shape:
            self.recode(self.codecs[INPUTS], shape, capacity, keep)
            return
        fields, places = self._allocate(capacity, shape, self.codecs), upload(keep, self.device)
        for name, held in self.fields.items():
            kept = fields[name][: len(keep)]  # A code may have been shortened.
            torch.index_select(held[..., : kept.shape[-1]], 0, places, out=kept)
        self._take(keep, capacity, fields=fields)

    def move_down(self, keep: np.ndarray) -> None:
        """Like `reallocate`, but in place. The slots that it frees are erased."""
        (holes,) = (keep != np.arange(len(keep))).nonzero()
        places = upload(holes, self.device), upload(keep[holes], self.device)
        for table in (*self.fields.values(), *self.columns.values()):
            if isinstance(table, Tensor):
                table.index_copy_(0, places[0], table.index_select(0, places[1]))
                table[len(keep) : self.size].zero_()
            else:
                table[holes] = table[keep[holes]]
                table[len(keep) : self.size] = np.zeros((), table.dtype)
        self.size, self.generation = len(keep), self.generation + 1
        self.recount()

    def _take(self, keep: np.ndarray, capacity: int, **changes: Any) -> None:
        """In one step, so that an interrupt leaves the old store or the new one."""
        columns = {name: with_rows(c[keep], capacity) for name, c in self.columns.items()}
        vars(self).update(changes, columns=columns, capacity=capacity, size=len(keep))
        self.generation, self.allocations = self.generation + 1, self.allocations + 1
        self.recount()

    def recount(self) -> None:
        self.class_sizes[:] = np.bincount(self.labels, minlength=len(self.class_sizes))

    def _put(self, fields: Fields, codecs: Codecs, slot: int, sample: Values, shape: Shape) -> None:
        for name, held in fields.items():
            values = codecs[name].encode(sample[name], shape)
            if held.is_cpu:  # numpy's indexing takes a tenth of the time
                held.numpy()[slot] = values
            else:
                held[slot] = upload(values.copy(), self.device)

    def _allocate(self, capacity: int, shape: Shape, codecs: Codecs) -> dict[str, Tensor]:
        try:
            return {
                name: torch.empty(capacity, *c.held_shape(shape), dtype=c.dtype, device=self.device)
                for name, c in codecs.items()
            }
        except RuntimeError as error:
            raise BudgetError(
                f"{self.device} is out of memory, and cannot hold {capacity:,} samples; lower the "
                "memory budget, or choose another device"
            ) from error

    def state_dict(self) -> State:
        return super().state_dict() | {
            "capacity": self.capacity,
            "shape": list(self.shape),
            **self.filled(),
            "columns": {name: self._savable(name) for name in self.columns},
        }

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.size = len(state[INPUTS])
        self.capacity, self.shape = state["capacity"], Shape(*state["shape"])
        self.fields = self._allocate(self.capacity, self.shape, self.codecs)
        for name, held in self.fields.items():
            copy_saved(held[: self.size], state[name], name)
        if KEY in state["columns"]:
            self.widen_keys(state["columns"][KEY].shape[1])
        if WEIGHT in state["columns"]:
            self.add_weights()
        for name, column in self.columns.items():
            self.columns[name] = with_rows(column[:0], self.capacity)
            if name == SOURCE:
                self.column(name)[:] = _split_sources(**state["columns"][name])
            else:
                copy_saved(self._savable(name), state["columns"][name], name)

    def _savable(self, name: str) -> Any:
        column = self.column(name)
        if name == SOURCE:
            sources = [source or b"" for source in column]
            ends = np.cumsum(list(map(len, sources)), dtype=np.int64)
            return {"ends": ends, "data": np.frombuffer(bytearray().join(sources), np.uint8)}
        is_packed = isinstance(column, np.ndarray) and column.dtype.kind in "SV"
        return column.view(np.uint8).reshape(-1, column.itemsize) if is_packed else column


def _split_sources(ends: Tensor, data: Tensor) -> list[bytes | int]:
    return [part.tobytes() or 0 for part in np.split(data.numpy(), ends.numpy())[:-1]]
