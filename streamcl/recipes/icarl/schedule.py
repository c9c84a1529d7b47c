"""Training against the network as the last segment left it, and herding exemplars with it."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from streamcl.budget.ledger import Bill, Work
from streamcl.core.state import Part
from streamcl.engine.byte_budget import ByteBudget, Reservation
from streamcl.engine.components import TrainContext
from streamcl.engine.interfaces import Teacher, one_hot
from streamcl.engine.model.copies import ModelCopy
from streamcl.engine.schedule import UpdateSchedule
from streamcl.engine.segments import Segments
from streamcl.memory.episodic import Batch
from streamcl.memory.store import Store
from streamcl.recipes.icarl.herding import Herded, herding_flops
from streamcl.recipes.settings import Settings
from streamcl.samples.labels import Label


def sigmoid_distillation(logits: Tensor, targets: Tensor, teacher: Tensor, old: Tensor) -> Tensor:
    """iCaRL's loss: each class is its own yes or no, and the teacher answers for `old` ones."""
    wanted = torch.where(old, teacher.sigmoid(), one_hot(targets, logits))
    return binary_cross_entropy_with_logits(logits, wanted, reduction="sum") / len(logits)


class Distillation(Teacher):
    #: Set by the schedule, once there is a network to copy.
    teacher: ModelCopy

    def __init__(self, segments: Segments) -> None:
        self.segments = segments

    @property
    def passes(self) -> int:
        return int(self.segments.closed > 0)

    def notes(self) -> dict[str, np.ndarray]:
        return {"old": ~self.segments.arriving}

    def loss(self, logits: Tensor, active: Tensor, batch: Batch, store: Store) -> Tensor:
        taught, teacher = logits.detach(), self.teacher.network
        if self.passes:  # Before the first boundary no class is old.
            with torch.no_grad():
                taught = teacher.head.padded(teacher.features(batch.fields, False), active)
        return sigmoid_distillation(logits, batch.targets, taught, batch.fields["old"])


class _Backlog(Part):
    arrays = ("owed_to_updates",)
    class_arrays = ("unherded",)

    def __init__(self) -> None:
        self.unherded = np.zeros(0, np.bool_)
        #: FLOPs that updates get before the next class is herded, so that they never starve.
        self.owed_to_updates = np.zeros((), np.int64)


class Herding(UpdateSchedule):
    def __init__(self, context: TrainContext, settings: Settings) -> None:
        super().__init__(context)
        loss, exemplars = context.parts.objective, context.parts.admission
        assert isinstance(loss, Distillation)
        assert isinstance(exemplars, Herded)
        self.segments, self.exemplars, self.backlog = loss.segments, exemplars, _Backlog()
        self.teacher = loss.teacher = self.train_step.add_copy("teacher")

    def tables(self) -> dict[str, Part]:
        return {"backlog": self.backlog}

    def on_sample(
        self, group: int, task: Label | None, byte_budget: ByteBudget, reservation: Reservation
    ) -> None:
        if self.segments.opens_with(group, task):
            self.teacher.copy_from_live()
            self.backlog.unherded[self.exemplars.unranked_classes(self.memory.store)] = True

    def due(self) -> Work:
        backlog, rows = self.backlog, self.trace.rows
        if backlog.owed_to_updates > 0 or not backlog.unherded.any():
            return Work(flops := self.flops_to_change(), partial(self._update, flops))
        label = int(backlog.unherded.argmax())
        slots = np.flatnonzero(self.memory.store.labels == label)
        batches = [slots[start : start + rows] for start in range(0, len(slots), rows)]
        flops = herding_flops(len(slots), self.trace.feature_width)
        flops += sum(self.trace.forward_flops_of(len(batch)) for batch in batches)
        flops += len(slots) * self.memory.store.decoding_flops
        return Work(flops, partial(self._herd, label, batches, flops))

    def _update(self, flops: int) -> Iterator[Bill]:
        yield from self.train_step.update()
        self.backlog.owed_to_updates[...] = max(0, int(self.backlog.owed_to_updates) - flops)

    @torch.no_grad()
    def _herd(self, label: int, batches: list[np.ndarray], flops: int) -> Iterator[Bill]:
        yield Bill({"herding": flops})
        store = self.memory.store
        if batches:
            features = [self.teacher.network.features(store.read(b), False) for b in batches]
            self.exemplars.rank(store, np.concatenate(batches), torch.cat(features))
        self.backlog.unherded[label] = False
        self.backlog.owed_to_updates[...] = flops
