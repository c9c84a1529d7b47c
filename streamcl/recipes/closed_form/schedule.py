"""Embedding each sample with a frozen backbone, and solving for the head."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy.random import Generator

from streamcl.budget.ledger import Bill, Work
from streamcl.core.devices import upload
from streamcl.core.state import Counters, Part
from streamcl.engine.components import TrainContext
from streamcl.engine.interfaces import Unlearner
from streamcl.engine.predictor import Examined
from streamcl.engine.schedule import Schedule
from streamcl.memory.episodic import NOT_STORED
from streamcl.memory.store import ARRIVED, KEY, QUARANTINED
from streamcl.networks.heads import GrowingHead
from streamcl.networks.trace import Trace
from streamcl.recipes.closed_form.embedding import Embedder
from streamcl.recipes.closed_form.memory import FeatureMemory

#: Samples wait here for credit. One that is still waiting after this many more is skipped.
WAITING_SLOTS = 16
#: A network over a table's columns has them standardised as this many first samples were.
SETTLING_SAMPLES = 100
#: A solve goes before waiting samples once embedding has cost this many times its price.
EMBEDDING_PER_SOLVE = 9
#: Gives a class no probability until a solve has seen it.
_UNSOLVED_BIAS = -1e30


class SolvedHead(GrowingHead):
    def add_class(self, rng: Generator) -> None:
        self.bias.detach()[self.classes].fill_(_UNSOLVED_BIAS)
        self.classes += 1


class ClosedFormSchedule(Schedule, Unlearner):
    refreshes, embeds = False, True

    def __init__(self, context: TrainContext, embedder: Embedder) -> None:
        super().__init__(context, embedder, self)
        self.embedder, self.form = embedder, embedder.form
        self.progress = Counters("unsolved_samples")

    def due(self) -> Work | None:
        waiting = np.flatnonzero(~self.memory.recent.column("learned"))
        sample_flops, solve_flops = self._sample_flops(), self._solve_flops()
        unsolved_flops = int(self.progress.unsolved_samples) * sample_flops
        if len(waiting) and unsolved_flops < EMBEDDING_PER_SOLVE * solve_flops:
            if self.embedder.holds_outliers():
                return Work(
                    self.withdrawal_flops(self.memory.store.size), self._sum_without_outliers
                )
            return Work(sample_flops, partial(self._embed, waiting))
        return Work(solve_flops, self._solve) if unsolved_flops else None

    def full_flops(self) -> int:
        """A sample's embedding, and its share of the solves."""
        return (flops := self._sample_flops()) + -(-flops // EMBEDDING_PER_SOLVE)

    def flops_to_change(self) -> int:
        return self._solve_flops() + (0 if self.progress.unsolved_samples else self._sample_flops())

    def tables(self) -> dict[str, Part]:
        return {"head": self.form, "progress": self.progress}

    def withdraw(self, slots: np.ndarray) -> None:
        self._count_in(slots, -1)

    def restore(self, slots: np.ndarray) -> None:
        self._count_in(slots, 1)

    def withdrawal_flops(self, samples: int) -> int:
        return samples * (self.form.lift_flops() + self.form.observe_flops())

    def start_over(self, classes: list[int]) -> None:
        """Samples that have left the store cannot be withdrawn, so they leave the means."""
        store = self.memory.store
        for label in classes:
            slots = np.flatnonzero((store.labels == label) & ~store.column(QUARANTINED))
            if self.form.counts[label] > len(slots):
                self.form.counts[label] = len(slots)
                self.form.sums[label] = self.form.lift(self.embedder.stored(slots)).double().sum(0)

    @torch.no_grad()
    def correcting(self, positions: np.ndarray) -> int:
        """One that was learned and is not in the store is embedded again, and waits once more."""
        recent = self.memory.recent
        unstored = recent.column("learned") & (recent.column("stored_at") == NOT_STORED)
        for position in (again := positions[unstored[positions]]):
            features = self.embedder.features(
                self.network.inputs.collated(recent.read(position[None]))
            )
            label = int(recent.labels[position])
            self.form.observe(self.form.lift(features)[0].double(), label, -1)
            recent.column("learned")[position] = False
        return len(again) * self._sample_flops()

    def corrected(self) -> int:
        return sum(sum(bill.price.values()) for bill in self._solve())

    @torch.no_grad()
    def _embed(self, waiting: np.ndarray) -> Iterator[Bill]:
        """Rare classes go first, so a short budget cannot fall into step with the labels."""
        recent = self.memory.recent
        position = waiting[self.form.counts[recent.labels[waiting]].argmin()]
        sample = self.network.inputs.collated(recent.read(position[None]))
        price = self._sample_price(self.network.inputs.priced(self.trace, sample))
        yield Bill(price, len(self.trace.blocks))
        if self.form.counts.sum() < SETTLING_SAMPLES:
            self.network.inputs.refresh()
        with self.weights.unobserved():
            features, label = self.embedder.features(sample), int(recent.labels[position])
            lifted = self.form.lift(features)
        if self.monitor or self.mixture:
            self._show(self.embedder.examined(features, lifted), label, position)
        self.form.observe(lifted[0].double(), label)
        if isinstance(self.memory, FeatureMemory):
            self.memory.keep(position, features, self.rng)
        recent.column("learned")[position] = True
        self.progress.unsolved_samples += 1

    def _show(self, examined: Examined, label: int, position: np.integer) -> None:
        """A prediction from before its sample was learned."""
        columns = self.memory.recent.columns
        if self.mixture:
            (slow,) = self.predictor(None).each(examined)
            self.mixture.observe(slow, label, 0, columns[KEY][position] if KEY in columns else b"")
        if self.monitor:
            arrival = columns[ARRIVED][[position]]
            self.monitor.observe(*examined[:2], np.array([label]), None, arrival)

    def _sum_without_outliers(self) -> Iterator[Bill]:
        yield Bill({"statistics": self.withdrawal_flops(self.memory.store.size)})
        self.embedder.replace_outliers()
        self.form.clear()
        self.restore(np.arange(self.memory.store.size))

    @torch.no_grad()
    def _count_in(self, slots: np.ndarray, sign: int) -> None:
        labels = self.memory.store.labels[slots].tolist()
        for label, row in zip(
            labels, self.embedder.stored(slots).split(1) if labels else (), strict=True
        ):
            self.form.observe(self.form.lift(row)[0].double(), label, sign)
        self.progress.unsolved_samples += len(slots)

    def _sample_price(self, trace: Trace) -> dict[str, int]:
        head_flops, classes = 2 * self.network.head.weight.numel(), self.network.head.classes
        return {
            "forward": trace.forward_flops_of(1) + self.form.lift_flops(),
            "statistics": self.form.observe_flops(),
            "watching": self.monitor.flops() + head_flops if self.monitor else 0,
            "quick_readers": self.mixture.flops(classes) + head_flops if self.mixture else 0,
        }

    def _sample_flops(self) -> int:
        return sum(self._sample_price(self.trace).values())

    @torch.no_grad()
    def _solve(self) -> Iterator[Bill]:
        yield Bill({"solves": self._solve_flops()})
        classes, head = np.flatnonzero(self.form.counts), self.network.head
        head.weight.zero_()
        head.bias[: head.classes].fill_(_UNSOLVED_BIAS)
        solved = self.form.solve(classes) if len(classes) else ()
        for parameter, rows in zip((head.weight, head.bias), solved, strict=False):
            parameter[upload(classes, parameter.device)] = rows.to(parameter)
        self.progress.unsolved_samples[...] = 0
        if self.prior:
            self.prior.settle()
        if self.monitor:
            self.monitor.settle()

    def _solve_flops(self) -> int:
        settling = self.monitor.novelty.settling_flops if self.monitor else 0
        return settling + self.form.solve_flops(max(1, int(np.count_nonzero(self.form.counts))))
