"""The engine: it stores each sample, and holds the one loop that turns credit into work."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from fractions import Fraction
from functools import partial

from streamcl.budget.ledger import Bill, Ledger, Work
from streamcl.budget.spec import Budget
from streamcl.core.host import ExactArithmetic
from streamcl.core.interrupts import uninterrupted
from streamcl.core.shape import Shape
from streamcl.core.state import State
from streamcl.engine.active import RecentDoubts, Wanted
from streamcl.engine.byte_budget import ByteBudget, Footprint, Reservation
from streamcl.engine.components import TrainContext
from streamcl.engine.compression import Compression
from streamcl.engine.model.copies import ModelCopy
from streamcl.engine.model.weights import SharedLock
from streamcl.engine.readers import QuickReaders
from streamcl.engine.schedule import Schedule, TaskIncremental
from streamcl.memory.store import ARRIVED, KEY, WEIGHT
from streamcl.samples.kind import INPUTS, Encoded
from streamcl.samples.labels import Label, LabelMap

NOTHING_RESERVED = Reservation()
#: Gives the quick readers a sample and its group.
Show = Callable[[Encoded, int], None]
#: The most of the spare bytes that folded weights may take, to make single predictions quicker.
PREPARED_SHARE = 0.04
#: The most of them that a vocabulary may take from the memory.
VOCABULARY_SHARE = 0.5
#: The share of them that is set aside for the names of a dict's keys.
NAME_SHARE = 1 / 1024


class Engine:
    def __init__(
        self, context: TrainContext, schedule: Schedule, budget: Budget, horizon: int | None = None
    ) -> None:
        self.schedule = schedule
        #: Counts the samples and the changes that it has been given, for whoever follows its state.
        self.revision = 0
        #: The hashes of the last classes that corrections have left with no sample.
        self.emptied = deque[int](maxlen=16)
        self.parts, self.weights, self.memory = context.parts, context.weights, context.memory
        self.network, self.inputs = schedule.network, schedule.network.inputs
        self.target, self.rng = context.target, context.rng
        self.monitor, self.ledger = schedule.monitor, Ledger(budget)
        self._watchers = [watcher for watcher in (schedule.survey, self.monitor) if watcher]
        self.tasks = schedule if isinstance(schedule, TaskIncremental) else None
        tables = schedule.tables() | (self.monitor.tables() if self.monitor else {})
        tables |= {"prior": schedule.prior} if schedule.prior else {}
        tables |= {"survey": schedule.survey} if schedule.survey else {}
        self.doubts = tables["doubts_asked"] = RecentDoubts()
        self.wanted = tables["wanted"] = Wanted()
        self.byte_budget = ByteBudget(
            context, self.ledger, tables, schedule.itemised, schedule.reprice
        )
        schedule.byte_budget = self.byte_budget
        ratio = context.parts.compression if self.inputs.compresses else 0
        self.compression = Compression(self.byte_budget, ratio) if ratio else None
        first, spare = Footprint(1, 0, self.inputs.shape), context.spare_nbytes
        if (cap := self.ledger.byte_cap) is not None:
            spare = cap - self.ledger.counted(self.byte_budget.min_nbytes(first))
        self.weights.prepare(PREPARED_SHARE * spare)
        if self.inputs.vocabulary and budget.memory is not None:
            self.inputs.vocabulary.max_nbytes = VOCABULARY_SHARE * max(0, spare)
        if self.inputs.key_names:
            self.inputs.key_names.allow(NAME_SHARE * spare)
        if self.monitor:
            self.monitor.evidence.allow(max(0, spare))
        self.wanted.allow(max(0, spare) * bool(schedule.survey))
        self.readers = QuickReaders(context, schedule, self.byte_budget)
        if horizon:
            self.readers.set_horizon(horizon)
        self.ledger.size_auto_cap(self.byte_budget.min_nbytes(first), self.memory.auto_nbytes)

    @property
    def labels(self) -> list[Label]:
        """The groups so far, in order of arrival."""
        return self.byte_budget.labels.labels

    @property
    def rate(self) -> Fraction:
        """The FLOPs that one more sample brings."""
        return self.ledger.rate(self.schedule.full_flops())

    def reservation(self, samples: Sequence[Encoded], behind: Reservation) -> Reservation:
        """What these ask for, after those `behind`. It may be asked while another thread learns."""
        reservation = self.byte_budget.raised(behind, samples)
        for sample in samples:
            if INPUTS in sample.fields and (
                flops := self.inputs.arrival_flops(sample.fields[INPUTS])
            ):
                self.ledger.require_rate(flops, "this sample's images")
        if not self.tasks:
            return reservation
        arriving = (
            sample.task
            for sample in samples
            if INPUTS in sample.fields and sample.group is not None
        )
        tasks = self.tasks.tasks_with(behind.tasks, arriving)
        return reservation if tasks == behind.tasks else replace(reservation, tasks=tasks)

    def check_room(self, reservation: Reservation) -> None:
        if (footprint := self.byte_budget.footprint(reservation)) != self.byte_budget.footprint():
            self.byte_budget.check_room(footprint)
        if self.tasks:
            self.tasks.check_room(reservation, self.byte_budget)

    def learn(
        self,
        sample: Encoded,
        reservation: Reservation,
        earns: bool = True,
        spends: bool = True,
        show: Show | None = None,
    ) -> None:
        """Store a sample that has a reservation, then do the work that it pays for.

        Without `earns` it brings no FLOPs, which is how a wall-clock budget saves time.
        """
        self.revision += 1
        try:
            self._take(sample, reservation, earns, show or self.readers.observe)
            if spends:
                self.spend()
        except BaseException:
            self.byte_budget.mend()
            raise

    def set_horizon(self, horizon: int, reserved: Reservation | None) -> None:
        before = self.schedule.mixture
        self.readers.set_horizon(horizon, reserved)
        self.revision += self.schedule.mixture is not before

    def _take(self, sample: Encoded, reservation: Reservation, earns: bool, show: Show) -> None:
        byte_budget, ledger = self.byte_budget, self.ledger
        assert sample.group is not None
        is_long = len(sample.key) > self.memory.store.key_width and self.memory.correctable
        asked = byte_budget.raised(
            NOTHING_RESERVED, [sample._replace(key=b"") if is_long else sample]
        )
        grows = byte_budget.plan_vocabulary(sample, reservation)
        if asked is not NOTHING_RESERVED or byte_budget.outgrown or grows:
            with uninterrupted():
                byte_budget.make_room(byte_budget.footprint(asked))
                byte_budget.add_classes((sample.group, *sample.more))
        if is_long:
            with uninterrupted():
                byte_budget.make_room_for_key(sample.key, reservation)
        group = byte_budget.labels.indices[sample.group]
        indices = [byte_budget.labels.indices[label] for label in sample.more]
        if listed := self.target.indexed(indices):
            sample = sample._replace(fields=sample.fields | listed)
            group = byte_budget.group_among(indices)
        with uninterrupted() if self.parts.segments else nullcontext():
            self.schedule.on_sample(group, sample.task, byte_budget, reservation)
        if self.compression:
            self.compression.make_way()
        price = {"forward": self.inputs.arrival_flops(sample.fields[INPUTS])}
        price["encoding"] = self.memory.store.decoding_flops
        price["quick_readers"] = self.readers.arrival_flops(price["forward"] + price["encoding"])
        if flops := sum(price.values()):
            ledger.advance(flops)
            ledger.pay(Bill(price))
        if price["quick_readers"]:
            show(sample, group)
        columns = self.inputs.taken_columns()
        self._store(sample, group, runs=bool(price["forward"]))
        if self.schedule.survey and self.inputs.taken_columns() > columns:
            self.schedule.survey.hasten(ledger.samples)
        ledger.counts["cut_texts"] += sample.cut
        updates = ledger.budget.updates_per_sample
        ledger.count_sample(self.schedule.full_flops() if updates else 0, earns, advanced=flops)

    def _store(self, sample: Encoded, group: int, runs: bool) -> None:
        if runs:
            with ExactArithmetic(self.network.device), self.network.running(training=False):
                values = self.inputs.observe(sample)
        else:
            values = self.inputs.observe(sample)
        self.target.observe(sample)
        if self.inputs.key_names:
            self.inputs.key_names.see(sample.names)
        change = self.memory.weighing.observe(group, sample.weight)
        if self.schedule.prior:
            self.schedule.prior.observe(group, self.ledger.samples + 1, change)
        arrival = (self.ledger.samples + 1) % 2**32
        key = self.memory.long_keys.held_as(sample.key, self.memory.store.key_width)
        notes = {KEY: key, ARRIVED: arrival, WEIGHT: sample.weight}
        notes |= self.schedule.notes(sample, values)
        slot = self.memory.offer(values, group, self.rng, notes)
        if self.monitor and slot is not None:
            self.monitor.note(slot, arrival)

    def spend(self) -> None:
        ledger, schedule = self.ledger, self.schedule
        floor = None if schedule.catch_up is None else ledger.credit - schedule.catch_up * self.rate
        while (work := self._due()) and ledger.covers(work.max_flops):
            if floor is not None and ledger.credit <= floor:
                return
            with uninterrupted(), ExactArithmetic(self.network.device):
                for bill in work.run():
                    ledger.pay(bill)

    def share(self, lock: SharedLock | None) -> None:
        """Let other threads predict during updates, holding the lock `lock`; None ends that.

        A network that both trains and answers needs a copy for it, if the bytes allow one.
        """
        weights, byte_budget = self.weights, self.byte_budget
        weights.lock, weights.serving_copy = lock, None
        self.revision += 1
        trains = weights.optimizer and weights.serving_network is self.network
        if lock and weights.optimizer and trains and self.memory.correctable:
            weights.serving_copy = ModelCopy(self.network, weights.optimizer.parameters)
            if not self.ledger.fits(byte_budget.min_nbytes(byte_budget.footprint())):
                weights.serving_copy = None
            elif byte_budget.labels:
                byte_budget.make_room(byte_budget.footprint())

    def release(self) -> None:
        """It cannot be used again. Its parts hold each other, so their bytes would long stay."""
        for part in filter(None, (self.schedule, self.byte_budget, self.monitor, self)):
            vars(part).clear()

    def samples_until_change(self) -> int:
        """At least 1. Predictions stay as they are until then, unless a class arrives."""
        follows_each = self.schedule.mixture or ((known := self.inputs.vocabulary) and known.shifts)
        return 1 if follows_each else self.samples_until_work()

    def samples_until_work(self) -> int:
        ledger, rate = self.ledger, self.rate
        if ledger.budget.flops_per_sample:
            rate -= self.memory.store.decoding_flops
        missing = self.schedule.flops_to_change() + self.watching_flops() - ledger.credit
        return max(1, math.ceil(missing / rate))

    def _due(self) -> Work | None:
        if self.compression and (compression := self.compression.due(lambda: self.rate)):
            return compression
        if self.memory.is_empty or not (work := self.schedule.due()):
            return None
        if not self.ledger.covers(work.max_flops):
            return None
        return Work(work.max_flops + self.watching_flops(), partial(self._do, work))

    def watching_flops(self) -> int:
        """What must be saved up for it. A budget in updates pays for it on top."""
        if not self.ledger.budget.flops_per_sample:
            return 0
        return sum(watcher.max_flops(self.ledger.samples) for watcher in self._watchers)

    def resolving(self) -> Iterator[Bill]:
        """Make a survey and look into a change of rule, as far as those are due."""
        for watcher in self._watchers:
            yield from self.on_top(watcher.resolve(self.ledger.samples, lambda: self.rate))

    def on_top(self, bills: Iterator[Bill]) -> Iterator[Bill]:
        """Those of work that is no update. A budget in updates is raised by each."""
        for bill in bills:
            if self.ledger.budget.updates_per_sample:
                self.ledger.advance(sum(bill.price.values()))
            yield bill

    def _do(self, work: Work) -> Iterator[Bill]:
        yield from self.resolving()
        if monitor := self.monitor:
            yield from self.on_top(monitor.look(self.ledger.samples, work.max_flops))
        if self.schedule.refreshes:
            self.inputs.refresh()
            self.target.refresh()
            if self.schedule.prior:
                self.schedule.prior.settle()
        try:
            yield from work.run()
        finally:
            self.weights.prepared_is_stale = True

    def state_dict(self) -> State:
        return {
            "labels": self.labels,
            "emptied": list(self.emptied),
            "rng": self.rng.bit_generator.state,
            "ledger": self.ledger.state_dict(),
            **self.weights.state_dict(),
            **self.schedule.state_dict(),
            "packing": self.compression.state_dict() if self.compression else {},
            "tables": {name: table.state_dict() for name, table in self.byte_budget.tables.items()},
        }

    def load_state_dict(self, state: State) -> None:
        byte_budget = self.byte_budget
        window = state["tables"].get("window")
        self.readers.set_rows(len(window["labels"]) if window else 0)
        byte_budget.labels = LabelMap(state["labels"])
        byte_budget.grow(len(state["network"]["head.weight"]))
        self.network.head.classes = len(byte_budget.labels)
        self.rng.bit_generator.state = state["rng"]
        self.emptied += state["emptied"]
        self.ledger.load_state_dict(state["ledger"])
        self.schedule.load_state_dict(state)
        self.weights.load_state_dict(state)
        if self.compression and state["packing"]:
            shape = Shape(*state["tables"]["store"]["shape"])
            self.compression.load_state_dict(state["packing"], shape)
        for name, table in byte_budget.tables.items():
            table.load_state_dict(state["tables"][name])
        self.schedule.loaded()
        self._fit_the_cap()

    def _fit_the_cap(self) -> None:
        """A loaded state may be larger than it was: in another precision, or once migrated."""
        byte_budget, ledger = self.byte_budget, self.ledger
        if not ledger.fits(byte_budget.held()):
            self.weights.prepare(0)  # Folded weights only save time, so they go before any sample.
        if not ledger.fits(minimum := byte_budget.min_nbytes(byte_budget.footprint())):
            ledger.byte_cap = ledger.counted(minimum)
            warnings.warn(
                f"this learner no longer fits its cap, which is raised to {ledger.byte_cap} bytes",
                stacklevel=2,
            )
        if not ledger.fits(byte_budget.held()):
            byte_budget.make_room(byte_budget.footprint())
