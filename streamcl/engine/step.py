"""The one training step. Every method that learns by gradients runs it.

An update draws a batch, runs forward, reads the device once, and runs backward. `_forward` and
`_backward` keep fixed shapes and never wait for the device, so that CUDA graphs can hold them.
"""

from collections.abc import Hashable, Mapping
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from streamcl.backbones.trace import Trace
from streamcl.budget.ledger import Ledger
from streamcl.core.part import Part, State
from streamcl.core.runtime import download, seeded, upload
from streamcl.engine.base import Engine
from streamcl.engine.graphs import CudaRecorder, Feed, Forward, Graphs, TensorGroups
from streamcl.engine.network import Network
from streamcl.engine.optimizer import Optimizer
from streamcl.engine.parts import Parts
from streamcl.engine.prices import price_updates
from streamcl.engine.shadow import Shadow, WeightAverage
from streamcl.memory.episodic import Batch


class Trainer(Engine):
    def __init__(
        self, network: Network, trace: Trace, parts: Parts, forced_depth: int | None
    ) -> None:
        super().__init__(network, trace, parts.memory(network.device, network.sample_dtype))
        self.parts = parts
        self.forced_depth = forced_depth
        self.blocks = [[f"backbone.{name}" for name in block.parameters] for block in trace.blocks]
        self.head_names = [name for name, _ in network.head.named_parameters("head")]
        trained = self._live_weights(0)
        self.optimizer = Optimizer({n: network.get_parameter(n) for n in trained}, parts.rates)
        decay = parts.weight_average
        self.average = WeightAverage(network, trained, decay, parts.average_span) if decay else None
        self.shadows: dict[str, Shadow] = {"average": self.average} if self.average else {}
        graphed = parts.cuda_graphs and network.fixed_shapes and network.device.type == "cuda"
        self.graphs = Graphs(partial(CudaRecorder, network.device) if graphed else None)
        self._reprice()

    @property
    def predictor(self) -> Network:
        return self.average.network if self.average else self.network

    @property
    def features_are_fixed(self) -> bool:
        return not (self.blocks or self.network.keeps_running_statistics)

    def logits(self, features: Tensor) -> Tensor:
        return self.parts.readout.logits(self.predictor.head, features)

    def spend(self, ledger: Ledger, rng: Generator) -> None:
        while ledger.covers(self.flops_to_change()):
            self.step(ledger, rng)

    def step(self, ledger: Ledger, rng: Generator) -> None:
        with seeded(int(rng.integers(2**63)), self.network.device):
            batch, drawn = self._draw(rng)
            feed = self._feed(batch, rng)
            forward = self.graphs.forward(self._forward, feed, self._layout(), self._changing)
            depth = self._read_back(forward, drawn)
            ledger.pay_step(self._price(depth, feed["images"].shape[1]), depth)
            self.graphs.backward(partial(self._backward, forward, depth), depth, self._changing)
        if self.average:
            self.average.update()

    def full_flops(self) -> int:
        """The price of an update with nothing frozen."""
        return self.flops_by_depth[0] + sum(self._varying_price().values())

    def flops_to_change(self) -> int:
        """The most that the next update can cost. It starts only when this much is saved up."""
        return self.flops_by_depth[self.forced_depth or 0] + sum(self._varying_price().values())

    def tables(self) -> dict[str, Part]:
        return self.parts.stateful()

    def grow(self, class_rows: int) -> None:
        super().grow(class_rows)
        for name, parameter in self.network.head.named_parameters("head"):
            self.optimizer.adopt(name, parameter)
        for shadow in self.shadows.values():
            shadow.grow(class_rows)
        self._reprice()

    def add_class(self, rng: Generator) -> None:
        super().add_class(rng)
        for shadow in self.shadows.values():
            shadow.add_class()

    def nbytes_by_item(self, class_rows: int) -> dict[str, int]:
        more = self._more_head_nbytes(class_rows)
        copies = {name: shadow.nbytes + more for name, shadow in self.shadows.items()}
        return super().nbytes_by_item(class_rows) | {
            "weight_average": copies.pop("average", 0),
            "weight_copies": sum(copies.values()),
            "optimizer": self.optimizer.nbytes + 2 * more,
        }

    def state_dict(self) -> State:
        return super().state_dict() | {
            "optimizer": self.optimizer.state_dict(),
            **{name: shadow.state_dict() for name, shadow in self.shadows.items()},
        }

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.optimizer.load_state_dict(state["optimizer"])
        for name, shadow in self.shadows.items():
            shadow.load_state_dict(state[name])

    def _add_shadow(self, name: str) -> Shadow:
        self.shadows[name] = Shadow(self.network, self.optimizer.parameters)
        return self.shadows[name]

    def _draw(self, rng: Generator) -> tuple[Batch, Tensor | None]:
        """The batch, and the retriever's slots if it wants them back."""
        memory, trial, retriever = self.memory, self.parts.trial, self.parts.retriever
        count = self.trace.rows - memory.window
        if not count:
            return memory.newest(), None
        wanted = trial.candidates if trial else count
        slots, labels = retriever.draw(memory.store, min(wanted, memory.store.size), rng)
        batch = memory.replay(slots, labels, wanted)
        if memory.window:
            newest = memory.newest()
            if trial:
                weights = self.optimizer.parameters
                batch = trial.most_interfered(self.network, weights, newest, batch, count)
            batch = newest.followed_by(batch)
        return batch, slots if retriever.counts_uses else None

    def _feed(self, batch: Batch, rng: Generator) -> dict[str, Tensor]:
        device = self.network.device
        feed = {
            "images": self.parts.augment(self.network.trimmed(batch.images), rng),
            "targets": batch.targets,
            "slots": batch.slots,
            "active": self._active(batch.targets),
            "rate_scale": torch.full((), self._rate_scale(), device=device),
        }
        if self.parts.freezer:
            feed["flops_by_depth"] = upload(np.array(self.flops_by_depth, np.float64), device)
        return feed

    def _active(self, targets: Tensor) -> Tensor:
        """The classes that compete in the loss."""
        head = self.network.head
        return upload(np.arange(len(head.weight)) < head.classes, self.network.device)

    def _forward(self, feed: Feed) -> Forward:
        probe, freezer = self.parts.probe, self.parts.freezer
        with probe.recording() if probe else nullcontext() as probed:
            features = self.network.features(feed["images"], training=True)
        loss = self._loss(self._logits(features, feed), feed)
        depth = None
        if freezer:
            (gradient,) = torch.autograd.grad(loss, features, retain_graph=True)
            depth = freezer.depth(gradient.square().sum(), feed["flops_by_depth"])
        return Forward(feed, loss, features, depth, probed)

    def _read_back(self, forward: Forward, drawn: Tensor | None) -> int:
        """The update's one read from the device. Returns the freeze depth."""
        segments, depth = self.parts.segments, forward.depth
        loss = forward.loss.detach() if segments and segments.watches_loss else None
        # float64 holds all three exactly.
        wanted = [tensor.view(-1).double() for tensor in (drawn, loss, depth) if tensor is not None]
        values = download(torch.cat(wanted)) if wanted else np.zeros(0)
        slots, values = np.split(values, [0 if drawn is None else len(drawn)])
        if drawn is not None:
            self.parts.retriever.count_uses(self.memory.store, slots.astype(np.int64))
        if segments and loss is not None:
            segments.observe(float(values[0]))
        if self.forced_depth is not None:
            return self.forced_depth
        return 0 if depth is None else int(values[-1])

    def _backward(self, forward: Forward, depth: int, keep_graph: bool) -> None:
        parts, targets = self.parts, forward.feed["targets"]
        # Autograd prunes the graph below these weights. Clearing `requires_grad` after the
        # forward pass would skip nothing.
        gradients = self.optimizer.gradients(forward.loss, self._live_weights(depth), keep_graph)
        if parts.probe and forward.probed is not None:
            parts.retriever.observe(targets, parts.probe.sketch(forward.probed, depth))
        if parts.freezer and depth < len(self.blocks):
            parts.freezer.observe(depth, self._squared_norms(gradients, depth))
        parts.readout.observe(forward.features.detach(), targets)
        self._apply(gradients, forward.feed)

    def _apply(self, gradients: dict[str, Tensor], feed: Feed) -> None:
        self.optimizer.step(gradients, feed["rate_scale"])

    def _live_weights(self, depth: int) -> list[str]:
        return [name for block in self.blocks[depth:] for name in block] + self.head_names

    def _squared_norms(self, gradients: Mapping[str, Tensor], depth: int) -> Tensor:
        blocks = self.blocks[depth:]
        # A weight that this batch did not reach has no gradient.
        zero = gradients["head.weight"].new_zeros(1)
        norms = torch._foreach_norm([gradients.get(n, zero) for block in blocks for n in block])
        by_block = torch.stack(norms).split([len(block) for block in blocks])
        return torch.stack(torch._foreach_norm(by_block)).square()

    def _layout(self) -> Hashable:
        """Changes whenever a tensor that the graphs use is replaced."""
        return len(self.network.head.weight), self.memory.store.capacity, self.memory.store.shape

    def _changing(self) -> TensorGroups:
        """Every tensor that `_forward` or `_backward` changes."""
        tables = [table.state_dict() for table in self.tables().values()]
        statistics = [v for t in (*tables, self.memory.store.columns) for v in t.values()]
        return [
            list(self.optimizer.parameters.values()),
            list(self.network.buffers()),
            *(list(table.values()) for table in self.optimizer.state_dict().values()),
            [tensor for tensor in statistics if isinstance(tensor, Tensor)],
        ]

    def _logits(self, features: Tensor, feed: Feed) -> Tensor:
        return self.network.head.padded(features, feed["active"])

    def _loss(self, logits: Tensor, feed: Feed) -> Tensor:
        batch = Batch(feed["images"], feed["targets"], feed["slots"], self.memory.window)
        return self.parts.objective.loss(logits, feed["active"], batch, self.memory.store)

    def _rate_scale(self) -> float:
        return 1.0

    def _price(self, depth: int, length: int) -> dict[str, int]:
        """`prices` are for the longest texts, and a batch pays for its own `length`."""
        price = self.prices[depth] | self._varying_price()
        longest, real = self.trace, self.trace.at(length)
        price["forward"] -= longest.forward_flops - real.forward_flops
        price["backward"] -= longest.backward_by_depth[depth] - real.backward_by_depth[depth]
        return price

    def _varying_price(self) -> dict[str, int]:
        return {"retrieval": self.parts.retriever.flops(self.memory.store, self.trace.rows)}

    def _reprice(self) -> None:
        self.prices = price_updates(self.trace, self.parts, self.optimizer, self.average)
        self.flops_by_depth = [sum(price.values()) for price in self.prices]
