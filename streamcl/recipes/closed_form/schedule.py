"""Embedding each sample with a frozen backbone, and solving for the head."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from streamcl.budget.ledger import Bill
from streamcl.core.devices import upload
from streamcl.core.state import Counters, Part
from streamcl.engine.kit import Rig
from streamcl.engine.roles import Readout
from streamcl.engine.schedule import Schedule, Work
from streamcl.networks.heads import GrowingHead
from streamcl.networks.trace import Trace
from streamcl.recipes.closed_form.heads import ClosedForm

#: Samples wait here for credit. One that is still waiting after this many more is skipped.
WAITING_SLOTS = 16
#: A solve goes before waiting samples once embedding has cost this many times its price.
EMBEDDING_PER_SOLVE = 9
#: Gives a class no probability until a solve has seen it.
_UNSOLVED_BIAS = -1e30


class SolvedHead(GrowingHead):
    def add_class(self, rng: Generator) -> None:
        self.bias.detach()[self.classes].fill_(_UNSOLVED_BIAS)
        self.classes += 1


class Lifted(Readout):
    def __init__(self, form: ClosedForm) -> None:
        self.lift = form.lift

    def logits(self, head: nn.Module, features: Tensor) -> Tensor:
        return head(self.lift(features))


class Solves(Schedule):
    def __init__(self, form: ClosedForm, rig: Rig) -> None:
        super().__init__(rig)
        self.network.inputs.hold_still()  # The sums could not follow moving statistics.
        self.form = form
        self.progress = Counters("unsolved_samples")
        self.sample_flops = sum(self._sample_price(self.trace).values())

    def due(self) -> Work | None:
        waiting = np.flatnonzero(~self.memory.recent.column("learned"))
        unsolved_flops = int(self.progress.unsolved_samples) * self.sample_flops
        if len(waiting) and unsolved_flops < EMBEDDING_PER_SOLVE * self._solve_flops():
            return Work(self.sample_flops, partial(self._embed, waiting))
        return Work(self._solve_flops(), self._solve) if unsolved_flops else None

    def full_flops(self) -> int:
        """A sample's embedding, and its share of the solves."""
        return self.sample_flops + -(-self.sample_flops // EMBEDDING_PER_SOLVE)

    def flops_to_change(self) -> int:
        return self._solve_flops() + (0 if self.progress.unsolved_samples else self.sample_flops)

    def prediction_flops(self) -> int:
        return super().prediction_flops() + self.form.lift_flops()

    def tables(self) -> dict[str, Part]:
        return {"head": self.form, "progress": self.progress}

    @torch.no_grad()
    def _embed(self, waiting: np.ndarray) -> Iterator[Bill]:
        """Rare classes go first, so a short budget cannot fall into step with the labels."""
        recent = self.memory.recent
        slot = waiting[self.form.counts[recent.labels[waiting]].argmin()]
        sample = self.network.inputs.collated(recent.read(slot[None]))
        yield Bill(
            self._sample_price(self.network.inputs.priced(self.trace, sample)),
            len(self.trace.blocks),
        )
        features = self.network.features(sample, training=False)
        self.form.observe(self.form.lift(features)[0].double(), int(recent.labels[slot]))
        recent.column("learned")[slot] = True
        self.progress.unsolved_samples += 1

    def _sample_price(self, trace: Trace) -> dict[str, int]:
        return {
            "forward": trace.forward_flops_of(1) + self.form.lift_flops(),
            "statistics": self.form.observe_flops(),
        }

    @torch.no_grad()
    def _solve(self) -> Iterator[Bill]:
        yield Bill({"solves": self._solve_flops()})
        classes, head = np.flatnonzero(self.form.counts), self.network.head
        for parameter, rows in zip((head.weight, head.bias), self.form.solve(classes), strict=True):
            parameter[upload(classes, parameter.device)] = rows.to(parameter)
        self.progress.unsolved_samples[...] = 0

    def _solve_flops(self) -> int:
        return self.form.solve_flops(max(1, int(np.count_nonzero(self.form.counts))))
