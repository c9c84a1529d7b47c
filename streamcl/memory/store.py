"""Preallocated slots of pixels or token ids on the learner's device, with numbers for each slot."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from streamcl.core.errors import BudgetError
from streamcl.core.images import Shape, conform
from streamcl.core.part import Part, State, with_rows
from streamcl.core.runtime import upload

#: The most slots that one draw or eviction looks at, so that its cost is bounded.
POOL_SLOTS = 4096
#: A numpy type puts a column on the host, where admission can see it; a torch type, on the device.
Columns = Mapping[str, DTypeLike | torch.dtype]


class StorePart(Part):
    """A part for which the store keeps numbers with each slot."""

    columns: ClassVar[Columns] = {}
    class_columns: ClassVar[tuple[str, ...]] = ()


class Store(Part):
    """Slots 0 to `size` - 1 are filled.

    `columns` hold one number a slot, and `class_columns`, on the device, one for each slot and
    class. Writing a slot zeroes both.
    """

    arrays = ("arrivals",)
    class_arrays = ("class_sizes",)

    def __init__(
        self,
        columns: Columns,
        device: torch.device,
        class_columns: Collection[str] = (),
        sample_dtype: torch.dtype = torch.uint8,
    ) -> None:
        self.device = device
        self.size = 0
        self.arrivals = np.zeros((), np.int64)
        self.class_sizes = np.zeros(0, np.int32)
        self._hold(torch.empty((0, 1, 1, 1), dtype=sample_dtype, device=device))
        self.columns: dict[str, Any] = {"label": np.zeros(0, np.int32)}
        for name, dtype in columns.items():
            if isinstance(dtype, torch.dtype):
                self.columns[name] = torch.zeros(0, dtype=dtype, device=device)
            else:
                self.columns[name] = np.zeros(0, dtype)
        self.columns |= {name: torch.zeros(0, 0, device=device) for name in class_columns}

    @property
    def labels(self) -> np.ndarray:
        return self.column("label")

    @property
    def metadata_nbytes_per_slot(self) -> int:
        return sum(column.itemsize for column in self.columns.values() if column.ndim == 1)

    @property
    def nbytes_per_slot_and_class(self) -> int:
        return sum(column.itemsize for column in self.columns.values() if column.ndim == 2)

    def grow(self, class_rows: int) -> None:
        super().grow(class_rows)
        for name, column in self.columns.items():
            if column.ndim == 2:
                self.columns[name] = with_rows(column.T, class_rows).T.contiguous()

    def column(self, name: str) -> Any:
        return self.columns[name][: self.size]

    def write(self, slot: int, pixels: np.ndarray, label: int) -> None:
        """Fill the next free slot, or overwrite a filled one."""
        pixels, labels = conform(pixels, self.shape), self.columns["label"]
        if self.images.is_cpu:  # numpy's indexing takes a tenth of the time
            self.images.numpy()[slot] = pixels
        else:
            self.images[slot] = upload(pixels.copy(), self.device)
        if slot == self.size:
            self.size += 1
        else:
            self.class_sizes[labels[slot]] -= 1
        for column in self.columns.values():
            if isinstance(column, Tensor):
                column[slot].zero_()  # Assigning a number would copy it from the host, and wait.
            else:
                column[slot] = 0
        labels[slot] = label
        self.class_sizes[label] += 1

    def clear(self) -> None:
        self.size = 0
        self.arrivals[...] = 0
        self.class_sizes[:] = 0

    def read(self, slots: np.ndarray) -> Tensor:
        return self.images.index_select(0, upload(slots, self.device))

    def reallocate(self, capacity: int, shape: Shape, keep: np.ndarray) -> None:
        """Move the slots in `keep` to new storage. Slicing would leave the old bytes held."""
        images = self._allocate(capacity, shape)
        if shape == self.shape:
            torch.index_select(self.images, 0, upload(keep, self.device), out=images[: len(keep)])
        else:
            for slot, old in enumerate(keep):
                pixels = conform(self.images[old].cpu().numpy(), shape)
                images[slot] = torch.from_numpy(pixels.copy())
        self._hold(images)
        self.size = len(keep)
        self.columns = {name: with_rows(c[keep], capacity) for name, c in self.columns.items()}
        self.class_sizes[:] = np.bincount(self.labels, minlength=len(self.class_sizes))

    def _allocate(self, capacity: int, shape: Shape) -> Tensor:
        try:
            return self.images.new_empty((capacity, *shape))
        except RuntimeError as error:
            raise BudgetError(
                f"{self.device} cannot hold {capacity:,} {shape} images; lower the memory budget"
            ) from error

    def _hold(self, images: Tensor) -> None:
        self.images, self.capacity, self.shape = images, len(images), Shape(*images.shape[1:])

    def state_dict(self) -> State:
        return super().state_dict() | {
            "capacity": self.capacity,
            "images": self.images[: self.size],
            "columns": {name: self.column(name) for name in self.columns},
        }

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        images, capacity = state["images"], state["capacity"]
        self._hold(self._allocate(capacity, Shape(*images.shape[1:])))
        self.size = len(images)
        self.images[: self.size] = images
        for name, column in self.columns.items():
            self.columns[name] = with_rows(column[:0], capacity)
            torch.as_tensor(self.column(name)).copy_(state["columns"][name])
