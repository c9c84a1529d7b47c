"""Stacking: the answer is a weighted sum of the network's and the quick readers'.

The weights take an online Newton step (Hazan, Agarwal and Kale, 2007) on each sample's loss. That
step scores the quick readers as they stood one horizon earlier, when the sample was asked about.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, ClassVar, NamedTuple

import numpy as np

from streamcl.core.jit import compiled
from streamcl.core.state import Part
from streamcl.engine.recent.window import Window
from streamcl.rules.arrays import Spare, gathered
from streamcl.rules.columns import ScaleState
from streamcl.rules.mixture import RIDGE, LinearState, MixtureState, readers_flops, teach
from streamcl.rules.window import Search, WindowState, search
from streamcl.samples.keys import key_hash
from streamcl.samples.target_kind import TargetKind

#: A correction teaches the linear reader again, from this many of the newest samples.
RETAUGHT = 256
#: What both kinds of rule work on.
Searched = tuple[MixtureState, LinearState, WindowState, Search]
_NO_SCALE = ScaleState(*np.zeros((3, 1)), *np.zeros((2, 1), np.int64), *np.zeros((5, 1)))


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
    #: The weights of the recent averages, one after another.
    fadings: ClassVar[np.ndarray]
    #: The linear reader's weights and then its bias: now, and as they stood `behind` samples ago.
    linear: np.ndarray
    delayed: np.ndarray
    #: Where it notes how its answers fared. The monitor owns it.
    evidence: Any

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

    def start_afresh(self) -> None:
        """The embeddings are those of another encoder from now on."""
        self.window.keep(np.zeros(int(self.window.size), np.bool_))
        self.window.metric[:], self.linear[:], self.delayed[:], self.behind[...] = 0, 0, 0, 0

    @abstractmethod
    def answer(self, slow: Slow) -> np.ndarray:
        """The probabilities, or the one number."""

    def observe(
        self, slow: Slow, label: int, amount: float, key: bytes, weight: float = 1.0
    ) -> None:
        """Take a sample that the network has yet to learn."""
        if np.isfinite(np.add.reduce(slow.outputs) + np.add.reduce(slow.embedding)):
            self._observe(slow, label, amount, key_hash(key), weight)

    def states(self, outputs: int, spare: Spare = np.empty) -> Searched:
        window, readers, scale = self.window, len(self.start), self.target.scale_state()
        mixture = gathered(
            MixtureState,
            self,
            readers=readers,
            readings=spare(readers * outputs, np.float64),
            read_up_to=spare(1, np.int64),
            system=spare(readers * (readers + 1), np.float64),
            votes=spare(3 * len(window.labels), np.float64),
        )
        linear = gathered(
            LinearState,
            self,
            values=self.linear.size,
            outputs=len(self.linear) if scale else outputs,
            is_amount=int(bool(scale)),
            scale=scale or _NO_SCALE,
            x=spare(len(window.order), np.float32),
            steps=spare(len(self.linear), np.float64),
        )
        return mixture, linear, window.state(), window.room_to_search(spare)

    def correct(
        self, keys: Collection[bytes], label: int | None, amount: float, outputs: int
    ) -> tuple[int, int]:
        """Relabel or else remove these samples. Returns how many they are, and the FLOPs."""
        window = self.window
        if not (found := window.with_keys(keys)).any():
            return 0, 0
        if label is None:
            window.keep(~found)
        else:
            window.labels[: window.size][found] = label
            window.amounts[0, : window.size][found] = amount
        self.linear[:], self.delayed[:], self.behind[...] = 0, 0, 0
        places = range(max(0, int(window.size) - RETAUGHT), int(window.size))
        _, linear, state, _ = self.states(outputs)
        for place in places:
            compiled(teach)(linear, state, linear.linear, place)
        return int(found.sum()), 4 * len(places) * outputs * (int(window.used) + 1)

    def flops(self, outputs: int, learning: bool = True) -> int:
        """Of one `observe` or one `answer`, at the most."""
        window = self.window
        sizes = int(window.size), int(window.used), len(window.order)
        return readers_flops(*sizes, outputs, len(self.start), learning)

    def _searched(self, slow: Slow) -> Searched:
        states = mixture, _, window, found = self.states(len(slow.outputs))
        mixture.read_up_to[0] = 0
        compiled(search)(window, slow.embedding, found)
        return states

    @abstractmethod
    def _observe(self, slow: Slow, label: int, amount: float, key: int, weight: float) -> None: ...
