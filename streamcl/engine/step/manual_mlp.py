"""The default's update on features, without autograd. A test holds it to autograd's result."""

import math
from collections.abc import Iterator

import numpy as np

from streamcl.budget.ledger import Bill
from streamcl.engine.components import TrainContext
from streamcl.engine.interfaces import HostGradient, Readout
from streamcl.engine.step.train_step import Pricing, TrainStep
from streamcl.memory.retrieval import FreshFirst
from streamcl.networks.builtin import Mlp
from streamcl.samples.kind import INPUTS, HostLoss


class ManualMlpStep(TrainStep):
    @staticmethod
    def suits(context: TrainContext) -> bool:
        parts, network = context.parts, context.weights.network
        others = (parts.probe, parts.freezer, parts.adapter, parts.selector)
        return (
            type(network.backbone) is Mlp
            and (network.device.type, network.bf16) == ("cpu", False)
            and (type(parts.retriever), type(parts.readout)) == (FreshFirst, Readout)
            and (isinstance(parts.objective or context.target, HostGradient | HostLoss))
            and not (any(others) or parts.stream_rows or context.forced_depth)
        )

    def reprice(self) -> None:
        super().reprice()
        self.network.make_manual()
        self.context.weights.serving_network.make_manual()

    def update(self, rate_scale: float = 1.0, pricing: Pricing | None = None) -> Iterator[Bill]:
        store, retriever, manual = self.memory.store, self.parts.retriever, self.network.manual
        inputs, target, objective = self.network.inputs, self.context.target, self.parts.objective
        assert manual
        assert isinstance(retriever, FreshFirst)
        self._seed()  # Nothing here needs it, but the batches must be those of any other device.
        rows = self.network.trace.rows
        drawn = retriever.choose(store, min(rows, store.drawable), self.context.rng)
        retriever.count_uses(store, drawn)
        slots = drawn if len(drawn) == rows else np.resize(drawn, rows)
        batch = store.fields[INPUTS].numpy()[slots]
        outputs, saved = manual.forward(inputs.prepared_on_host(batch))
        if found := inputs.found(batch):
            outputs = outputs + self._wide(found, outputs.shape[1])
        price = self._with_tokens(self.prices.at_full_length(), found)
        if not math.isfinite(outputs.sum(dtype=np.float64)):
            yield from self._skip(price)
            return
        yield Bill(price, 0)
        if isinstance(objective, HostGradient):
            at_outputs = objective.gradient(outputs, store.labels[slots])
        else:
            assert isinstance(target, HostLoss)
            at_outputs = target.gradient(outputs, store.fields, slots)
        gradients = zip(self.optimizer.parameters, manual.backward(saved, at_outputs), strict=True)
        self.optimizer.step(dict(gradients), rate_scale)
        self._step_wide(found, drawn, at_outputs)
        self._finish()
