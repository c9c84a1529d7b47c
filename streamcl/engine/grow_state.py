"""The bytes of a learner whose network grows: when a task may end, and what the next may add."""

import math
from collections.abc import Sequence

import numpy as np

from streamcl.core.images import Shape
from streamcl.core.labels import Label
from streamcl.engine.grow import Grower
from streamcl.engine.predict import Prediction
from streamcl.engine.routing import RoutedPrediction
from streamcl.engine.state import Demand, LearnerState
from streamcl.growth.plan import Room

#: Of the free bytes: the most for a task's buffer and then for its candidates. Classes need some.
BUFFER_SHARE, CANDIDATE_SHARE = 0.5, 0.9


class GrowingState(LearnerState):
    engine: Grower
    #: What the samples in hand will have asked for by the last of them.
    _promised: Demand

    def admit(
        self, images: Sequence[np.ndarray], labels: Sequence[Label], task: Label | None
    ) -> None:
        super().admit(images, labels, task)
        engine = self.engine
        self._promised = self.demand([Shape(*pixels.shape) for pixels in images], labels)
        if not self._changes_id(task):
            return
        if task is not None and any(done.id == task for done in engine.finished):
            raise ValueError(
                f"task {task!r} is finished, and artihippo never changes a finished task; "
                "give these samples a new task id"
            )
        self.ledger.require(self._least_once_closed(), f"{len(engine.finished) + 2} tasks")

    def prediction(self, task: Label | None) -> Prediction:
        return RoutedPrediction(self.engine, task)

    def _announce(self, label: int, task: Label | None) -> None:
        engine, ledger = self.engine, self.ledger
        # With no id to follow, a segment goes on if it has learned nothing, or at the cap.
        boundary = engine.segments.opens_with(label, task) and engine.open.counts.any()
        if self._changes_id(task) or (boundary and ledger.fits(self._least_once_closed())):
            engine.close()
            self._make_room(self.demand())
        if engine.is_buffered:
            engine.begin(float(ledger.rate(engine.full_flops())), self._room(), self.rng)
            ledger.hold(self.held())
        super()._announce(label, task)

    def _changes_id(self, task: Label | None) -> bool:
        return bool(self.engine.open.samples) and task != self.engine.task_id

    def _least_once_closed(self) -> dict[str, int]:
        least = self.least_nbytes(self._promised)
        least["adapters"] += self.engine.open.record_nbytes(self.engine.task_id)
        return least

    def _room(self) -> Room:
        ledger, engine = self.ledger, self.engine
        per_weight = 4 if "optimizer" in ledger.budget.exempt else 12
        if ledger.byte_cap is None:
            return Room(math.inf, per_weight)
        held = ledger.counted(self.nbytes_by_item(self._promised, self.store.capacity))
        free = ledger.byte_cap - held - engine.open.record_nbytes(engine.task_id)
        return Room(CANDIDATE_SHARE * free, per_weight)

    def _outgrown(self) -> bool:
        return False

    def _affordable_slots(self, demand: Demand) -> int:
        """The buffer is sized as a task starts, and after that only gives way."""
        least, most = self.least_slots, self.engine.rules.buffer
        if self.ledger.byte_cap is None:
            return most
        affordable = super()._affordable_slots(demand)
        if self.store.size:
            return min(self.store.capacity, affordable)
        return min(most, least + int(BUFFER_SHARE * (affordable - least)))
