"""Learning without gradients: embed each sample with a frozen backbone, and solve for the head."""

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from streamcl.backbones.trace import Trace
from streamcl.budget.ledger import Ledger
from streamcl.core.part import Part
from streamcl.core.runtime import upload
from streamcl.engine.base import Engine
from streamcl.engine.network import GrowingHead, Network
from streamcl.heads.closed_form import ClosedForm
from streamcl.memory.episodic import Memory

#: Samples wait here for credit. One that is still waiting after this many more is skipped.
WAITING_SLOTS = 16
#: A solve goes before waiting samples once embedding has cost this many times its price.
EMBEDDING_PER_SOLVE = 9
#: Gives a class no probability until a solve has seen it.
_UNSOLVED_BIAS = -1e30


class _Progress(Part):
    arrays = ("unsolved_samples",)

    def __init__(self) -> None:
        self.unsolved_samples = np.zeros((), np.int64)


class Solver(Engine):
    def __init__(self, network: Network, trace: Trace, head: ClosedForm) -> None:
        network.head = GrowingHead(head.width).to(network.device)
        memory = Memory(None, WAITING_SLOTS, network.device, {}, dtype=network.sample_dtype)
        super().__init__(network, trace, memory)
        self.head = head
        self.progress = _Progress()
        self.sample_flops = sum(self._sample_price(trace).values())

    @property
    def features_are_fixed(self) -> bool:
        return True

    def logits(self, features: Tensor) -> Tensor:
        return self.network.head(self.head.lift(features))

    def prediction_flops(self) -> int:
        return super().prediction_flops() + self.head.lift_flops()

    @torch.no_grad()
    def spend(self, ledger: Ledger, rng: Generator) -> None:
        while True:
            waiting = np.flatnonzero(~self.memory.recent.column("learned"))
            unsolved_flops = int(self.progress.unsolved_samples) * self.sample_flops
            if len(waiting) and unsolved_flops < EMBEDDING_PER_SOLVE * self._solve_flops():
                if ledger.credit < self.sample_flops:
                    return
                self._embed(waiting, ledger)
            elif unsolved_flops and ledger.credit >= self._solve_flops():
                self._solve(ledger)
            else:
                return

    def full_flops(self) -> int:
        """A sample's embedding, and its share of the solves."""
        return self.sample_flops + -(-self.sample_flops // EMBEDDING_PER_SOLVE)

    def flops_to_change(self) -> int:
        return self._solve_flops() + (0 if self.progress.unsolved_samples else self.sample_flops)

    def tables(self) -> dict[str, Part]:
        return {"head": self.head, "progress": self.progress}

    def add_class(self, rng: Generator) -> None:
        head = self.network.head
        head.bias.detach()[head.classes].fill_(_UNSOLVED_BIAS)
        head.classes += 1

    def _embed(self, waiting: np.ndarray, ledger: Ledger) -> None:
        """Rare classes go first, so a short budget cannot fall into step with the labels."""
        recent = self.memory.recent
        slot = waiting[self.head.counts[recent.labels[waiting]].argmin()]
        sample = self.network.trimmed(recent.read(np.array([slot])))
        ledger.pay_step(self._sample_price(self.trace.at(sample.shape[1])), len(self.trace.blocks))
        features = self.network.features(sample, training=False)
        self.head.observe(self.head.lift(features)[0].double(), int(recent.labels[slot]))
        recent.column("learned")[slot] = True
        self.progress.unsolved_samples += 1

    def _sample_price(self, trace: Trace) -> dict[str, int]:
        return {
            "forward": trace.forward_flops_of(1) + self.head.lift_flops(),
            "statistics": self.head.observe_flops(),
        }

    def _solve(self, ledger: Ledger) -> None:
        ledger.pay({"solves": self._solve_flops()})
        classes = np.flatnonzero(self.head.counts)
        head = self.network.head
        for parameter, rows in zip((head.weight, head.bias), self.head.solve(classes), strict=True):
            parameter[upload(classes, parameter.device)] = rows.to(parameter)
        self.progress.unsolved_samples[...] = 0

    def _solve_flops(self) -> int:
        return self.head.solve_flops(max(1, int(np.count_nonzero(self.head.counts))))
