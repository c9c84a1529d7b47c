"""The newest samples' embeddings and targets, the oldest first."""

from collections.abc import Iterable

import numpy as np

from streamcl.core.state import Part
from streamcl.rules.arrays import Spare, gathered
from streamcl.rules.window import Search, WindowState
from streamcl.samples.keys import key_hash

#: A label, a key's hash, an amount with the network's answer for it, and a flag.
ROW_NBYTES = 29


class Window(Part):
    item = "quick_readers"
    arrays = ("embeddings", "labels", "keys", "amounts", "muted", "size", "used", "order", "metric")

    def __init__(self, rows: int, width: int) -> None:
        #: A column for each sample, so that the coordinates in use lie together.
        self.embeddings = np.zeros((width, rows), np.float32)
        self.labels, self.keys = np.zeros(rows, np.int32), np.zeros(rows, np.int64)
        self.amounts = np.zeros((2, rows))
        #: Those in quarantine, which are no one's neighbours.
        self.muted = np.zeros(rows, np.bool_)
        #: The samples, and the coordinates that have not always been 0. `order` puts those first.
        self.size, self.used = np.zeros((), np.int64), np.zeros((), np.int64)
        self.order = np.arange(width, dtype=np.int32)
        #: The logarithm of each coordinate's weight in a distance.
        self.metric = np.zeros(width, np.float32)

    def state(self) -> WindowState:
        return gathered(WindowState, self, rows=len(self.labels), width=len(self.order))

    def room_to_search(self, spare: Spare) -> Search:
        width, step = len(self.order), len(self.labels) + -len(self.labels) % 16  # a cache line
        query, roots, sums = (spare(size, np.float32) for size in (width, width * step, step))
        return Search(query, roots, step, sums, spare(step, np.float64), spare(step, np.float64))

    def with_keys(self, keys: Iterable[bytes]) -> np.ndarray:
        return np.isin(self.keys[: self.size], [key_hash(key) for key in keys])

    def mute(self, classes: list[int], newest: int) -> None:
        """These classes' samples, but for those among the newest."""
        older = max(0, int(self.size) - newest)
        self.muted[:older] |= np.isin(self.labels[:older], classes)

    def keep(self, kept: np.ndarray) -> None:
        size, count = int(self.size), np.count_nonzero(kept)
        for table in (self.embeddings, self.labels, self.keys, self.amounts, self.muted):
            table[..., :count] = table[..., :size][..., kept]
            table[..., count:] = 0
        self.size[...] = count

    def drop_class(self, index: int, into: int | None) -> None:
        if into is None:
            self.keep(self.labels[: self.size] != index)
        labels = self.labels[: self.size]
        labels[labels == index] = into or 0
        labels[labels > index] -= 1
