"""The state of the quick readers of classes."""

import numpy as np

from streamcl.core.jit import compiled
from streamcl.engine.biases import Biases
from streamcl.engine.evidence import Chances
from streamcl.engine.recent.mixture import Mixture, Slow
from streamcl.engine.recent.window import Window
from streamcl.rules.arrays import Array, Spare, gathered
from streamcl.rules.mixture import RIDGE
from streamcl.rules.of_classes import (
    BANKS,
    FADINGS,
    NEAREST,
    ClassState,
    answer_class,
    observe_class,
)
from streamcl.samples.target_kind import TargetKind

#: The nearest samples' first weight, since a young network knows less than they do.
FIRST_NEAREST = 1
#: With less of a lead, the weights owe too much to a burst of errors to outlast it.
PROVEN_LEAD = 80


class ClassMixture(Mixture, Biases):
    arrays = (*Mixture.arrays, *Biases.arrays, "returns", "served", "lead")
    class_arrays = (*Biases.class_arrays, "linear", "delayed", "has_come")
    start = np.array([1.0, 1, 0, 0, 0, 0, 0, 0, 0, 0])
    fadings = np.concatenate(FADINGS)
    #: The prior's biases and the weights both answer a passing error, so these take up what lasts.
    caution = 100.0

    def __init__(self, window: Window, target: TargetKind, evens: bool) -> None:
        Mixture.__init__(self, window, target, evens)
        Biases.__init__(self)
        self.evidence = Chances()
        shape = 0, len(window.embeddings) + 1
        self.linear, self.delayed = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        self.has_come, self.returns = np.zeros(0, np.bool_), np.zeros((), np.int64)
        self.weights[NEAREST] = FIRST_NEAREST
        #: The weights that answer, and their recent lead in log likelihood over the network.
        self.served, self.lead = self.weights.copy(), np.zeros(())

    def restart(self) -> None:
        if self.lead < PROVEN_LEAD:
            self.weights[:], self.served[:] = self.start, self.start
            self.curvature[:], self.biases[:] = RIDGE * np.eye(len(self.start)), 0

    def class_state(self, classes: int, spare: Spare, **said: Array) -> ClassState:
        """`said` has the network's outputs, their factor and the prior's offsets."""
        chances, banks = spare(classes, np.float64), spare(3 * BANKS * classes, np.float64)
        own = {"classes": classes, "evens": int(self.evens), "bias": self.bias_state(spare)}
        own["evidence"] = self.evidence.state(0, spare)
        return gathered(ClassState, self, chances=chances, banks=banks, **own, **said)

    def answer(self, slow: Slow) -> np.ndarray:
        chances = np.empty(len(slow.outputs))
        compiled(answer_class)(self._asked(slow), *self._searched(slow), chances)
        return chances

    def _observe(self, slow: Slow, label: int, amount: float, key: int, weight: float) -> None:
        compiled(observe_class)(
            self._asked(slow), *self._searched(slow), slow.embedding, (label, key, weight)
        )

    def _asked(self, slow: Slow) -> ClassState:
        classes, factor = len(slow.outputs), np.array([slow.scale], np.float64)
        offsets = np.zeros(classes) if slow.offsets is None else slow.offsets
        return self.class_state(
            classes, np.empty, outputs=slow.outputs, factor=factor, offsets=offsets
        )
