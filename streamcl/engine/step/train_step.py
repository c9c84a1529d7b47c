"""One batch, forward and backward. Every method that learns by gradients runs this.

An update draws a batch, runs forward, reads the device once, and runs backward. `_forward` and
`_backward` keep fixed shapes and never wait for the device, so that CUDA graphs can hold them.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from streamcl.budget.ledger import Bill, Items
from streamcl.core.devices import download, download_all, upload
from streamcl.core.errors import DivergedError
from streamcl.core.torch_private import foreach_norm
from streamcl.engine.augment import randaugment
from streamcl.engine.components import TrainContext
from streamcl.engine.model.copies import ModelCopy, ModelEma
from streamcl.engine.model.optimizer import Optimizer
from streamcl.engine.monitor.novelty import Novelty
from streamcl.engine.step.cuda_graphs import CudaRecorder, Feed, Forward, Graphs, TensorGroups
from streamcl.engine.step.prices import UpdatePrices
from streamcl.memory.episodic import Batch
from streamcl.memory.recorder import Recorder
from streamcl.networks.binned import binned_layer
from streamcl.rules.vocabulary import Found
from streamcl.samples.kind import FRESH, INPUTS, WEIGHTS, Fields

#: From the freeze depth and the batch that ran, to the update's price.
Pricing = Callable[[int, Fields], Items]
#: After this many updates in a row that were not finite, learning raises.
MAX_SKIPPED = 10


class TrainStep:
    def __init__(
        self, context: TrainContext, novelty: Novelty | None = None, answers: bool = True
    ) -> None:
        """Without `answers`, the average of its weights is only copied from."""
        self.context, self.parts, self.memory = context, context.parts, context.memory
        self.network = network = context.weights.network
        self.forced_depth = context.forced_depth
        self.blocks = [
            [f"backbone.{name}" for name in block.parameters] for block in network.trace.blocks
        ]
        self.train_also([name for name, _ in network.head.named_parameters("head")])
        self.average, self._has_bins = None, bool(binned_layer(network.backbone))
        #: Told where each batch's samples lie.
        self.novelty = novelty
        buffers = network.named_buffers()
        self._variances = [buffer for name, buffer in buffers if name.endswith(".running_var")]
        options = self.parts.optimization
        if decay := options.ema_decay:
            trained, span = self.optimizer.parameters, options.ema_span
            self.average = ModelEma(network, trained, decay, span)
            context.weights.model_copies["average"] = self.average
            if answers:
                context.weights.serving_network = self.average.network
        recomputes = network.rng_scope.borrows or network.trace.reenters
        capturable = network.inputs.fixed_shapes and not recomputes
        graphed = options.cuda_graphs and capturable and network.device.type == "cuda"
        recorder = partial(CudaRecorder, network.rng_scope) if graphed else None
        self.graphs = Graphs(recorder, network.rng_scope)
        self.reprice()

    def max_flops(self) -> int:
        return self.prices.maximum(self.forced_depth or 0)

    def train_also(self, names: list[str]) -> None:
        """Beside the blocks: these weights, which never freeze. The optimizer starts afresh."""
        self.never_frozen = names
        trained = {name: self.network.get_parameter(name) for name in self._live_weights(0)}
        self.optimizer = self.context.weights.optimizer = Optimizer(
            trained, self.parts.optimization.rates
        )

    def add_copy(self, name: str) -> ModelCopy:
        self.context.weights.model_copies[name] = ModelCopy(self.network, self.optimizer.parameters)
        return self.context.weights.model_copies[name]

    def reprice(self) -> None:
        self.prices = UpdatePrices(self.context, self.optimizer, self.average)

    def update(self, rate_scale: float = 1.0, pricing: Pricing | None = None) -> Iterator[Bill]:
        """The bill comes between the passes, when the freeze depth is known."""
        parts, scope = self.parts, self.network.rng_scope.seed(self._seed())
        with self.context.weights.unobserved():
            with scope.own(parts.draws or parts.augment is randaugment):
                batch, drawn = self._draw()
                feed = self._feed(batch, rate_scale) | self._freshness(drawn)
            if found := self.network.inputs.found(feed[INPUTS]):
                wide = self._wide(found, len(self.network.head.weight))
                feed["wide"] = upload(wide, self.network.device).requires_grad_()
            forward = self.graphs.forward(self._forward, feed, self._layout(), self._changing)
            is_finite, depth, slots, at_wide = self._read_back(forward, drawn)
            price = self._with_tokens((pricing or self.prices.of)(depth, feed), found)
            if is_finite:
                yield Bill(price, depth)
                self.graphs.backward(partial(self._backward, forward, depth), depth, self._changing)
        if not is_finite:
            yield from self.skip(price)
            return
        with self.network.rng_scope.own(parts.draws):
            parts.readout.observe(forward.features.detach(), forward.feed["targets"])
        self._step_wide(found, slots, at_wide)
        self._finish()

    def _wide(self, found: Found, outputs: int) -> np.ndarray:
        vocabulary = self.network.inputs.vocabulary
        assert vocabulary
        return vocabulary.outputs(found, self.network.trace.rows, outputs, training=True)

    def _with_tokens(self, price: Items, found: Found | None) -> Items:
        return {**price, "vocabulary": self.prices.of_tokens(len(found.rows))} if found else price

    def _step_wide(self, found: Found | None, slots: np.ndarray, at_outputs: np.ndarray) -> None:
        """`slots` are empty where the retriever counts no uses."""
        if found and (vocabulary := self.network.inputs.vocabulary):
            is_fresh = np.zeros(rows := self.network.trace.rows, np.bool_)
            if len(slots):
                is_fresh[: len(slots)] = self.memory.store.column("uses")[slots] == 1
            at_outputs = at_outputs.reshape(rows, -1)[:, : self.network.head.classes]
            vocabulary.step(found, np.nan_to_num(at_outputs), is_fresh)

    def _seed(self) -> int:
        return int(self.context.rng.integers(2**63))

    def _finish(self) -> None:
        if self.average:
            self.average.update()
        self.context.weights.skipped_in_a_row = 0

    def skip(self, price: Items) -> Iterator[Bill]:
        """Whatever the forward pass has spoilt is made finite again."""
        done = {item: price.get(item, 0) for item in ("forward", "retrieval", "teacher", "search")}
        yield Bill(done, event="skipped_steps")
        for tensor in chain(*self._changing()):
            if tensor.is_floating_point():
                tensor.detach().nan_to_num_(0, 1, -1)
        self.context.weights.skipped_in_a_row += 1
        if self.context.weights.skipped_in_a_row >= MAX_SKIPPED:
            raise DivergedError(
                f"the last {MAX_SKIPPED} updates were not finite, and were skipped; lower the "
                "learning rate, and start from an earlier checkpoint or afresh"
            )

    def active(self, targets: Tensor) -> Tensor:
        """The classes that compete in the loss."""
        head, segments, device = self.network.head, self.parts.segments, self.network.device
        if segments and not self.memory.admission:
            # With no replay, absent classes would only ever be pushed down, so they sit out.
            return upload(segments.arriving.copy(), device).index_fill_(0, targets, True)
        return upload(np.arange(len(head.weight)) < head.classes, device)

    def _draw(self) -> tuple[Batch, Tensor | None]:
        """The batch, and the retriever's slots if it wants them back."""
        memory, selector, retriever = self.memory, self.parts.selector, self.parts.retriever
        count = self.network.trace.rows - memory.window
        if not count:
            return memory.newest(), None
        if not (selector or memory.window) and self.network.inputs.buckets > 1:
            batch = self._of_like_length(count)
            return batch, batch.slots[: memory.store.drawable] if retriever.counts_uses else None
        wanted = selector.candidates if selector else count
        held = min(wanted, memory.store.drawable)
        slots, labels = retriever.draw(memory.store, held, self.context.rng)
        batch = memory.replay(slots, labels, wanted)
        if memory.window:
            newest = memory.newest()
            if selector:
                batch = selector.pick(self.network, self.optimizer.parameters, newest, batch, count)
            batch = newest.followed_by(batch)
        return batch, slots if retriever.counts_uses else None

    def _of_like_length(self, count: int) -> Batch:
        """One of several batches, at random, so that each drawn sample is as likely to be in it."""
        store, inputs, rng = self.memory.store, self.network.inputs, self.context.rng
        buckets = max(1, min(inputs.buckets, (drawable := store.drawable) // count))
        drawn = self.parts.retriever.draw(store, min(buckets * count, drawable), rng, buckets)
        batch = self.memory.replay(*drawn, buckets * count)
        if buckets == 1:
            return batch
        order = inputs.lengths(batch.fields).argsort(stable=True)
        return batch.take(order.view(buckets, count)[rng.integers(buckets)])

    def _feed(self, batch: Batch, rate_scale: float) -> dict[str, Tensor]:
        parts, device = self.parts, self.network.device
        notes = self.context.target.notes() | (
            self.prices.teacher.notes() if self.prices.teacher else {}
        )
        if parts.freezer:
            notes["flops_by_depth"] = np.array(self.prices.flops_by_depth, np.float64)
        if (weighing := self.memory.weighing).is_on:
            groups, slots = (a.astype(np.int64) for a in download_all(batch.targets, batch.slots))
            weights = weighing.in_loss(groups.tolist(), self.memory.store.weights(slots))
            notes[WEIGHTS] = weights.astype(np.float32)
        fields = self.network.inputs.collated(batch.fields)
        if self.network.inputs.line:
            fields = self.context.target.less(
                fields, self.network.inputs.along_line(fields[INPUTS])
            )
        inputs, moves = parts.augment(fields[INPUTS], self.context.rng)
        if parts.optimization.augment_head:
            notes["moves"] = moves
        return {
            **fields,
            INPUTS: inputs,
            "targets": batch.targets,
            "slots": batch.slots,
            "active": self.active(batch.targets),
            "rate_scale": torch.full((), rate_scale, device=device),
            **{name: upload(values, device) for name, values in notes.items()},
        }

    def _freshness(self, drawn: Tensor | None) -> dict[str, Tensor]:
        """For the gains on a table's bins."""
        if drawn is None or not self._has_bins:
            return {}
        is_fresh = np.zeros(self.network.trace.rows, np.bool_)
        is_fresh[: len(drawn)] = self.memory.store.column("uses")[download(drawn)] == 0
        return {FRESH: upload(is_fresh, self.network.device)}

    def _forward(self, feed: Feed) -> Forward:
        probe, freezer, depth = self.parts.probe, self.parts.freezer, None
        recorder, losses = self.parts.recorder, None
        with probe.recording() if probe else nullcontext() as probed:
            features = self.network.features(feed, training=True)
        with self.network.rng_scope.own(self.parts.draws):
            loss = self._loss(logits := self._logits(features, feed), feed)
            if recorder and recorder.reads_losses:
                losses = self.context.target.loss(logits.detach(), feed["targets"], feed, "none")
            if freezer:
                (gradient,) = torch.autograd.grad(loss, features, retain_graph=True)
                depth = freezer.depth(gradient.square().sum(), feed["flops_by_depth"])
            wide = feed.get("wide")
            at_wide = (
                None if wide is None else torch.autograd.grad(loss, wide, retain_graph=True)[0]
            )
        return Forward(feed, loss, features, depth, probed, at_wide, losses)

    def _logits(self, features: Tensor, feed: Feed) -> Tensor:
        head, targets, active = self.network.head, feed["targets"], feed["active"]
        head.start_rows(features, targets)
        logits = head.padded(features, active)
        if "wide" in feed:
            logits = logits + feed["wide"]
        if "moves" in feed:
            logits = logits + head.augment_logits(features, feed["moves"])
        return logits

    def _loss(self, logits: Tensor, feed: Feed) -> Tensor:
        targets, active = feed["targets"], feed["active"]
        if not self.parts.objective and WEIGHTS in feed:
            return (self.context.target.loss(logits, targets, feed, "none") * feed[WEIGHTS]).mean()
        if not self.parts.objective:
            return self.context.target.loss(logits, targets, feed)
        batch = Batch(feed, targets, feed["slots"], self.memory.window)
        return self.parts.objective.loss(logits, active, batch, self.memory.store)

    def _read_back(
        self, forward: Forward, drawn: Tensor | None
    ) -> tuple[bool, int, np.ndarray, np.ndarray]:
        """The one read from the device: whether it is finite, its depth, slots and `at_wide`."""
        labels = forward.feed["targets"]
        # A variance can overflow and leave the loss finite.
        variances = torch.cat(self._variances).sum() if self._variances else None
        embeddings = normalize(forward.features.detach()) if self.novelty else None
        recorder = self.parts.recorder
        loss, variance, slots, chosen, seen, of, at_wide, *records = download_all(
            forward.loss,
            variances,
            drawn,
            forward.depth,
            embeddings,
            labels if self.novelty else None,
            forward.at_wide,
            forward.feed["slots"] if recorder else None,
            forward.losses,
            forward.features if recorder and recorder.reads_features else None,
        )
        if len(slots := slots.astype(np.int64)):
            self.parts.retriever.count_uses(self.memory.store, slots)
        if not math.isfinite(loss[0] + variance.sum()):
            return False, 0, slots, at_wide
        if self.novelty:
            self.novelty.observe(seen.reshape(len(of), -1).astype(np.float32), of.astype(np.int32))
        if recorder:
            self._record(recorder, records[0].astype(np.int64), *records[1:])
        depth = int(chosen.sum()) if self.forced_depth is None else self.forced_depth
        return True, depth, slots, at_wide

    def _record(self, recorder: Recorder, slots: np.ndarray, *shown: np.ndarray) -> None:
        recorder.record(store := self.memory.store, slots, *shown)
        for part in (self.parts.retriever, self.parts.admission):
            if part and part.reads:
                part.replayed(store, np.unique(slots[slots >= 0]))

    def _backward(self, forward: Forward, depth: int, keep_graph: bool) -> None:
        parts, targets = self.parts, forward.feed["targets"]
        # Autograd prunes the graph below these weights. Clearing `requires_grad` after the
        # forward pass would skip nothing.
        live, reenters = (
            self._live_weights(depth),
            self.network.trace.reenters and self.blocks[depth:],
        )
        gradients = self.optimizer.gradients(forward.loss, live, keep_graph, bool(reenters))
        _make_finite(list(gradients.values()), may_ask=not keep_graph)
        with self.network.rng_scope.own(parts.draws):
            if parts.probe and forward.probed is not None:
                parts.retriever.observe(targets, parts.probe.sketch(forward.probed, depth))
            if parts.freezer and depth < len(self.blocks):
                parts.freezer.observe(depth, self._squared_norms(gradients, depth))
            if parts.adapter:
                parts.adapter.steer(gradients)
            self.optimizer.step(gradients, forward.feed["rate_scale"])
            if parts.adapter:
                parts.adapter.settle(gradients)

    def _live_weights(self, depth: int) -> list[str]:
        return [name for block in self.blocks[depth:] for name in block] + self.never_frozen

    def _squared_norms(self, gradients: Mapping[str, Tensor], depth: int) -> Tensor:
        blocks = self.blocks[depth:]
        # A weight that this batch did not reach has no gradient.
        zero = self.network.head.weight.new_zeros(1)
        norms = foreach_norm([gradients.get(n, zero) for block in blocks for n in block])
        by_block = torch.stack(norms).split([len(block) for block in blocks])
        return torch.stack(foreach_norm(by_block)).square()

    def _layout(self) -> Hashable:
        """Changes whenever the graphs' work does, or a tensor that they use is replaced."""
        rows = len(self.network.head.weight)
        allocations, weighs = self.memory.store.allocations, self.memory.weighing.is_on
        return rows, allocations, self.prices.teacher_passes, weighs

    def _changing(self) -> TensorGroups:
        """Every tensor that `_forward` or `_backward` changes."""
        tables = [table.state_dict() for table in self.parts.stateful().values()]
        statistics = [v for t in (*tables, self.memory.store.columns) for v in t.values()]
        return [
            list(self.optimizer.parameters.values()),
            list(self.network.buffers()),
            *(list(table.values()) for table in self.optimizer.state_dict().values()),
            [tensor for tensor in statistics if isinstance(tensor, Tensor)],
        ]


def _make_finite(gradients: list[Tensor], may_ask: bool) -> None:
    """A finite loss can have a gradient that is not. Only a CPU can ask first, without a wait."""
    on_cpu = may_ask and gradients and gradients[0].is_cpu
    if on_cpu and math.isfinite(torch.stack(foreach_norm(gradients)).sum()):
        return
    for gradient in gradients:
        gradient.nan_to_num_(0, 0, 0)
