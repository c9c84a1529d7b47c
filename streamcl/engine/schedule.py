"""Schedules: what work is due, and the most that it can cost. The engine alone runs and bills."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

import numpy as np

from streamcl.budget.ledger import Work
from streamcl.core.state import Part, State
from streamcl.engine.byte_budget import ByteBudget, Reservation
from streamcl.engine.components import TrainContext
from streamcl.engine.interfaces import Unlearner
from streamcl.engine.monitor.prequential import PrequentialMonitor
from streamcl.engine.predictor import Predictor, StorePredictor
from streamcl.engine.prior import ClassPrior
from streamcl.engine.recent.mixture import Mixture
from streamcl.engine.step.train_step import TrainStep
from streamcl.engine.survey import Survey
from streamcl.memory.episodic import Notes
from streamcl.memory.store import Values
from streamcl.samples.kind import Encoded
from streamcl.samples.labels import Label, TaskIds


class Standing(NamedTuple):
    is_adapted: bool
    #: Whether most of the FLOPs that were allowed so far have gone unused.
    is_idle: bool
    #: Within how many samples every adapter that trained on a forgotten one is gone, or None.
    owed_within: int | None

    @property
    def encoder(self) -> str:
        return "adapted" if self.is_adapted else "frozen"

    def __str__(self) -> str:
        idle = ", with most of its budget unused" * self.is_idle
        return self.encoder + idle + ", and forgetting is owed" * (self.owed_within is not None)


class Schedule(ABC):
    #: Saved credit is spent at no more than this many times the budget's rate.
    catch_up: ClassVar[int | None] = None
    #: Whether running statistics are handed to the network before each piece of its work.
    refreshes: ClassVar[bool] = True
    #: Whether its own work embeds each sample, and then shows it to the quick readers.
    embeds: ClassVar[bool] = False
    #: Whether a prediction on a sample spares the pass that learning it would take.
    reuses_predictions: ClassVar[bool] = False
    #: The engine sets it, once that has the schedule's tables.
    byte_budget: ByteBudget

    def __init__(
        self,
        context: TrainContext,
        stored: StorePredictor | None = None,
        unlearner: Unlearner | None = None,
    ) -> None:
        self.parts, self.weights, self.memory = context.parts, context.weights, context.memory
        self.network, self.trace = context.weights.network, context.weights.network.trace
        self.target, self.rng = context.target, context.rng
        self.stored, self.unlearner = stored or StorePredictor(context), unlearner or Unlearner()
        self.prior = ClassPrior(self.memory.weighing) if context.prior == "stream" else None
        #: The quick readers, which the engine adds for a horizon.
        self.mixture: Mixture | None = None
        self.survey: Survey | None = None
        self.monitor = (
            PrequentialMonitor(context, self.stored, self.unlearner, self.prior)
            if context.parts.monitoring
            else None
        )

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
        self, group: int, task: Label | None, byte_budget: ByteBudget, reservation: Reservation
    ) -> None:
        """Hear of a sample just before it is stored."""

    @property
    def foresees(self) -> bool:
        """Whether `foresee` would save time now."""
        return False

    def foresee(self, inputs: list[np.ndarray]) -> None:  # noqa: B027
        """These have been read, and are about to be learned. No result depends on it."""

    def notes(self, sample: Encoded, values: Values) -> Notes:
        """For the columns of a sample that is about to be stored, with these `values`."""
        return {}

    def standing(self) -> Standing | None:
        """For a schedule that may change its encoder."""
        return None

    def predictor(self, task: Label | None) -> Predictor:
        scale = float(self.monitor.calibration.factor) if self.monitor else 1.0
        offsets = self.prior.offsets if self.prior else None
        return Predictor(
            self.weights, self.parts.readout, self.target, scale, offsets, self.mixture
        )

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

    def loaded(self) -> None:  # noqa: B027
        """The weights and the tables have been loaded too."""


class TaskIncremental(ABC):
    """A schedule that ends a task with each new id, and so may have to refuse one."""

    @abstractmethod
    def tasks_with(self, tasks: TaskIds, arriving: Iterable[Label | None]) -> TaskIds:
        """The ids to reserve, after `tasks`. It refuses one that could not be learned."""

    @abstractmethod
    def check_room(self, reservation: Reservation, byte_budget: ByteBudget) -> None:
        """Refuse a reservation whose tasks there would be no bytes for."""


class UpdateSchedule(Schedule):
    """One update after another, for as long as there is credit."""

    def __init__(self, context: TrainContext) -> None:
        super().__init__(context)
        moving = self.monitor.novelty if self.monitor and self.monitor.embeddings_move else None
        self.train_step = TrainStep(context, moving)
        if (
            type(self) is UpdateSchedule
            and self.network.inputs.is_surveyed
            and self.memory.admission
        ):
            self.survey = Survey(context, self.stored)

    def due(self) -> Work | None:
        return Work(self.flops_to_change(), self.train_step.update)

    def full_flops(self) -> int:
        return self.train_step.prices.typical()

    def flops_to_change(self) -> int:
        return self.train_step.max_flops()

    def reprice(self) -> None:
        self.train_step.reprice()
