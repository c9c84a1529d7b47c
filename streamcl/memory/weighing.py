"""The sums of the samples' weights. They take no bytes until a sample has one."""

from collections.abc import Sequence

import numpy as np

from streamcl.core.state import Part, State
from streamcl.rules.arrays import gathered
from streamcl.rules.weighing import WeighingState, count_weight, loss_weight, relative_weight

#: For a slot, and for a class.
SLOT_NBYTES, CLASS_NBYTES = 4, 16


class Weighing(Part):
    class_arrays = ("counts", "masses")

    def __init__(self) -> None:
        self.counts, self.masses = np.zeros(0), np.zeros(0)
        self.is_on = self.by_class = False

    def state(self) -> WeighingState:
        return gathered(WeighingState, self, groups=len(self.counts), by_class=int(self.by_class))

    def begin(self, counts: np.ndarray) -> None:
        """Each group has had so many samples, with a weight of 1."""
        self.counts, self.masses, self.is_on = counts.astype(float), counts.astype(float), True

    def observe(self, group: int, weight: float) -> float:
        """As `count_weight`."""
        return count_weight(self.state(), group, weight) if self.is_on else 0

    def withdraw(self, groups: np.ndarray, weights: np.ndarray) -> None:
        for table, amounts in ((self.counts, 1), (self.masses, weights)) * self.is_on:
            np.subtract.at(table, groups, amounts)
            table.clip(0, out=table)

    def relative(self, weights: np.ndarray | float) -> np.ndarray | float:
        return weights * relative_weight(self.state(), 1.0) if self.is_on else weights

    def in_loss(self, groups: Sequence[int], weights: np.ndarray) -> np.ndarray:
        state = self.state()
        factors = {group: loss_weight(state, group, 1.0) for group in set(groups)}
        return weights * [factors[group] for group in groups]

    def rows(self, name: str, class_rows: int) -> int:
        return class_rows * self.is_on

    def nbytes(self, class_rows: int) -> int:
        """The byte budget counts them, since it must know them before they exist."""
        return 0

    def drop_class(self, index: int, into: int | None) -> None:
        if into is not None and self.is_on:
            self.counts[into] += self.counts[index]
            self.masses[into] += self.masses[index]
        super().drop_class(index, into)

    def load_state_dict(self, state: State) -> None:
        self.counts, self.masses = (state[name].numpy().copy() for name in self.class_arrays)
        self.is_on = bool(len(self.counts))
