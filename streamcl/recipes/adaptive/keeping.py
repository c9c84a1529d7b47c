"""The kernel head with its inputs kept, so that another encoder can take over."""

import logging
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from streamcl.budget.ledger import Bill
from streamcl.core.devices import upload
from streamcl.core.state import Counters, Part
from streamcl.engine.byte_budget import ByteBudget, Reservation
from streamcl.engine.components import TrainContext
from streamcl.engine.predictor import Predictor
from streamcl.engine.schedule import Standing
from streamcl.memory.episodic import Notes
from streamcl.memory.store import SOURCE, Values
from streamcl.networks.tokens import PADDING
from streamcl.recipes.adaptive.memory import FROZEN_FLOPS, NBYTES, InputMemory
from streamcl.recipes.kernel.local import EMBEDDED, UNREAD, held_points
from streamcl.recipes.kernel.points import PointPredictor, encoded
from streamcl.recipes.kernel.schedule import SAMPLES_PER_UPDATE, KernelSchedule
from streamcl.samples.kind import INPUTS, Encoded, Fields, KeptKind
from streamcl.samples.labels import Label

#: So many labels' names are read with one arrival, at the most.
NAMES_AT_ONCE = 8
#: Whether a budget goes unused is judged after this many samples.
MIN_JUDGED = 200
_ROWS_AT_ONCE = 32

log = logging.getLogger("streamcl")


class KeepingSchedule(KernelSchedule):
    memory: InputMemory

    def __init__(self, context: TrainContext) -> None:
        super().__init__(context)
        assert isinstance(self.network.inputs, KeptKind)
        self.inputs, self.spare_nbytes = self.network.inputs, context.spare_nbytes
        #: Beside the head's own: the names read since the last arrival, whether the log has told
        #: of an unused budget, and whether credit is being saved for another backbone.
        self.progress = Counters(*self.progress.arrays, "names", "has_told", "is_saving")
        #: The recent texts, those in other languages than English, and when to try a switch again.
        self.languages = Counters("texts", "foreign", "retry_at")
        self._reserved, self._arriving = Reservation(), 0
        #: The encoder's passes that the usual budget brings with each sample.
        self.passes = 1 + self.fit.reads_names

    def full_flops(self) -> int:
        """By the newest sample's own length."""
        recent, flops = self.memory.recent, self.trace.forward_flops_of(1)
        if recent.size:
            flops = recent.columns[FROZEN_FLOPS][(recent.arrivals - 1) % self.memory.window]
        return self._update_flops(int(flops))

    def flops_to_change(self) -> int:
        return 0

    def on_sample(
        self, group: int, task: Label | None, byte_budget: ByteBudget, reservation: Reservation
    ) -> None:
        self._reserved, self._arriving, self.progress.names[...] = reservation, group, 0
        if self.standing().is_idle and not self.progress.has_told:
            self.progress.has_told[...] = 1
            log.warning("streamcl leaves most of its budget unused, since more would not pay.")

    def notes(self, sample: Encoded, values: Values) -> Notes:
        packed = self.inputs.packed(sample)
        kept = self.memory.with_room(packed, self.byte_budget, self._reserved, self.spare_nbytes)
        return {**kept, **self._prices(values[INPUTS])}

    def standing(self) -> Standing:
        ledger = self.byte_budget.ledger
        is_idle = ledger.samples >= MIN_JUDGED and 2 * ledger.credit > ledger.allowance
        return Standing(False, is_idle, None)

    def predictor(self, task: Label | None) -> Predictor:
        predictor = super().predictor(task)
        assert isinstance(predictor, PointPredictor)
        predictor.may_change = True
        return predictor

    def tables(self) -> dict[str, Part]:
        return super().tables() | {"pool": self.memory.pool, "languages": self.languages}

    def encoding_flops(self) -> int:
        """The most that `encode_again` costs, once `reread` has priced the samples."""
        return sum(map(self._batch_flops, self._batches())) + self.refitting_flops()

    def refitting_flops(self) -> int:
        """Of the head, on another encoder's points."""
        return self.store.size * self.trend.add_flops() + self.trend.solve_flops()

    def reread(self) -> None:
        """The state was loaded from a learner with another tokenizer."""
        store, recent = self.store, self.memory.recent
        self.memory.remove(*(np.flatnonzero(s.column(NBYTES) == 0) for s in (store, recent)))
        for table in (store, recent):
            for slot, packed in enumerate(table.column(SOURCE)):
                ids = self.inputs.batch_of([packed])
                for name, flops in self._prices(ids[0]).items():
                    table.columns[name][slot] = flops
                if table is recent:
                    held = recent.fields[INPUTS][slot, : self.points.cut].fill_(PADDING)
                    held[: ids.shape[1]].copy_(upload(ids[0], recent.device))

    @torch.no_grad()
    def encode_again(self) -> Iterator[Bill]:
        points = torch.empty_like(self._encoded_part())
        for slots in self._batches():
            yield Bill({"forward": self._batch_flops(slots)})
            batch = upload(self.inputs.batch_of(self.store.column(SOURCE)[slots]), points.device)
            points.index_copy_(0, upload(slots, points.device), encoded(self.network, batch))
        yield from self._answer_by(points)

    def _batches(self) -> list[np.ndarray]:
        order = self.store.column(FROZEN_FLOPS).argsort(kind="stable")
        return [order[at : at + _ROWS_AT_ONCE] for at in range(0, len(order), _ROWS_AT_ONCE)]

    def _batch_flops(self, slots: np.ndarray) -> int:
        return self.inputs.flops(self.trace, self.inputs.batch_of(self.store.column(SOURCE)[slots]))

    def _encoded_part(self) -> Tensor:
        return held_points(self.store)[:, : self.points.frozen_width]

    @torch.no_grad()
    def _answer_by(self, points: Tensor, keeps_names: bool = False) -> Iterator[Bill]:
        """Another encoder has given the stored samples these."""
        yield Bill({"statistics": self.store.size * self.trend.add_flops()})
        self._encoded_part().copy_(points)
        held = held_points(self.store)
        held[:, -1].copy_(held[:, :-1].square().sum(1))
        if not keeps_names:
            self.fit.naming[self.fit.naming == EMBEDDED] = UNREAD
            self.fit.names.zero_()
        if self.mixture:
            self.mixture.start_afresh()
        self.points.forget_last()
        self._sum_again()
        yield from self._solve()

    def _prices(self, values: np.ndarray) -> Notes:
        return {FROZEN_FLOPS: self.inputs.flops(self.trace, values[None])}

    def _update_flops(self, pass_flops: int) -> int:
        return SAMPLES_PER_UPDATE * (self.passes * pass_flops + self._head_flops())

    def _pass_flops(self, position: int, sample: Fields) -> int:
        return self._most_pass_flops(position)

    def _most_pass_flops(self, position: int) -> int:
        return int(self.memory.recent.columns[FROZEN_FLOPS][position])

    def _take_out(self, position: int) -> None:
        self._sum_again()  # A change of encoder may have left it out already.

    def _unread_names(self) -> np.ndarray:
        return super()._unread_names()[: NAMES_AT_ONCE - self.progress.names]

    def _read_name(self, index: int, ids: np.ndarray | None, flops: int) -> Iterator[Bill]:
        self.progress.names += ids is not None
        return super()._read_name(index, ids, flops)
