"""The default's update on features, without autograd. A test holds it to autograd's result."""

import math
from collections.abc import Iterator

import numpy as np

from streamcl.budget.ledger import Bill
from streamcl.engine.kit import Rig
from streamcl.engine.passes import Passes, Pricing
from streamcl.engine.roles import HostGradient, Readout
from streamcl.memory.retrieval import FreshFirst
from streamcl.networks.builtin import Mlp
from streamcl.samples.kind import INPUTS, HostLoss


class LeanPasses(Passes):
    @staticmethod
    def suits(rig: Rig) -> bool:
        parts, network = rig.parts, rig.weights.network
        others = (parts.probe, parts.freezer, parts.adapter, parts.screening)
        return (
            type(network.backbone) is Mlp
            and (network.device.type, network.bf16) == ("cpu", False)
            and (type(parts.retriever), type(parts.readout)) == (FreshFirst, Readout)
            and (isinstance(parts.objective or rig.target, HostGradient | HostLoss))
            and not (any(others) or parts.stream_rows or rig.forced_depth)
        )

    def reprice(self) -> None:
        super().reprice()
        self.network.make_lean()
        self.rig.weights.predictor.make_lean()

    def update(self, rate_scale: float = 1.0, pricing: Pricing | None = None) -> Iterator[Bill]:
        store, retriever, lean = self.memory.store, self.parts.retriever, self.network.lean
        inputs, target, objective = self.network.inputs, self.rig.target, self.parts.objective
        assert lean
        self._seed()  # Nothing here needs it, but the batches must be those of any other device.
        rows = self.network.trace.rows
        slots = retriever.draw(store, min(rows, store.drawable), self.rig.rng)[0].numpy()
        retriever.count_uses(store, slots)
        slots = slots if len(slots) == rows else np.resize(slots, rows)
        outputs, saved = lean.forward(inputs.prepared_on_host(store.fields[INPUTS].numpy()[slots]))
        price = self.prices.at_full_length()
        if not math.isfinite(outputs.sum(dtype=np.float64)):
            yield from self._skip(price)
            return
        yield Bill(price, 0)
        if isinstance(objective, HostGradient):
            at_outputs = objective.gradient(outputs, store.labels[slots])
        else:
            assert isinstance(target, HostLoss)
            at_outputs = target.gradient(outputs, store.fields, slots)
        gradients = zip(self.optimizer.parameters, lean.backward(saved, at_outputs), strict=True)
        self.optimizer.step(dict(gradients), rate_scale)
        self._finish()
