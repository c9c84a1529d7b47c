"""The base of a recipe's parts: state is declared once, then saved, grown, moved and billed."""

import math
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from streamcl.core.errors import CheckpointError

State = dict[str, Any]
Table = TypeVar("Table", np.ndarray, Tensor)


class Part:
    """Its numpy arrays stay on the host. Its tensors live on the learner's device."""

    #: The byte ledger's line for it.
    item: ClassVar[str] = "statistics"
    #: Attributes that last between samples.
    arrays: ClassVar[tuple[str, ...]] = ()
    #: The same, for those with a row for each class. They start empty and gain rows of zeros.
    class_arrays: ClassVar[tuple[str, ...]] = ()

    def rows(self, name: str, class_rows: int) -> int:
        """The length of one of `class_arrays`."""
        return class_rows

    def nbytes(self, class_rows: int) -> int:
        """The bytes this part holds, or would hold, with room for `class_rows` classes."""
        tables = {name: getattr(self, name) for name in self.class_arrays}
        return sum(getattr(self, name).nbytes for name in self.arrays) + sum(
            self.rows(name, class_rows) * table.itemsize * math.prod(table.shape[1:])
            for name, table in tables.items()
        )

    def grow(self, class_rows: int) -> None:
        for name in self.class_arrays:
            setattr(self, name, with_rows(getattr(self, name), self.rows(name, class_rows)))

    def drop_class(self, index: int, into: int | None) -> None:
        """Later classes move down a row. With `into`, that class takes over this one's samples."""
        for name in self.class_arrays:
            drop_row(getattr(self, name), index)

    def move_to(self, device: torch.device) -> None:
        for name in self.arrays + self.class_arrays:
            if isinstance(table := getattr(self, name), Tensor):
                setattr(self, name, table.to(device))

    def state_dict(self) -> State:
        return {name: getattr(self, name) for name in self.arrays + self.class_arrays}

    def load_state_dict(self, state: State) -> None:
        for name in self.arrays + self.class_arrays:
            copy_saved(getattr(self, name), state[name], name)


class Counters(Part):
    """Whole numbers on the host, by name."""

    def __init__(self, *names: str) -> None:
        vars(self).update({name: np.zeros((), np.int64) for name in names}, arrays=names)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> np.ndarray: ...

        def __setattr__(self, name: str, value: np.ndarray) -> None: ...


def with_rows(table: Table, rows: int) -> Table:
    """A copy of `table`, padded with zeros to `rows` rows."""
    shape = (rows, *table.shape[1:])
    padded = table.new_zeros(shape) if isinstance(table, Tensor) else np.zeros(shape, table.dtype)
    padded[: len(table)] = table
    return padded


def drop_row(table: np.ndarray | Tensor, index: int) -> None:
    """In place. The last row becomes zeros."""
    if index >= len(table):
        return
    if isinstance(table, Tensor):
        table.detach()[index:] = table.detach()[index:].roll(-1, 0)
        table.detach()[-1].zero_()
    else:
        table[index:-1] = table[index + 1 :]
        table[-1] = 0


def copy_saved(table: np.ndarray | Tensor, saved: Tensor, name: str) -> None:
    """In place, which keeps a tensor's device and memory layout."""
    if table.shape != saved.shape:
        raise CheckpointError(
            f"the backbone is not the one that was saved: {name} is {list(table.shape)} here, "
            f"and {list(saved.shape)} in the file"
        )
    own = table.detach() if isinstance(table, Tensor) else torch.from_numpy(table)
    if not (own.is_cpu and own.data_ptr() == saved.data_ptr()):  # Others may be reading it.
        own.copy_(saved)


def load_module(module: torch.nn.Module, saved: State) -> None:
    """Compares first, since torch reports any failure of a copy as a mismatch."""
    own = module.state_dict()
    if odd := sorted(own.keys() ^ saved.keys()):
        raise CheckpointError(f"the backbone is not the one that was saved: one lacks {odd[0]}")
    for name, tensor in own.items():
        copy_saved(tensor, saved[name], name)
