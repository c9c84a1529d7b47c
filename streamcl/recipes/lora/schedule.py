"""Updates on a frozen backbone's adapters, with the work at each boundary between them."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from streamcl.budget.ledger import Bill, Work
from streamcl.core.errors import InvalidValueError
from streamcl.core.state import Counters, Part
from streamcl.engine.byte_budget import ByteBudget, Reservation
from streamcl.engine.components import TrainContext
from streamcl.engine.schedule import UpdateSchedule
from streamcl.memory.episodic import Batch
from streamcl.networks.low_rank import LowRank
from streamcl.networks.trace import Trace
from streamcl.recipes.lora.adapter import Adapter
from streamcl.recipes.settings import Settings
from streamcl.samples.labels import Label


class AdapterSchedule(UpdateSchedule):
    """A boundary is paid for with the update after it. A segment with no update joins the next."""

    def __init__(self, context: TrainContext, settings: Settings) -> None:
        super().__init__(context)
        assert isinstance(context.parts.adapter, Adapter)
        assert context.parts.segments
        self.adapter, self.segments = context.parts.adapter, context.parts.segments
        if self.adapter.seed_samples and self.trace.reenters:
            raise InvalidValueError(
                "this method reads gradients inside the backbone, which reentrant checkpointing "
                "hides; give checkpoint use_reentrant=False"
            )
        #: The first two are since the last renewal, and the third since a boundary that is unpaid.
        self.progress = Counters("updates", "ended_samples", "waited")
        pairs = [layer for layer in self.network.modules() if isinstance(layer, LowRank)]
        self.nbytes = sum(t.nbytes for pair in pairs for t in pair.state_dict().values())

    def tables(self) -> dict[str, Part]:
        return {"renewal": self.progress}

    def itemised(self, held: dict[str, int]) -> dict[str, int]:
        return held | {"weights": held["weights"] - self.nbytes, "adapters": self.nbytes}

    def on_sample(
        self, group: int, task: Label | None, byte_budget: ByteBudget, reservation: Reservation
    ) -> None:
        samples, progress = int(self.segments.samples), self.progress
        if boundary := self.segments.opens_with(group, task):
            progress.ended_samples += samples
        if progress.waited or (boundary and progress.updates):
            progress.waited += 1

    def due(self) -> Work | None:
        lacks_seeds = 0 < self.progress.waited < self.adapter.seed_samples
        return None if lacks_seeds else Work(self.flops_to_change(), self._update)

    def flops_to_change(self) -> int:
        if not self.progress.waited:
            return super().flops_to_change()
        renewal = self._renewal_price(self.network.inputs.longest(self.trace))
        return super().flops_to_change() + sum(renewal.values())

    def renew(self) -> None:
        restarts, average = self.adapter.restarts, self.train_step.average
        if restarts and average:  # What predicts is what gets merged.
            average.copy_to_live()
        with self.network.rng_scope.seed(int(self.segments.closed)).own(self.parts.draws):
            self.adapter.renew(int(self.progress.ended_samples), self.rng, self.try_seeds)
        if restarts:
            self.train_step.optimizer.reset()
            if average:
                average.copy_from_live()
        for counter in self.progress.state_dict().values():
            counter[...] = 0

    def _seed_loss(self) -> Tensor:
        seeds = self._seeds()
        features = self.network.features(seeds.fields, training=False)
        self.network.head.start_rows(features, seeds.targets)
        logits = self.network.head.padded(features, self.train_step.active(seeds.targets))
        return self.target.loss(logits, seeds.targets, seeds.fields, "sum")

    def try_seeds(self) -> list[tuple[Tensor, Tensor]]:
        passing: dict[nn.Module, tuple[Tensor, Tensor]] = {}

        def keep(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            passing[layer] = inputs[0].detach(), output

        with ExitStack() as hooks:
            for site in self.adapter.sites:
                hooks.enter_context(site.layer.register_forward_hook(keep))
            loss = self._seed_loss()
        inputs, outputs = zip(*(passing[site.layer] for site in self.adapter.sites), strict=True)
        gradients = torch.autograd.grad(loss, outputs, materialize_grads=True)
        by_sample = partial(_by_sample, self.adapter.seed_samples)
        return list(zip(map(by_sample, inputs), map(by_sample, gradients), strict=True))

    def _update(self) -> Iterator[Bill]:
        if self.progress.waited:
            trace = self.trace
            if self.adapter.seed_samples:
                trace = self.network.inputs.priced(trace, self._seeds().fields)
            yield Bill(self._renewal_price(trace))
            self.renew()
        yield from self.train_step.update()
        self.progress.updates += 1

    def _seeds(self) -> Batch:
        seeds = self.memory.latest(self.adapter.seed_samples)
        return replace(seeds, fields=self.network.inputs.collated(seeds.fields))

    def _renewal_price(self, trace: Trace) -> dict[str, int]:
        price = {"adapters": self.adapter.renewal_flops()}
        if rows := self.adapter.seed_samples:
            head_flops = 2 * rows * self.network.head.weight.numel()
            forward = trace.forward_flops_of(rows) + head_flops
            backward = trace.backward_flops_of(rows) + head_flops
            price["trials"] = forward + backward
        return price


def _by_sample(rows: int, tensor: Tensor) -> Tensor:
    return tensor.reshape(rows, -1, tensor.shape[-1]).float()
