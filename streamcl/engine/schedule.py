"""Schedules: what work is due, and the most that it can cost. The engine alone runs and bills."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from streamcl.budget.ledger import Work
from streamcl.core.state import Part, State
from streamcl.engine.kit import Rig
from streamcl.engine.lean import LeanPasses
from streamcl.engine.passes import Passes
from streamcl.engine.predict import Examined, Prediction
from streamcl.engine.watch.watcher import Watcher
from streamcl.memory.store import Store
from streamcl.samples.labels import Label, TaskIds

if TYPE_CHECKING:
    from streamcl.engine.space import Promise, Space


class Schedule(ABC):
    #: Saved credit is spent at no more than this many times the budget's rate.
    catch_up: ClassVar[int | None] = None
    #: Whether its own work gives the watcher its predictions.
    watches_itself: ClassVar[bool] = False
    #: Whether running statistics are handed to the network before each piece of its work.
    refreshes: ClassVar[bool] = True

    def __init__(self, rig: Rig) -> None:
        self.parts, self.weights, self.memory, self.rng = (
            rig.parts,
            rig.weights,
            rig.memory,
            rig.rng,
        )
        self.network, self.trace = rig.weights.network, rig.weights.network.trace
        self.target = rig.target
        self.watcher = Watcher(self, rig.spare_nbytes) if rig.parts.watching else None

    @abstractmethod
    def due(self) -> Work | None:
        """Asking changes nothing."""

    @abstractmethod
    def full_flops(self) -> int:
        """What a budget means by one update."""

    @abstractmethod
    def flops_to_change(self) -> int:
        """Predictions stay as they are until this much is saved up, or a class arrives."""

    def announce(  # noqa: B027
        self, group: int, task: Label | None, space: "Space", promise: "Promise"
    ) -> None:
        """Hear of a sample just before it is stored."""

    def tasks_with(self, tasks: TaskIds, arriving: Iterable[Label | None]) -> TaskIds:
        """The ids to promise, where they matter. It refuses one that could not be learned."""
        return tasks

    def check_room(self, promise: "Promise", space: "Space") -> None:  # noqa: B027
        """Refuse a promise that its own state would have no bytes for."""

    def prediction(self, task: Label | None) -> Prediction:
        return Prediction(self.weights, self.parts.readout, self.target, self.watcher)

    def examine(self, store: Store, slots: np.ndarray) -> Examined:
        batch = self.network.inputs.collated(store.read(slots))
        return self.prediction(None).examine(batch)

    def examining_flops(self, rows: int) -> int:
        """Texts are billed at the longest that they may be."""
        each = self.prediction_flops() - self.trace.forward_flops_of(1)
        return self.trace.forward_flops_of(rows) + rows * (each + self.memory.store.decoding_flops)

    def withdraw(self, slots: np.ndarray) -> None:  # noqa: B027
        """Take these stored samples out of what was learned, where that can be done."""

    def restore(self, slots: np.ndarray) -> None:  # noqa: B027
        """The reverse, under their present labels."""

    def withdrawal_flops(self, samples: int) -> int:
        """Of either."""
        return 0

    def start_over(self, classes: list[int]) -> None:  # noqa: B027
        """The rule behind these classes has changed."""

    def correcting(self, positions: np.ndarray) -> int:
        """Hear that these samples of the window will be changed. Returns the FLOPs that it took."""
        return 0

    def corrected(self) -> int:
        """Bring predictions up to date with a correction. Returns the FLOPs that it took."""
        return 0

    def prediction_flops(self) -> int:
        return self.trace.forward_flops_of(1) + 2 * self.network.head.weight.numel()

    def tables(self) -> dict[str, Part]:
        """Its own state, to be saved, grown and counted."""
        return {}

    def itemised(self, held: dict[str, int]) -> dict[str, int]:
        """The weights' bytes by item, with any more that it holds."""
        return held

    def reprice(self) -> None:  # noqa: B027
        """The head has grown."""

    def state_dict(self) -> State:
        """What does not fit `tables`. It is loaded before the weights."""
        return {}

    def load_state_dict(self, state: State) -> None:  # noqa: B027
        pass


class Updates(Schedule):
    """One update after another, for as long as there is credit."""

    def __init__(self, rig: Rig) -> None:
        super().__init__(rig)
        self.passes = LeanPasses(rig) if LeanPasses.suits(rig) else Passes(rig)
        if self.watcher and self.watcher.places_move:
            self.passes.watcher = self.watcher.familiarity

    def due(self) -> Work | None:
        return Work(self.flops_to_change(), self.passes.update)

    def full_flops(self) -> int:
        return self.passes.prices.typical()

    def flops_to_change(self) -> int:
        return self.passes.most_flops()

    def start_over(self, classes: list[int]) -> None:
        """The average would go on answering by the old rule."""
        if self.passes.average:
            self.passes.average.steps = 0

    def reprice(self) -> None:
        self.passes.reprice()
