"""The newest samples' embeddings and targets, the oldest first."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from streamcl.core.state import Part

#: A full window gives up this share of its samples at once, so that it stays in one piece.
DROPPED_SHARE = 1 / 8
#: A label, a key's hash, an amount with the network's answer for it, and a flag.
ROW_NBYTES = 29
#: Added to a distance, whose mean is 1, before its logarithm or a power of it is taken.
NEAR = 0.02
#: The distance of a sample in quarantine.
MUTED = 100.0
#: The step on the logarithms of the coordinates' weights, their decay, and their bound.
METRIC_RATE, METRIC_DECAY, MAX_LOG_WEIGHT = 0.07, 0.9993, 4


class Search(NamedTuple):
    """From one embedding to each sample of the window."""

    #: Coordinates × samples: the roots of the gaps. Then their weighted sums.
    roots: np.ndarray
    sums: np.ndarray
    distances: np.ndarray
    #: Each sample's vote: its distance to the power of -4.
    closeness: np.ndarray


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

    def in_use(self, embedding: np.ndarray) -> np.ndarray:
        return embedding.take(self.order[: int(self.used)])

    def search(self, embedding: np.ndarray) -> Search:
        """By the fractional norm of 1/2, in which a few coordinates far off count for little."""
        used, size = int(self.used), int(self.size)
        roots = self.embeddings[:used, :size] - self.in_use(embedding)[:, None]
        np.sqrt(np.abs(roots, out=roots), out=roots)
        sums = np.einsum("i,ij->j", np.exp(self.metric[:used]), roots) + np.float32(1e-9)
        distances = np.square(sums, dtype=np.float64)
        distances *= size / (np.add.reduce(distances) or 1)
        distances += NEAR
        np.putmask(distances, self.muted[:size], MUTED)
        return Search(roots, sums, distances, 1 / np.square(np.square(distances)))

    def reweigh(self, search: Search, at_votes: np.ndarray) -> None:
        """Neighbourhood components analysis (Goldberger et al., 2004), on a diagonal.

        `at_votes` is a loss's gradient at the logarithms of the oldest samples' votes.
        """
        metric, end = self.metric[: len(search.roots)], len(at_votes)
        pulls = (8 * METRIC_RATE * at_votes / search.sums[:end]).astype(np.float32)
        metric += np.exp(metric) * np.einsum("ij,j->i", search.roots[:, :end], pulls)
        metric -= np.add.reduce(metric) / max(1, len(metric))
        np.minimum(np.maximum(METRIC_DECAY * metric, -MAX_LOG_WEIGHT), MAX_LOG_WEIGHT, out=metric)

    def add(
        self, embedding: np.ndarray, label: int, key: bytes, amounts: tuple[float, float]
    ) -> None:
        if (size := int(self.size)) == len(self.labels):
            self.keep(np.arange(size) >= max(1, DROPPED_SHARE * size))
            size = int(self.size)
        unused = self.order[int(self.used) :]
        if count := np.count_nonzero(values := embedding.take(unused)):
            unused[:] = unused[np.argsort(values == 0, kind="stable")]
            self.used += count
        self.embeddings[: int(self.used), size], self.labels[size] = self.in_use(embedding), label
        self.keys[size], self.amounts[:, size] = key_hash(key), amounts
        self.size[...] = size + 1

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


def key_hash(key: bytes) -> int:
    """0 for no key."""
    return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), signed=True) if key else 0
