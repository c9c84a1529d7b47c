"""How strange a point is: its distance to the nearest stored ones (Sun et al., 2022).

The limit comes from stored samples, each measured without itself or its copies. So it
depends neither on the labels, nor on the stream's order, nor on how often a sample was taught.
"""

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from streamcl.core.devices import download, upload
from streamcl.core.linalg import nearest
from streamcl.engine.monitor.novelty import MIN_SCORES, Novelty
from streamcl.memory.store import Store
from streamcl.recipes.kernel.local import held_points

#: The mean is over this many, so that a copy of a stored sample hides little.
NEAREST = 3
SCORED_ROWS = 512
#: The score of a sample that has only copies beside it.
_FAR = 1e30


class NearestNovelty(Novelty):
    arrays = ("scores", "scored")

    def __init__(self, store: Store, kept: int) -> None:
        self.store = store
        self.scores, self.scored = np.zeros(kept, np.float32), np.zeros((), np.int64)

    def distances(self, embeddings: np.ndarray) -> np.ndarray:
        return self._distances(upload(embeddings, self.store.device), None)

    def limit(self, share: float) -> float:
        if (count := int(self.scored)) < MIN_SCORES:
            return np.inf
        return float(np.quantile(self.scores[:count], 1 - share, method="higher"))

    def rescore(self, rng: Generator, radius: Tensor, among: np.ndarray) -> None:
        """Within the squared `radius`, a sample's neighbours count as its copies."""
        store = self.store
        slots = rng.choice(among, count := min(len(self.scores), len(among)), replace=False)
        self.scores[:], self.scored[...] = 0, count
        self.scores[:count] = self._distances(
            held_points(store)[upload(slots, store.device), :-1], radius
        )

    def rescore_flops(self) -> int:
        return 2 * min(len(self.scores), self.store.size) * held_points(self.store).numel()

    def _distances(self, points: Tensor, radius: Tensor | None) -> np.ndarray:
        if self.store.size <= NEAREST:
            return np.zeros(len(points), np.float32)
        held = held_points(self.store)
        found = [nearest(some, held, NEAREST, beyond=radius)[0] for some in points.split(64)]
        return download(torch.cat(found).mean(1).clamp(max=_FAR))
