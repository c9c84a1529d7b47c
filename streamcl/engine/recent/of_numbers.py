"""The state of the quick readers of numbers."""

import numpy as np

from streamcl.core.jit import compiled
from streamcl.engine.evidence import Errors
from streamcl.engine.recent.mixture import Mixture, Slow
from streamcl.engine.recent.window import Window
from streamcl.rules.arrays import flat
from streamcl.rules.of_numbers import FADINGS, answer_number, observe_number
from streamcl.samples.target_kind import TargetKind


class NumberMixture(Mixture):
    arrays = (*Mixture.arrays, "linear", "delayed", "noise")
    start, fadings = np.zeros(2 * len(FADINGS) + 6), np.concatenate(FADINGS)

    def __init__(self, window: Window, target: TargetKind, evens: bool) -> None:
        super().__init__(window, target, evens)
        # One row learns the targets, and the other the network's errors.
        shape = 2, len(window.embeddings) + 1
        self.linear, self.delayed = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        #: The answers' mean squared error.
        self.noise, self.evidence = np.ones(()), Errors()

    def answer(self, slow: Slow) -> np.ndarray:
        return np.array([compiled(answer_number)(*self._searched(slow), slow.outputs[0])])

    def _observe(self, slow: Slow, label: int, amount: float, key: int, weight: float) -> None:
        sample = float(slow.outputs[0]), amount, key, weight
        own = flat(self.noise), self.evidence.state()
        compiled(observe_number)(*self._searched(slow), slow.embedding, *own, sample)
