"""The training step on a frozen backbone's adapters, with the work at each boundary around it."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from streamcl.adapters.base import Adapter
from streamcl.adapters.layers import LowRank
from streamcl.backbones.trace import Trace
from streamcl.budget.ledger import Ledger
from streamcl.core.labels import Label
from streamcl.core.part import Part
from streamcl.core.runtime import upload
from streamcl.engine.graphs import Feed
from streamcl.engine.network import CosineHead, Network
from streamcl.engine.parts import Parts
from streamcl.engine.segments import Segments
from streamcl.engine.step import Trainer


class _Progress(Part):
    arrays = ("updates", "ended_samples", "waited")

    def __init__(self) -> None:
        #: Since the adapter was last renewed.
        self.updates = np.zeros((), np.int64)
        self.ended_samples = np.zeros((), np.int64)
        #: The samples since a boundary that is still to be paid for.
        self.waited = np.zeros((), np.int64)


class AdapterTrainer(Trainer):
    """A boundary is paid for with the update after it. A segment with no update joins the next."""

    def __init__(
        self, network: Network, trace: Trace, parts: Parts, forced_depth: int | None
    ) -> None:
        network.head = self.head = CosineHead(trace.feature_width).to(network.device)
        super().__init__(network, trace, parts, forced_depth)
        if not (parts.adapter and parts.segments):
            raise TypeError("training adapters needs an adapter and segments")
        self.adapter: Adapter = parts.adapter
        self.segments: Segments = parts.segments
        self.progress = _Progress()
        pairs = [layer for layer in network.modules() if isinstance(layer, LowRank)]
        self.adapter_nbytes = sum(t.nbytes for pair in pairs for t in pair.state_dict().values())

    def tables(self) -> dict[str, Part]:
        return super().tables() | {"renewal": self.progress}

    def nbytes_by_item(self, class_rows: int) -> dict[str, int]:
        held = super().nbytes_by_item(class_rows)
        held["weights"] -= self.adapter_nbytes
        return held | {"adapters": self.adapter_nbytes}

    def announce(self, label: int, task: Label | None) -> None:
        samples, progress = int(self.segments.samples), self.progress
        if boundary := self.segments.opens_with(label, task):
            progress.ended_samples += samples
        if progress.waited or (boundary and progress.updates):
            progress.waited += 1

    def spend(self, ledger: Ledger, rng: Generator) -> None:
        while ledger.covers(self.flops_to_change()):
            if self.progress.waited:
                if self.progress.waited < self.adapter.seed_samples:
                    return
                self._renew(ledger, rng)
            self.step(ledger, rng)
            self.progress.updates += 1

    def flops_to_change(self) -> int:
        renewal_flops = sum(self._renewal_price().values()) if self.progress.waited else 0
        return super().flops_to_change() + renewal_flops

    def probe_seeds(self) -> list[tuple[Tensor, Tensor]]:
        """A trial on the newest samples that changes nothing. It is for reports, and unbilled."""
        rows = self.head.weight.detach()
        kept = rows.clone()
        signals = self._try_seeds()
        rows.copy_(kept)
        return signals

    def _renew(self, ledger: Ledger, rng: Generator) -> None:
        ledger.pay(self._renewal_price())
        restarts, progress = self.adapter.restarts, self.progress
        if restarts and self.average:  # What predicts is what gets merged.
            self.average.copy_to_live()
        self.adapter.renew(int(progress.ended_samples), rng, self._try_seeds)
        if restarts:
            self.optimizer.reset()
            if self.average:
                self.average.copy_from_live()
        for counter in progress.state_dict().values():
            counter[...] = 0

    def _renewal_price(self) -> dict[str, int]:
        price = {"adapters": self.adapter.renewal_flops()}
        if rows := self.adapter.seed_samples:
            passes = self.trace.forward_flops_of(rows) + self.trace.backward_flops_of(rows)
            price["trials"] = passes + 4 * rows * self.head.weight.numel()
        return price

    def _try_seeds(self) -> list[tuple[Tensor, Tensor]]:
        seeds = self.memory.latest(self.adapter.seed_samples)
        passing: dict[nn.Module, tuple[Tensor, Tensor]] = {}

        def keep(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            passing[layer] = inputs[0].detach(), output

        with ExitStack() as hooks:
            for site in self.adapter.sites:
                hooks.enter_context(site.layer.register_forward_hook(keep))
            features = self.network.features(seeds.images, training=False)
        self.head.start_rows(features, seeds.targets)
        logits = self.head.padded(features, self._active(seeds.targets))
        loss = nn.functional.cross_entropy(logits, seeds.targets, reduction="sum")
        inputs, outputs = zip(*(passing[site.layer] for site in self.adapter.sites), strict=True)
        gradients = torch.autograd.grad(loss, outputs, materialize_grads=True)
        by_sample = partial(_by_sample, len(features))
        return list(zip(map(by_sample, inputs), map(by_sample, gradients), strict=True))

    def _active(self, targets: Tensor) -> Tensor:
        """With no replay, absent classes would only ever be pushed down, so they sit out."""
        if self.memory.admission:
            return super()._active(targets)
        arriving = upload(self.segments.arriving.copy(), self.network.device)
        return arriving.index_fill_(0, targets, True)

    def _logits(self, features: Tensor, feed: Feed) -> Tensor:
        self.head.start_rows(features, feed["targets"])
        return super()._logits(features, feed)

    def _apply(self, gradients: dict[str, Tensor], feed: Feed) -> None:
        self.adapter.steer(gradients)
        super()._apply(gradients, feed)
        self.adapter.settle(gradients)


def _by_sample(rows: int, tensor: Tensor) -> Tensor:
    return tensor.reshape(rows, -1, tensor.shape[-1]).float()
