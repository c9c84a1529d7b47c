"""The engine: it stores each sample, and holds the one loop that turns credit into work."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from fractions import Fraction

from streamcl.budget.ledger import Bill, Items, Ledger
from streamcl.budget.spec import Budget
from streamcl.core.host import ExactFloat32
from streamcl.core.shape import Shape
from streamcl.core.state import State
from streamcl.engine.kit import Rig
from streamcl.engine.packing import Packing
from streamcl.engine.schedule import Work
from streamcl.engine.space import Demand, Promise, Space
from streamcl.samples.kind import INPUTS, Encoded
from streamcl.samples.labels import LabelMap

NOTHING_PROMISED = Promise()


class Engine:
    def __init__(self, rig: Rig, budget: Budget) -> None:
        self.schedule = schedule = rig.parts.schedule(rig)
        self.parts, self.weights, self.memory, self.rng = (
            rig.parts,
            rig.weights,
            rig.memory,
            rig.rng,
        )
        self.network, self.inputs = schedule.network, schedule.network.inputs
        self.ledger = Ledger(budget)
        self.space = Space(schedule, self.ledger)
        ratio = rig.parts.compression if self.inputs.compresses else 0
        self.packing = Packing(self.space, ratio) if ratio else None
        self.ledger.size_auto_cap(self.space.least_nbytes(Demand(1, 0, self.inputs.shape)))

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
        arriving = (
            sample.task
            for sample in samples
            if INPUTS in sample.fields and sample.group is not None
        )
        tasks = self.schedule.tasks_with(behind.tasks, arriving)
        return promise if tasks == behind.tasks else replace(promise, tasks=tasks)

    def check_room(self, promise: Promise) -> None:
        if (demand := self.space.demand(promise)) != self.space.demand():
            self.space.check_room(demand)
        self.schedule.check_room(promise, self.space)

    def learn(self, sample: Encoded, promise: Promise, earns: bool = True) -> None:
        """Store a sample that was promised, then do the work that it pays for.

        Without `earns` it brings no FLOPs, which is how a wall-clock budget saves time.
        """
        space, labels, ledger = self.space, self.space.labels, self.ledger
        assert sample.group is not None
        asked = space.raised(NOTHING_PROMISED, [sample])
        if asked is not NOTHING_PROMISED or space.outgrown:
            space.make_room(space.demand(asked))
        if asked.labels:
            labels.add(sample.group)
            self.weights.add_class(self.rng)
        group = labels.indices[sample.group]
        self.schedule.announce(group, sample.task, space, promise)
        if self.packing:
            self.packing.make_way()
        price = {"forward": self.inputs.arrival_flops(sample.fields[INPUTS])}
        price["encoding"] = self.memory.store.decoding_flops
        if flops := sum(price.values()):
            ledger.advance(flops)
            self._run(self._storing(sample, group, price))
        else:
            self.memory.offer(self.inputs.observe(sample), group, self.rng)
        ledger.cut_texts += sample.cut
        ledger.count_sample(self.schedule.full_flops(), earns, advanced=flops)
        self.spend()

    def spend(self) -> None:
        ledger, schedule = self.ledger, self.schedule
        if self.inputs.observes and ledger.covers(schedule.flops_to_change()):
            self.inputs.refresh()
        floor = None if schedule.catch_up is None else ledger.credit - schedule.catch_up * self.rate
        while (work := self._due()) and ledger.covers(work.most_flops):
            if floor is not None and ledger.credit <= floor:
                return
            self._run(work.run())

    def samples_until_change(self) -> int:
        """At least 1. Predictions stay as they are until then, unless a class arrives."""
        missing, rate = self.schedule.flops_to_change() - self.ledger.credit, self.rate
        if self.ledger.budget.flops_per_sample:
            rate -= self.memory.store.decoding_flops
        return max(1, math.ceil(missing / rate))

    def _due(self) -> Work | None:
        return (self.packing and self.packing.due(lambda: self.rate)) or self.schedule.due()

    def _run(self, bills: Iterator[Bill]) -> None:
        with ExactFloat32(self.network.device):
            for bill in bills:
                self.ledger.pay(bill)

    def _storing(self, sample: Encoded, group: int, price: Items) -> Iterator[Bill]:
        yield Bill(price)
        with self.network.running(training=False) if price["forward"] else nullcontext():
            values = self.inputs.observe(sample)
        self.memory.offer(values, group, self.rng)

    def state_dict(self) -> State:
        return {
            "labels": self.space.labels.labels,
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
        space.grow(space.demand().class_rows)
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
