"""The adapters: the one that trains, a candidate, and the one that may answer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from streamcl.budget.ledger import Bill
from streamcl.core.devices import download, upload
from streamcl.core.errors import DivergedError
from streamcl.core.state import Counters, Part, State, copy_saved
from streamcl.engine.components import Parts, TrainContext
from streamcl.engine.model.network import Network
from streamcl.engine.model.weights import Weights
from streamcl.engine.step.train_step import TrainStep
from streamcl.memory.episodic import Batch, Memory
from streamcl.memory.store import QUARANTINED, SOURCE, Store, StorePart
from streamcl.networks.low_rank import AdaptedLinear, frozen_copy
from streamcl.recipes.adaptive.memory import NBYTES
from streamcl.recipes.kernel.points import on_the_sphere
from streamcl.samples.kind import INPUTS

#: A column for the samples that no adapter may train on yet, so that trials have some to go by.
HELD_OUT = "held_out"
#: The rate rises over this many steps, and later falls to that share: long steps suit the start,
#: and would stall a long stream.
WARM_UP_STEPS, MIN_RATE_SHARE = 10, 1 / 4
#: After how many steps it falls, and as which power of them.
TEXT_FALL, IMAGE_FALL = (300, 1 / 2), (200, 1)
#: With its two moments, its average and the two copies, an adapter takes this many times its size.
COPIES = 6


class _Trainable(Store):
    """The store as a retriever sees it: what may not be trained on counts as quarantined."""

    def __init__(self, store: Store) -> None:
        self.whole = store

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)

    @property
    def columns(self) -> dict[str, Any]:  # type: ignore[override]
        own = self.whole.columns
        return own | {QUARANTINED: own[HELD_OUT] | own.get(QUARANTINED, False) | (own[NBYTES] == 0)}


class _Excerpts(Memory):
    """Unpacks the inputs of the slots that were drawn."""

    def __init__(self, context: TrainContext) -> None:
        self.context, self.window, self.admission = context, 0, context.memory.admission
        self.store, self.weighing = _Trainable(context.memory.store), context.memory.weighing

    def replay(self, slots: Tensor, labels: Tensor, rows: int) -> Batch:
        context, store = self.context, self.store
        assert context.adapted
        inputs = context.adapted.inputs.excerpts(store.column(SOURCE)[download(slots)], context.rng)
        fields = {name: store.fields[name].index_select(0, slots) for name in context.target.fields}
        return Batch(fields | {INPUTS: upload(inputs, store.device)}, labels, slots)


class Adapters(Part):
    item = "adapters"

    def __init__(self, context: TrainContext, parts: Parts) -> None:
        assert context.adapted
        self.frozen, self.rng = context.weights.network, context.rng
        self.network, self.inputs, self.merges = context.adapted
        self.parts, self.weights, self.memory = parts, Weights(self.network), _Excerpts(context)
        self.layers = {
            name: layer
            for name, layer in self.network.backbone.named_modules()
            if isinstance(layer, AdaptedLinear)
        }
        for part in vars(parts).values():
            if isinstance(part, StorePart):
                context.memory.store.add_columns(part.columns)
        self.step = TrainStep(
            replace(context, parts=parts, weights=self.weights, memory=self.memory, prior=None),
            answers=False,
        )
        self.candidate, self.answering = map(self.step.add_copy, ("candidate", "answering"))
        self.counts = Counters("steps")
        self.tables = {**parts.stateful(), "counts": self.counts}
        self.merged_nbytes = sum(layer.weight.nbytes for layer in self.layers.values())
        #: What answers by the answering adapter. Its merged weights are made again on loading.
        self._encoder: Network | None = None
        self.restart()

    @property
    def can_train(self) -> bool:
        store = self.memory.store
        return store.size - store.column(QUARANTINED).sum() >= 2 * self.network.trace.rows

    def train(self) -> Iterator[Bill]:
        self.weights.add_classes(self.frozen.head.classes, self.rng)
        self.counts.steps += 1
        steps = int(self.counts.steps)
        early, power = IMAGE_FALL if self.inputs.augments else TEXT_FALL
        share = min(1, steps / WARM_UP_STEPS, max(MIN_RATE_SHARE, (early / steps) ** power))
        try:
            yield from self.step.update(share)
        except DivergedError:  # The head answers all the same.
            self.restart()

    @torch.no_grad()
    def restart(self) -> None:
        """The adapter that trains is as if it had seen no sample."""
        for layer in self.layers.values():
            layer.adapter.restart(self.rng)
        for table in self.network.head.parameters():
            table.zero_()
        assert self.step.average
        self.step.optimizer.reset()
        self.step.average.copy_from_live()
        self.step.average.steps, self.weights.skipped_in_a_row, self.counts.steps[...] = 0, 0, 0
        self.memory.store.column("uses")[:] = 0

    def set_aside(self) -> None:
        assert self.step.average
        self.candidate.copy_from(self.step.average)

    @torch.no_grad()
    def encoded(self, batch: np.ndarray) -> Tensor:
        """By the candidate."""
        with (network := self.candidate.network).running(training=False):
            fields = {INPUTS: upload(batch, network.device)}
            return on_the_sphere(self.inputs.features(network.backbone, fields).float())

    def flops(self, batch: np.ndarray) -> int:
        """Of `encoded`."""
        return self.inputs.flops(self.network.trace, batch)

    def merging_flops(self) -> int:
        rank = next(iter(self.layers.values())).adapter.down.out_features
        return self.merges * 2 * rank * self.merged_nbytes // 4

    @torch.no_grad()
    def encoder(self) -> Network:
        """With the answering adapter. Merged into a copy of the weights, it takes no more time."""
        frozen, own = self.frozen, self.answering.network.backbone
        if not self._encoder:
            is_alike = self.inputs.shape == frozen.inputs.shape and self.merges
            self._encoder = Network(
                frozen_copy(frozen.backbone) if self.merges else own,
                frozen.head,
                frozen.trace if is_alike else self.network.trace,
                self.inputs,
                frozen.bf16,
            )
            self._encoder.quantises = frozen.quantises
        for name, layer in self.layers.items() if self.merges else ():
            pair: Any = own.get_submodule(f"{name}.adapter")
            weight = torch.addmm(layer.weight, *pair.factors())
            merged = nn.Parameter(weight.T if layer.transposed else weight, requires_grad=False)
            self._encoder.backbone.get_submodule(name).weight = merged
        return self._encoder

    def drop_encoder(self) -> None:
        self.answering.clear()
        self._encoder = None

    def nbytes(self, class_rows: int) -> int:
        held = sum(self.weights.nbytes_by_item(class_rows).values())
        shared = (*self.frozen.backbone.parameters(), *self.network.buffers())
        tables = sum(table.nbytes(class_rows) for table in self.tables.values())
        merged = self.merges * self.merged_nbytes
        return held - sum(tensor.nbytes for tensor in shared) + tables + merged

    def grow(self, class_rows: int) -> None:
        self.weights.grow(class_rows)
        self.step.reprice()
        for table in self.tables.values():
            table.grow(class_rows)

    def drop_class(self, index: int, into: int | None) -> None:
        """The frozen network's head has lost it already."""
        self.weights.add_classes(self.frozen.head.classes + 1, self.rng)
        self.weights.drop_class(index, into)
        for table in self.tables.values():
            table.drop_class(index, into)

    def move_to(self, device: torch.device) -> None:
        for table in self.tables.values():
            table.move_to(device)

    def state_dict(self) -> State:
        """Without the frozen weights, which the learner saves once."""
        state = self.weights.state_dict() | {"network": dict(self.step.optimizer.parameters)}
        return state | {name: table.state_dict() for name, table in self.tables.items()}

    def load_state_dict(self, state: State) -> None:
        self.weights.add_classes(self.frozen.head.classes, self.rng)
        for name, weight in self.step.optimizer.parameters.items():
            copy_saved(weight, state["network"][name], name)
        self.weights.load_followers(state)
        for name, table in self.tables.items():
            table.load_state_dict(state[name])
