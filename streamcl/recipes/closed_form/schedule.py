"""Embedding each sample with a frozen backbone, and solving for the head."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy.random import Generator

from streamcl.budget.ledger import Bill, Work
from streamcl.core.devices import upload
from streamcl.core.state import Counters, Part, State
from streamcl.engine.components import TrainContext
from streamcl.memory.store import QUARANTINED
from streamcl.networks.heads import GrowingHead
from streamcl.networks.trace import Trace
from streamcl.recipes.closed_form.embedding import Embedder
from streamcl.recipes.closed_form.frozen import EMBEDDING_PER_SOLVE, FrozenSchedule
from streamcl.recipes.closed_form.heads import UNSOLVED_BIAS
from streamcl.recipes.closed_form.memory import FeatureMemory
from streamcl.rules.prior import SETTLE_FLOPS
from streamcl.samples.kind import INPUTS

#: A network over a table's columns has them standardised as this many first samples were.
SETTLING_SAMPLES = 100
#: With so many samples, a class's mean says more than a row that was solved from fewer.
OUTGROWN_AT = (2, 4, 8)


class SolvedHead(GrowingHead):
    def add_class(self, rng: Generator) -> None:
        self.bias.detach()[self.classes].fill_(UNSOLVED_BIAS)
        self.classes += 1


class ClosedFormSchedule(FrozenSchedule):
    def __init__(self, context: TrainContext, embedder: Embedder) -> None:
        super().__init__(context, embedder, self)
        self.embedder, self.form = embedder, embedder.form
        self.progress = Counters("unsolved_samples")

    def due(self) -> Work | None:
        waiting = self._waiting()
        sample_flops, solve_flops = self._sample_flops(), self._solve_flops()
        # Watching has grown dearer with each class, so its price today would overstate the past.
        each = self.trace.forward_flops_of(1) + self.withdrawal_flops(1)
        unsolved_flops = int(self.progress.unsolved_samples) * each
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
        flops = self._solve_flops() + (
            0 if self.progress.unsolved_samples else self._sample_flops()
        )
        return min(flops, self._sample_flops()) if self._may_use_means() else flops

    def tables(self) -> dict[str, Part]:
        return {"head": self.form, "progress": self.progress}

    def load_state_dict(self, state: State) -> None:
        biases = state["network"]["head.bias"][: self.network.head.classes].numpy()
        self.form.solved = set(np.flatnonzero(biases > UNSOLVED_BIAS / 2).tolist())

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

    def forgetting(self, slots: np.ndarray, positions: np.ndarray) -> int:
        if not len(columns := self.embedder.origins_in(slots, positions)):
            return 0
        store = self.memory.store
        others = np.delete(np.arange(store.size), slots)
        summed = (
            others[~store.column(QUARANTINED)[others]] if QUARANTINED in store.columns else others
        )
        self.withdraw(summed)
        self.embedder.move_origins(columns, others)
        self.restore(summed)
        return 2 * self.withdrawal_flops(len(summed))

    def _take_out(self, position: int) -> None:
        recent = self.memory.recent
        features = self.embedder.features(
            self.network.inputs.collated(recent.read(np.array([position])))
        )
        self.form.observe(self.form.lift(features)[0].double(), int(recent.labels[position]), -1)

    @torch.no_grad()
    def _embed(self, waiting: np.ndarray) -> Iterator[Bill]:
        recent, position = self.memory.recent, self._rarest(waiting, self.form.counts)
        sample = self.network.inputs.collated(recent.read(np.array([position])))
        price = self._sample_price(self.network.inputs.priced(self.trace, sample))
        yield Bill(price, len(self.trace.blocks))
        if self.form.counts.sum() < SETTLING_SAMPLES:
            self.network.inputs.refresh()
        with self.weights.unobserved():
            features, label = self.embedder.features(sample), int(recent.labels[position])
            lifted = self.form.lift(features)
        if self.monitor or self.mixture:
            self._show(self.embedder.examined(features, lifted), position, self.form.counts)
        self.form.observe(lifted[0].double(), label)
        if self.form.counts[label] in OUTGROWN_AT and label in self.form.solved:
            self.form.solved = self.form.solved - {label}
            self.network.head.bias[label].fill_(UNSOLVED_BIAS)
        if not self.form.solved:
            self.form.prepare_means()
        if isinstance(self.memory, FeatureMemory):
            self.memory.keep(position, {INPUTS: features}, self.rng)
        recent.column("learned")[position] = True
        self.progress.unsolved_samples += 1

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
        means_flops = self.form.means_flops() * (len(self.form.solved) < classes)
        head_flops += means_flops
        return {
            "forward": trace.forward_flops_of(1) + self.form.lift_flops(),
            "statistics": self.form.observe_flops()
            + self.form.preparing_flops() * (len(self.form.solved) < 2),
            "watching": self.monitor.flops() + head_flops if self.monitor else 0,
            "quick_readers": self.mixture.flops(classes) + head_flops if self.mixture else 0,
        }

    def _may_use_means(self) -> bool:
        counts = self.form.counts[: self.network.head.classes]
        return len(self.form.solved) < len(counts) or bool((counts < OUTGROWN_AT[-1]).any())

    def _sample_flops(self) -> int:
        return sum(self._sample_price(self.trace).values())

    @torch.no_grad()
    def _solve(self) -> Iterator[Bill]:
        yield Bill({"solves": self._solve_flops()})
        classes, head = np.flatnonzero(self.form.counts), self.network.head
        head.weight.zero_()
        head.bias[: head.classes].fill_(UNSOLVED_BIAS)
        solved = self.form.solve(classes) if len(classes) else ()
        for parameter, rows in zip((head.weight, head.bias), solved, strict=False):
            parameter[upload(classes, parameter.device)] = rows.to(parameter)
        self.form.solved, self.progress.unsolved_samples[...] = set(classes.tolist()), 0
        if self.prior:
            self.prior.settle()
        if self.monitor:
            self.monitor.settle()

    def _solve_flops(self) -> int:
        settling = self.monitor.novelty.settling_flops if self.monitor else 0
        settling += SETTLE_FLOPS * len(self.prior.counts) if self.prior else 0
        return settling + self.form.solve_flops(max(1, int(np.count_nonzero(self.form.counts))))
