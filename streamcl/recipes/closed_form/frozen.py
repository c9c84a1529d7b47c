"""What schedules on a frozen backbone share: samples wait in a window, and are embedded once."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
import torch

from streamcl.budget.ledger import Bill, total_of
from streamcl.engine.interfaces import Unlearner
from streamcl.engine.predictor import Examined
from streamcl.engine.schedule import Schedule
from streamcl.memory.episodic import NOT_STORED

#: Samples wait here for credit. One that is still waiting after this many more is skipped.
WAITING_SLOTS = 16
#: A solve goes before waiting samples once embedding has cost this many times its price.
EMBEDDING_PER_SOLVE = 9


class FrozenSchedule(Schedule, Unlearner, ABC):
    refreshes, embeds = False, True

    def withdraw(self, slots: np.ndarray) -> None:
        self._count_in(slots, -1)

    def restore(self, slots: np.ndarray) -> None:
        self._count_in(slots, 1)

    @torch.no_grad()
    def correcting(self, positions: np.ndarray) -> int:
        """One that was learned and is not in the store is embedded again, and waits once more."""
        recent = self.memory.recent
        unstored = recent.column("learned") & (recent.column("stored_at") == NOT_STORED)
        for position in (again := positions[unstored[positions]]):
            self._take_out(position)
            recent.column("learned")[position] = False
        return len(again) * self._sample_flops()

    def corrected(self) -> int:
        return total_of(self._solve())

    def _waiting(self) -> np.ndarray:
        return np.flatnonzero(~self.memory.recent.column("learned"))

    def _rarest(self, waiting: np.ndarray, counts: np.ndarray) -> int:
        """Rare classes go first, so a short budget cannot fall into step with the labels."""
        return int(waiting[counts[self.memory.recent.labels[waiting]].argmin()])

    def _show(self, examined: Examined, position: int, counts: np.ndarray) -> None:
        """A prediction from before its sample was learned. `counts` are of those that were."""
        recent, places = self.memory.recent, np.array([position])
        label = int(recent.labels[position])
        if self.mixture:
            (slow,) = self.predictor(None).each(examined)
            amount = 0 if examined.values is None else examined.values.item()
            weight = float(self.memory.weighing.relative(recent.weights(places).item()))
            self.mixture.observe(slow, label, amount, self.memory.key_of(recent, position), weight)
        if self.monitor:
            self.monitor.observe(examined, recent, places, bool(counts[label]))

    @abstractmethod
    def _count_in(self, slots: np.ndarray, sign: int) -> None:
        """Add these stored samples to the sums or, with -1, take them out."""

    @abstractmethod
    def _take_out(self, position: int) -> None:
        """From the sums, a sample of the window."""

    @abstractmethod
    def _sample_flops(self) -> int:
        """The most that learning one sample can cost."""

    @abstractmethod
    def _solve(self) -> Iterator[Bill]: ...
