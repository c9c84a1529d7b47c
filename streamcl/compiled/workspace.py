"""Working memory, such as a batch's activations. A thread has one block, for all its learners."""

import threading
from array import array
from typing import Any, NamedTuple

import numpy as np

from streamcl.compiled.layout import PLACES

_ALIGNMENT = 64


class _Block(threading.local):
    memory, start = np.empty(0, np.uint8), 0
    #: Of the learner that used it last.
    ticket: object = None


_BLOCK = _Block()


class Room(NamedTuple):
    """Stands for an array in the block."""

    offset: int
    dtype: Any


class Workspace:
    def __init__(self, table: np.ndarray) -> None:
        """At `places`, `table` gets the addresses of the block's `offsets`."""
        self.table, self.nbytes, self._ticket = table, 0, object()
        self.places, self.offsets = array("q"), array("q")

    def spare(self, size: int, dtype: Any) -> Room:
        room, nbytes = Room(self.nbytes, dtype), size * np.dtype(dtype).itemsize
        self.nbytes += nbytes + -nbytes % _ALIGNMENT
        return room

    def claim(self) -> None:
        """Before each call. What the last one left there is kept, unless another has been at it."""
        if _BLOCK.ticket is self._ticket:
            return
        if len(_BLOCK.memory) < (nbytes := self.nbytes + _ALIGNMENT):
            memory = np.empty(nbytes, np.uint8)  # What is never touched takes no room.
            vars(_BLOCK).update(
                memory=memory, start=memory.ctypes.data + -memory.ctypes.data % _ALIGNMENT
            )
        self.table[np.asarray(self.places)] = np.asarray(self.offsets) + _BLOCK.start
        self.table[PLACES["is_examined"]] = 0
        _BLOCK.ticket = self._ticket = object()
