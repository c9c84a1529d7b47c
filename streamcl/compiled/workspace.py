"""Working memory, such as a batch's activations. A thread has one block, for all its learners."""

import threading

import numpy as np

from streamcl.compiled.layout import ARRAYS, PLACES

_ALIGNMENT = 64


class _Block(threading.local):
    memory, start = np.empty(0, np.uint8), 0
    #: Of the learner that used it last.
    ticket: object = None


_BLOCK = _Block()


class Workspace:
    def __init__(self, table: np.ndarray, sizes: dict[str, int]) -> None:
        """`table` gets the arrays' addresses."""
        self.table, self.places, self._ticket = table, [PLACES[name] for name in sizes], object()
        nbytes = (size * np.dtype(ARRAYS[name]).itemsize for name, size in sizes.items())
        self.offsets = np.cumsum([0, *(n + -n % _ALIGNMENT for n in nbytes)])

    def claim(self) -> None:
        """Before each call. What the last one left there is kept, unless another has been at it."""
        if _BLOCK.ticket is self._ticket:
            return
        if len(_BLOCK.memory) < (nbytes := self.offsets[-1] + _ALIGNMENT):
            memory = np.empty(nbytes, np.uint8)  # What is never touched takes no room.
            vars(_BLOCK).update(
                memory=memory, start=memory.ctypes.data + -memory.ctypes.data % _ALIGNMENT
            )
        self.table[self.places] = self.offsets[:-1] + _BLOCK.start
        self.table[PLACES["is_examined"]] = 0
        _BLOCK.ticket = self._ticket = object()
