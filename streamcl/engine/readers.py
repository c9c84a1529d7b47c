"""Giving a learner quick readers for a horizon, as far as its budget allows."""

from dataclasses import replace

from streamcl.engine.byte_budget import ByteBudget, Reservation
from streamcl.engine.components import TrainContext
from streamcl.engine.recent.of_classes import ClassMixture
from streamcl.engine.recent.of_numbers import NumberMixture
from streamcl.engine.recent.window import ROW_NBYTES, Window
from streamcl.engine.schedule import Schedule
from streamcl.rules.mixture import SEARCH_FLOPS
from streamcl.samples.kind import INPUTS, Encoded

MIN_ROWS, MAX_ROWS, MAX_VALUES = 16, 2048, 2**19
#: The most of the spare bytes, and of a sample's FLOPs, that the window and its search may take.
BYTE_SHARE, SEARCH_SHARE = 1 / 8, 1 / 8
#: The most of a sample's FLOPs that the network's pass on it may take, and that with the readers'.
PASS_SHARE, FLOP_SHARE = 1 / 2, 3 / 4


class QuickReaders:
    def __init__(self, context: TrainContext, schedule: Schedule, byte_budget: ByteBudget) -> None:
        self.context, self.schedule, self.byte_budget = context, schedule, byte_budget
        self.network, self.inputs = schedule.network, schedule.network.inputs
        self.flops_per_sample = byte_budget.ledger.budget.flops_per_sample
        of_inputs = self.inputs.observes and not schedule.embeds
        self.width = self.inputs.shape.height if of_inputs else self.network.trace.feature_width

    @property
    def are_cheap(self) -> bool:
        """Whether they need no pass of a large backbone that is not made already."""
        return bool(self.schedule.mixture or self.schedule.embeds or self.inputs.has_cheap_passes)

    def set_horizon(self, horizon: int, reserved: Reservation | None = None) -> None:
        byte_budget = self.byte_budget
        if not self.schedule.mixture and (rows := self._affordable_rows()):
            self.set_rows(rows)
            needed = byte_budget.footprint(reserved)
            shape = needed.slot_shape.covering(self.inputs.shape)
            needed = replace(needed, classes=max(1, needed.classes), slot_shape=shape)
            if not byte_budget.ledger.fits(byte_budget.min_nbytes(needed)):
                self.set_rows(0)
            elif byte_budget.labels:
                byte_budget.make_room(byte_budget.footprint())
        if self.schedule.mixture:
            self.schedule.mixture.set_horizon(horizon)

    def set_rows(self, rows: int) -> None:
        """Start afresh with a window of this length or, with 0, with no quick readers."""
        schedule, tables, target = self.schedule, self.byte_budget.tables, self.context.target
        schedule.mixture = None
        for name in ("mixture", "window"):
            tables.pop(name, None)
        if rows:
            kind = NumberMixture if target.scale_state() else ClassMixture
            mixture = kind(Window(rows, self.width), target, self.context.prior == "even")
            mixture.grow(len(self.network.head.weight))
            tables |= {"mixture": mixture, "window": mixture.window}
            schedule.mixture = mixture
            if schedule.monitor:
                mixture.evidence = schedule.monitor.evidence
        if schedule.monitor:
            schedule.monitor.gives_evidence = not rows
        if schedule.monitor and schedule.monitor.drift:
            schedule.monitor.drift.mixture = schedule.mixture

    def arrival_flops(self, committed: int) -> int:
        """0 where `observe` is not called. They are given up if classes outgrow the budget."""
        if not (mixture := self.schedule.mixture) or self.schedule.embeds:
            return 0
        flops = self.schedule.stored.flops(1) + mixture.flops(self.network.head.classes)
        if self.flops_per_sample and flops + committed > FLOP_SHARE * self.flops_per_sample:
            self.set_rows(0)
            return 0
        return flops

    def observe(self, sample: Encoded, group: int) -> None:
        predictor, mixture = self.schedule.predictor(None), self.schedule.mixture
        assert mixture
        (slow,) = predictor.each(predictor.examined([self.inputs.reduced(sample.fields[INPUTS])]))
        weight = float(self.context.memory.weighing.relative(sample.weight))
        mixture.observe(slow, group, self.context.target.amount(sample), sample.key, weight)

    def _affordable_rows(self) -> int:
        limits = [MAX_ROWS, max(MIN_ROWS, MAX_VALUES / self.width)]
        limits.append(BYTE_SHARE * self.context.spare_nbytes / (4 * self.width + ROW_NBYTES))
        if flops := self.flops_per_sample:
            if not self.schedule.embeds and self.schedule.stored.flops(1) > PASS_SHARE * flops:
                return 0
            limits.append(SEARCH_SHARE * flops / (SEARCH_FLOPS * self.width))
        return int(rows) if (rows := min(limits)) >= MIN_ROWS else 0
