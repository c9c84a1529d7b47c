"""The engine: it stores each sample, and holds the one loop that turns credit into work."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from fractions import Fraction
from functools import partial

from streamcl.budget.ledger import Bill, Ledger, Work
from streamcl.budget.spec import Budget
from streamcl.core.host import ExactFloat32
from streamcl.core.interrupts import uninterrupted
from streamcl.core.shape import Shape
from streamcl.core.state import State
from streamcl.engine.kit import Rig
from streamcl.engine.packing import Packing
from streamcl.engine.schedule import Schedule, TaskIncremental
from streamcl.engine.shadow import Shadow
from streamcl.engine.space import Demand, Promise, Space
from streamcl.engine.weights import SharedLock
from streamcl.memory.store import ARRIVED, KEY
from streamcl.samples.kind import INPUTS, Encoded
from streamcl.samples.labels import Label, LabelMap

NOTHING_PROMISED = Promise()
#: The most of the spare bytes that folded weights may take, to make single predictions quicker.
PREPARED_SHARE = 0.04


class Engine:
    def __init__(self, rig: Rig, schedule: Schedule, budget: Budget) -> None:
        self.schedule = schedule
        self.parts, self.weights, self.memory = rig.parts, rig.weights, rig.memory
        self.network, self.inputs = schedule.network, schedule.network.inputs
        self.target, self.rng = rig.target, rig.rng
        self.watcher, self.ledger = schedule.watcher, Ledger(budget)
        self.tasks = schedule if isinstance(schedule, TaskIncremental) else None
        tables = schedule.tables() | (self.watcher.tables() if self.watcher else {})
        self.space = Space(rig, self.ledger, tables, schedule.itemised, schedule.reprice)
        ratio = rig.parts.compression if self.inputs.compresses else 0
        self.packing = Packing(self.space, ratio) if ratio else None
        first, spare = Demand(1, 0, self.inputs.shape), rig.spare_nbytes
        if (cap := self.ledger.byte_cap) is not None:
            spare = cap - self.ledger.counted(self.space.least_nbytes(first))
        self.weights.prepare(PREPARED_SHARE * spare)
        self.ledger.size_auto_cap(self.space.least_nbytes(first))

    @property
    def labels(self) -> list[Label]:
        """The groups so far, in order of arrival."""
        return self.space.labels.labels

    @property
    def rate(self) -> Fraction:
        """The FLOPs that one more sample brings."""
        return self.ledger.rate(self.schedule.full_flops())

    def promise(self, samples: Sequence[Encoded], behind: Promise) -> Promise:
        """What these ask for, after those `behind`. It may be asked while another thread learns."""
        promise = self.space.raised(behind, samples)
        for sample in samples:
            if INPUTS in sample.fields and (
                flops := self.inputs.arrival_flops(sample.fields[INPUTS])
            ):
                self.ledger.require_rate(flops, "this sample's images")
        if not self.tasks:
            return promise
        arriving = (
            sample.task
            for sample in samples
            if INPUTS in sample.fields and sample.group is not None
        )
        tasks = self.tasks.tasks_with(behind.tasks, arriving)
        return promise if tasks == behind.tasks else replace(promise, tasks=tasks)

    def check_room(self, promise: Promise) -> None:
        if (demand := self.space.demand(promise)) != self.space.demand():
            self.space.check_room(demand)
        if self.tasks:
            self.tasks.check_room(promise, self.space)

    def learn(self, sample: Encoded, promise: Promise, earns: bool = True) -> None:
        """Store a sample that was promised, then do the work that it pays for.

        Without `earns` it brings no FLOPs, which is how a wall-clock budget saves time.
        """
        try:
            self._take(sample, promise, earns)
            self.spend()
        except BaseException:
            self.space.mend()
            raise

    def _take(self, sample: Encoded, promise: Promise, earns: bool) -> None:
        space, ledger = self.space, self.ledger
        assert sample.group is not None
        asked = space.raised(NOTHING_PROMISED, [sample])
        if asked is not NOTHING_PROMISED or space.outgrown:
            with uninterrupted():
                space.make_room(space.demand(asked))
                if asked.labels:
                    space.add_class(sample.group)
        group = space.labels.indices[sample.group]
        with uninterrupted() if self.parts.segments else nullcontext():
            self.schedule.on_sample(group, sample.task, space, promise)
        if self.packing:
            self.packing.make_way()
        price = {"forward": self.inputs.arrival_flops(sample.fields[INPUTS])}
        price["encoding"] = self.memory.store.decoding_flops
        if flops := price["forward"] + price["encoding"]:
            ledger.advance(flops)
            ledger.pay(Bill(price))
        self._store(sample, group, runs=bool(price["forward"]))
        ledger.counts["cut_texts"] += sample.cut
        updates = ledger.budget.updates_per_sample
        ledger.count_sample(self.schedule.full_flops() if updates else 0, earns, advanced=flops)

    def _store(self, sample: Encoded, group: int, runs: bool) -> None:
        if runs:
            with ExactFloat32(self.network.device), self.network.running(training=False):
                values = self.inputs.observe(sample)
        else:
            values = self.inputs.observe(sample)
        self.target.observe(sample)
        arrival = (self.ledger.samples + 1) % 2**32
        slot = self.memory.offer(values, group, self.rng, {KEY: sample.key, ARRIVED: arrival})
        if self.watcher and slot is not None:
            self.watcher.note(slot, arrival)

    def spend(self) -> None:
        ledger, schedule = self.ledger, self.schedule
        floor = None if schedule.catch_up is None else ledger.credit - schedule.catch_up * self.rate
        while (work := self._due()) and ledger.covers(work.most_flops):
            if floor is not None and ledger.credit <= floor:
                return
            with uninterrupted(), ExactFloat32(self.network.device):
                for bill in work.run():
                    ledger.pay(bill)

    def share(self, turn: SharedLock | None) -> None:
        """Let other threads predict during updates, holding the lock `turn`; None ends that.

        A network that both trains and answers needs a copy for it, if the bytes allow one.
        """
        weights, space = self.weights, self.space
        weights.turn, weights.published = turn, None
        trains = weights.optimizer and weights.predictor is self.network
        if turn and weights.optimizer and trains and self.memory.correctable:
            weights.published = Shadow(self.network, weights.optimizer.parameters)
            if not self.ledger.fits(space.least_nbytes(space.demand())):
                weights.published = None
            elif space.labels:
                space.make_room(space.demand())

    def samples_until_change(self) -> int:
        """At least 1. Predictions stay as they are until then, unless a class arrives."""
        ledger, rate = self.ledger, self.rate
        if ledger.budget.flops_per_sample:
            rate -= self.memory.store.decoding_flops
        missing = self.schedule.flops_to_change() + self._watching_flops() - ledger.credit
        return max(1, math.ceil(missing / rate))

    def _due(self) -> Work | None:
        if self.packing and (packing := self.packing.due(lambda: self.rate)):
            return packing
        if self.memory.is_empty or not (work := self.schedule.due()):
            return None
        if not self.ledger.covers(work.most_flops):
            return None
        return Work(work.most_flops + self._watching_flops(), partial(self._do, work))

    def _watching_flops(self) -> int:
        """What must be saved up for it. A budget in updates pays for it on top."""
        in_flops = self.ledger.budget.flops_per_sample
        return self.watcher.most_flops(self.ledger.samples) if self.watcher and in_flops else 0

    def _do(self, work: Work) -> Iterator[Bill]:
        ledger, watcher = self.ledger, self.watcher
        bills = watcher.look(ledger.samples, work.most_flops, lambda: self.rate) if watcher else ()
        for bill in bills:
            if ledger.budget.updates_per_sample:
                ledger.advance(sum(bill.price.values()))
            yield bill
        if self.schedule.refreshes:
            self.inputs.refresh()
            self.target.refresh()
        try:
            yield from work.run()
        finally:
            self.weights.prepared_is_stale = True

    def state_dict(self) -> State:
        return {
            "labels": self.labels,
            "rng": self.rng.bit_generator.state,
            "ledger": self.ledger.state_dict(),
            **self.weights.state_dict(),
            **self.schedule.state_dict(),
            "packing": self.packing.state_dict() if self.packing else {},
            "tables": {name: table.state_dict() for name, table in self.space.tables.items()},
        }

    def load_state_dict(self, state: State) -> None:
        space = self.space
        space.labels = LabelMap(state["labels"])
        space.grow(len(state["network"]["head.weight"]))
        self.network.head.classes = len(space.labels)
        self.rng.bit_generator.state = state["rng"]
        self.ledger.load_state_dict(state["ledger"])
        self.schedule.load_state_dict(state)
        self.weights.load_state_dict(state)
        if self.packing and state["packing"]:
            shape = Shape(*state["tables"]["store"]["shape"])
            self.packing.load_state_dict(state["packing"], shape)
        for name, table in space.tables.items():
            table.load_state_dict(state["tables"][name])
        self._fit_the_cap()

    def _fit_the_cap(self) -> None:
        """A loaded state may be larger than it was: in another precision, or once migrated."""
        space, ledger = self.space, self.ledger
        if not ledger.fits(space.held()):
            self.weights.prepare(0)  # Folded weights only save time, so they go before any sample.
        if not ledger.fits(least := space.least_nbytes(space.demand())):
            ledger.byte_cap = ledger.counted(least)
            warnings.warn(
                f"this learner no longer fits its cap, which is raised to {ledger.byte_cap} bytes",
                stacklevel=2,
            )
        if not ledger.fits(space.held()):
            space.make_room(space.demand())
