"""Fixing the lowest blocks for good, and storing their output, so that replay skips them."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from streamcl.core.devices import download, upload
from streamcl.core.errors import InvalidValueError
from streamcl.core.shape import Shape
from streamcl.engine.network import Network
from streamcl.engine.roles import Shortcut
from streamcl.memory.episodic import NOT_STORED, Batch
from streamcl.memory.store import Columns, Store
from streamcl.networks.layers import replaced_forwards
from streamcl.networks.operators import OperatorCounter
from streamcl.networks.trace import copied, first_that_runs
from streamcl.recipes.recipe import Model

#: At most this share of the blocks is fixed.
MOST_FIXED = 2 / 3
HIDDEN = "hidden"


class _ReachedError(Exception):
    """Ends a forward pass at the last fixed block."""


@dataclass(frozen=True)
class Chain:
    """Blocks that each hand one tensor of tokens to the next, as a vision transformer's do."""

    names: list[str]
    #: One sample's FLOPs before the first block, and then to the end of each.
    reached: list[int]
    #: Of one sample's tokens.
    shape: tuple[int, ...]


def chain_of(model: Model) -> Chain:
    owners = (re.match(r".*?\.\d+(?=\.)", block.parameters[0]) for block in model.trace.blocks)
    names = [owner[0] for owner in owners if owner]

    def follow(shape: Shape, device: str) -> Chain | None:
        module, calls, counter = copied(model.backbone, device), [], OperatorCounter()
        for name in names:
            block = module.get_submodule(name)
            block.register_forward_pre_hook(lambda _, xs: calls.append((xs[0], counter.flops)))
            block.register_forward_hook(lambda _, __, y: calls.append((y, counter.flops)))
        with torch.no_grad(), counter:
            module(torch.zeros(1, shape.channels, *shape[:2], device=device))
        tensors, flops = zip(*calls, strict=True)
        linked = all(a is b for a, b in zip(tensors[1::2], tensors[2::2], strict=False))
        if not (linked and len(calls) == 2 * len(model.trace.blocks) and tensors[0].ndim == 3):
            return None
        alike = all(isinstance(t, Tensor) and t.shape == tensors[0].shape for t in tensors)
        return Chain(names, [flops[0], *flops[1::2]], tensors[0].shape[1:]) if alike else None

    with suppress(InvalidValueError):
        if not model.trace.short and (chain := first_that_runs(follow, [model.trace.input_shape])):
            return chain
    raise InvalidValueError("fix_after needs a vision transformer, whose blocks form one chain")


class FixedPrefix(Shortcut):
    """Outputs are held as int8, scaled by token and by channel. They are never augmented."""

    item = "cache"
    arrays = ("depth", "updates", "outputs", "scales")
    #: 1 + the slot's row of `outputs`, or 0.
    columns: ClassVar[Columns] = {"cached_at": np.int32}

    def __init__(self, model: Model, after: int, nbytes: int) -> None:
        self.chain, self.after, self.batch_rows = chain_of(model), after, model.trace.rows
        tokens, width = self.chain.shape
        rows = nbytes // (tokens * width + 4 * (tokens + width))
        self.outputs = torch.zeros(rows, tokens, width, dtype=torch.int8)
        self.scales = torch.zeros(rows, tokens + width)
        self.depth, self.updates = np.zeros((), np.int64), np.zeros((), np.int64)

    def is_due(self) -> bool:
        """Count an update."""
        self.updates += 1
        return bool(self.updates == self.after)

    def fix(self, fisher: np.ndarray, flops_by_depth: list[int]) -> None:
        """At the depth that leaves the most Fisher information for each FLOP of an update."""
        most = int(MOST_FIXED * len(fisher))
        costs = [flops_by_depth[d] - self._skipped(d) for d in range(most + 1)]
        self.depth[...] = np.argmax(np.cumsum(fisher[::-1])[::-1][: most + 1] / costs)

    def saved_flops(self, missing: int) -> int:
        depth = int(self.depth)
        return self._skipped(depth) - missing * self.chain.reached[depth] if depth else 0

    @torch.no_grad()
    def lower_outputs(
        self, network: Network, batch: Batch, store: Store
    ) -> tuple[dict[str, Tensor], int]:
        slots, places = download(batch.slots), store.column("cached_at")
        stored, put = slots != NOT_STORED, partial(upload, device=network.device)
        rows = np.zeros(len(slots), np.int64)
        rows[stored] = places[slots[stored]]
        hidden = self.scales.new_zeros(len(slots), *self.chain.shape)
        held, missing = np.flatnonzero(rows), np.flatnonzero(rows == 0)
        hidden[put(held)] = self._read(put(rows[held] - 1))
        if len(missing):
            hidden[put(missing)] = self._run_lower(network, batch.take(put(missing)))
            new = missing[stored[missing]]
            new = new[np.unique(slots[new], return_index=True)[1]]
            free = self._free_rows(store)[: len(new)]
            self._write(put(free), hidden[put(new[: len(free)])])
            places[slots[new[: len(free)]]] = free + 1
        return {HIDDEN: hidden}, len(missing)

    @contextmanager
    def skipping(self, network: Network, feed: Any) -> Iterator[None]:
        blocks = map(network.backbone.get_submodule, self.chain.names[: self.depth])
        with replaced_forwards(dict.fromkeys(blocks, lambda *_, **__: feed[HIDDEN])):
            yield

    def erase(self, store: Store) -> None:
        free = upload(self._free_rows(store), self.scales.device)
        self.outputs.index_fill_(0, free, 0)
        self.scales.index_fill_(0, free, 0)

    def _write(self, rows: Tensor, hidden: Tensor) -> None:
        by_token = hidden.abs().mean(2, keepdim=True).clamp_(min=1e-12)
        by_channel = (hidden / by_token).abs().amax(1, keepdim=True).clamp_(min=1e-12) / 127
        self.outputs[rows] = (hidden / by_token / by_channel).round_().to(torch.int8)
        self.scales[rows] = torch.cat([by_token[:, :, 0], by_channel[:, 0]], 1)

    def _read(self, rows: Tensor) -> Tensor:
        by_token, by_channel = self.scales[rows].split(list(self.chain.shape), 1)
        return self.outputs[rows] * by_token[:, :, None] * by_channel[:, None]

    def _free_rows(self, store: Store) -> np.ndarray:
        users = np.bincount(store.column("cached_at"), minlength=len(self.outputs) + 1)
        return np.flatnonzero(users[1:] == 0)

    def _skipped(self, depth: int) -> int:
        return self.batch_rows * (self.chain.reached[depth] - self.chain.reached[0])

    def _run_lower(self, network: Network, batch: Batch) -> Tensor:
        def stop(_: nn.Module, __: object, output: Tensor) -> None:
            raise _ReachedError(output)

        with ExitStack() as hooks:
            last = network.backbone.get_submodule(self.chain.names[self.depth - 1])
            hooks.enter_context(last.register_forward_hook(stop))
            try:
                network.features(batch.fields, training=False)
            except _ReachedError as reached:
                return reached.args[0].float()
        raise RuntimeError("the last fixed block never ran")
