"""Stacking: the answer is a weighted sum of the network's and the quick readers'.

The weights take an online Newton step (Hazan, Agarwal and Kale, 2007) on each sample's loss. That
step scores the quick readers as they stood one horizon earlier, when the sample was asked about.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import ClassVar, NamedTuple

import numpy as np

from streamcl.core.state import Part
from streamcl.engine.recent.window import Search, Window
from streamcl.samples.kind import TargetKind

#: The curvature fades by this with each sample, and starts as this many samples would leave it.
DECAY, RIDGE = 0.9995, 3.0
#: The newest samples, for the readers that look at few.
FEW = 48
#: The network cannot be put back as it stood. So a sample counts for only this much, if the one
#: nearest to it was learned after it was asked about.
IN_HINDSIGHT = 0.15
#: A correction teaches the linear reader again, from this many of the newest samples.
RETAUGHT = 256
#: For a coordinate of a sample in the window: a difference, its size, a root, a weighted sum
#: and, in learning, the metric's gradient.
SEARCH_FLOPS = 7


class Slow(NamedTuple):
    """What the network says of one sample."""

    embedding: np.ndarray
    #: The head's, in float64.
    outputs: np.ndarray
    #: The calibration's factor on them, and the classes' prior if there is one.
    scale: float
    offsets: np.ndarray | None


class Mixture(Part, ABC):
    item = Window.item
    arrays: ClassVar[tuple[str, ...]] = ("weights", "curvature", "lag", "behind", "length", "seen")
    #: The weights that it starts with, and falls back towards: the network alone.
    start: ClassVar[np.ndarray]
    #: The linear reader's weights and then its bias: now, and as they stood `behind` samples ago.
    linear: np.ndarray
    delayed: np.ndarray

    def __init__(self, window: Window, target: TargetKind, evens: bool) -> None:
        """With `evens`, the answer is for classes of equal shares."""
        self.window, self.target, self.evens = window, target, evens
        self.weights, self.curvature = self.start.copy(), RIDGE * np.eye(len(self.start))
        self.lag, self.behind, self.seen = (np.zeros((), np.int64) for _ in range(3))
        #: The embeddings' mean squared length, by which the linear reader's steps are divided.
        self.length = np.zeros(())

    def set_horizon(self, horizon: int) -> None:
        """What lies further back than half the window is as good as unrelated."""
        self.lag[...] = min(horizon - 1, len(self.window.labels) // 2)

    def restart(self) -> None:
        """The last labels have turned out to be a passing fault."""

    @abstractmethod
    def answer(self, slow: Slow) -> np.ndarray:
        """The probabilities, or the one number."""

    def observe(self, slow: Slow, label: int, amount: float, key: bytes) -> None:
        """Take a sample that the network has yet to learn."""
        if not np.isfinite(np.add.reduce(slow.outputs) + np.add.reduce(slow.embedding)):
            return
        window, outputs = self.window, len(slow.outputs)
        linear = self._linear_of_then(outputs)
        if (end := int(window.size) - int(self.lag)) > 0:
            search = window.search(slow.embedding)
            weight = 1 if search.distances.argmin() < end else IN_HINDSIGHT
            self._score(self._readings(slow, linear, search, end), slow, label, amount, weight)
            votes = search.closeness[:end]
            window.reweigh(search, self._at_votes(votes / np.add.reduce(votes), label, amount))
        window.add(slow.embedding, label, key, self._amounts(slow, amount))
        self.seen[...] = seen = int(self.seen) + 1
        length = float(np.add.reduce(slow.embedding**2))
        self.length[...] = float(self.length) + (length - float(self.length)) / min(seen, 200)
        self._teach(self.linear, int(window.size) - 1, outputs)

    def correct(self, keys: Collection[bytes], label: int | None, outputs: int) -> tuple[int, int]:
        """Relabel or else remove these samples. Returns how many they are, and the FLOPs."""
        window = self.window
        if not (found := window.with_keys(keys)).any():
            return 0, 0
        if label is None:
            window.keep(~found)
        else:
            window.labels[: window.size][found] = label
        self.linear[:], self.delayed[:], self.behind[...] = 0, 0, 0
        places = range(max(0, int(window.size) - RETAUGHT), int(window.size))
        for place in places:
            self._teach(self.linear, place, outputs)
        return int(found.sum()), 4 * len(places) * outputs * (int(window.used) + 1)

    def flops(self, outputs: int, learning: bool = True) -> int:
        """Of one `observe` or one `answer`, at the most."""
        window, readers = self.window, len(self.start)
        # An arrival may bring coordinates into use, but only once the window has been searched.
        search = int(window.size) * (SEARCH_FLOPS * int(window.used) + 36)
        products = 2 * max(outputs, 2) * (len(window.embeddings) + 1 + 4 * readers)
        return search + (7 * products + readers**3 if learning else products)

    def _linear_of_then(self, outputs: int) -> np.ndarray:
        """The delayed copy learns each sample once it is old enough. It catches up gradually."""
        lag, behind, size = int(self.lag), int(self.behind), int(self.window.size)
        if not lag:
            self.behind[...] = 0
            return self.linear
        if not behind:
            self.delayed[:] = self.linear
        for _ in range(min(2, behind - lag)):
            self._teach(self.delayed, max(0, size - behind), outputs)
            behind -= 1
        self.behind[...] = behind + 1
        return self.delayed

    def _teach(self, linear: np.ndarray, place: int, outputs: int) -> None:
        """One step of normalised gradient descent, on a sample of the window."""
        used = int(self.window.used)
        embedding = self.window.embeddings[:used, place]
        steps = self._linear_steps(self._applied(linear, embedding, outputs), place)
        length = max(float(self.length), float(np.add.reduce(embedding**2)) / 2, 1e-6)
        linear[: len(steps), :used] += steps[:, None] * (embedding / length)
        linear[: len(steps), -1] += steps / 10

    def _applied(self, linear: np.ndarray, embedding: np.ndarray, outputs: int) -> np.ndarray:
        """To the coordinates that are in use."""
        used = len(embedding)
        return np.einsum("ij,j->i", linear[:outputs, :used], embedding) + linear[:outputs, -1]

    def _newton_step(self, ascent: np.ndarray, curvature: np.ndarray) -> None:
        fading = (1 - DECAY) * RIDGE
        self.curvature *= DECAY
        self.curvature += curvature
        self.curvature.flat[:: len(ascent) + 1] += fading
        self.weights += np.linalg.solve(
            self.curvature, ascent - fading * (self.weights - self.start)
        )

    @abstractmethod
    def _readings(self, slow: Slow, linear: np.ndarray, search: Search, end: int) -> np.ndarray:
        """A row for each reader, which knows the window's samples before `end`."""

    @abstractmethod
    def _score(
        self, readings: np.ndarray, slow: Slow, label: int, amount: float, weight: float
    ) -> None: ...

    @abstractmethod
    def _at_votes(self, votes: np.ndarray, label: int, amount: float) -> np.ndarray:
        """For `Window.reweigh`, from the oldest samples' shares of the vote."""

    @abstractmethod
    def _linear_steps(self, outputs: np.ndarray, place: int) -> np.ndarray:
        """How far the linear reader's outputs for this sample should move."""

    def _amounts(self, slow: Slow, amount: float) -> tuple[float, float]:
        return 0, 0


def fading(decay: float, count: int) -> np.ndarray:
    """Weights for the newest samples, the oldest first."""
    return decay ** np.arange(count)[::-1]
