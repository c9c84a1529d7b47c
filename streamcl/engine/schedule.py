"""Schedules: what work is due, and the most that it can cost. The engine alone runs and bills."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from streamcl.budget.ledger import Bill
from streamcl.core.state import Part, State
from streamcl.engine.kit import Rig
from streamcl.engine.passes import Passes
from streamcl.engine.predict import Prediction
from streamcl.samples.labels import Label, TaskIds

if TYPE_CHECKING:
    from streamcl.engine.space import Promise, Space


class Work(NamedTuple):
    #: It starts only when this much is saved up.
    most_flops: int
    #: Yields each bill before it does what the bill is for.
    run: Callable[[], Iterator[Bill]]


class Schedule(ABC):
    #: Saved credit is spent at no more than this many times the budget's rate.
    catch_up: ClassVar[int | None] = None

    def __init__(self, rig: Rig) -> None:
        self.parts, self.weights, self.memory, self.rng = (
            rig.parts,
            rig.weights,
            rig.memory,
            rig.rng,
        )
        self.network, self.trace = rig.weights.network, rig.weights.network.trace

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
        return Prediction(self.weights, self.parts.readout)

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
        self.passes = Passes(rig)

    def due(self) -> Work | None:
        return Work(self.flops_to_change(), self.passes.update)

    def full_flops(self) -> int:
        return self.passes.prices.typical()

    def flops_to_change(self) -> int:
        return self.passes.most_flops()

    def reprice(self) -> None:
        self.passes.reprice()
