"""Schedules: what work is due, and the most that it can cost. The engine alone runs and bills."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

from streamcl.budget.ledger import Work
from streamcl.core.state import Part, State
from streamcl.engine.kit import Rig
from streamcl.engine.lean import LeanPasses
from streamcl.engine.passes import Passes
from streamcl.engine.predict import Prediction, StorePredictor
from streamcl.engine.roles import Unlearner
from streamcl.engine.space import Promise, Space
from streamcl.engine.watch.watcher import Watcher
from streamcl.samples.labels import Label, TaskIds


class Schedule(ABC):
    #: Saved credit is spent at no more than this many times the budget's rate.
    catch_up: ClassVar[int | None] = None
    #: Whether running statistics are handed to the network before each piece of its work.
    refreshes: ClassVar[bool] = True

    def __init__(
        self, rig: Rig, stored: StorePredictor | None = None, unlearner: Unlearner | None = None
    ) -> None:
        self.parts, self.weights, self.memory = rig.parts, rig.weights, rig.memory
        self.network, self.trace = rig.weights.network, rig.weights.network.trace
        self.target, self.rng = rig.target, rig.rng
        self.stored, self.unlearner = stored or StorePredictor(rig), unlearner or Unlearner()
        self.watcher = Watcher(rig, self.stored, self.unlearner) if rig.parts.monitoring else None

    @abstractmethod
    def due(self) -> Work | None:
        """Asking changes nothing."""

    @abstractmethod
    def full_flops(self) -> int:
        """What a budget means by one update."""

    @abstractmethod
    def flops_to_change(self) -> int:
        """Predictions stay as they are until this much is saved up, or a class arrives."""

    def on_sample(  # noqa: B027
        self, group: int, task: Label | None, space: Space, promise: Promise
    ) -> None:
        """Hear of a sample just before it is stored."""

    def prediction(self, task: Label | None) -> Prediction:
        scale = float(self.watcher.calibration.factor) if self.watcher else 1.0
        return Prediction(self.weights, self.parts.readout, self.target, scale)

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


class TaskIncremental(ABC):
    """A schedule that ends a task with each new id, and so may have to refuse one."""

    @abstractmethod
    def tasks_with(self, tasks: TaskIds, arriving: Iterable[Label | None]) -> TaskIds:
        """The ids to promise, after `tasks`. It refuses one that could not be learned."""

    @abstractmethod
    def check_room(self, promise: Promise, space: Space) -> None:
        """Refuse a promise whose tasks there would be no bytes for."""


class Updates(Schedule):
    """One update after another, for as long as there is credit."""

    def __init__(self, rig: Rig) -> None:
        super().__init__(rig)
        moving = self.watcher.familiarity if self.watcher and self.watcher.places_move else None
        self.passes = LeanPasses(rig) if LeanPasses.suits(rig) else Passes(rig, moving)

    def due(self) -> Work | None:
        return Work(self.flops_to_change(), self.passes.update)

    def full_flops(self) -> int:
        return self.passes.prices.typical()

    def flops_to_change(self) -> int:
        return self.passes.most_flops()

    def reprice(self) -> None:
        self.passes.reprice()
