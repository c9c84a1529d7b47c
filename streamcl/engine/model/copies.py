"""Copies of the weights that follow the live network's shape as classes arrive."""

import copy
from collections.abc import Collection
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from streamcl.core.copying import deep_copy
from streamcl.core.state import State, copy_saved
from streamcl.core.torch_private import foreach_copy_, foreach_lerp_
from streamcl.engine.model.network import Network

FLOPS_PER_VALUE = 3
_IN_HEAD = "head."


class ModelCopy:
    """A second network, with its own trained weights and norm statistics."""

    def __init__(self, live: Network, trained: Collection[str]) -> None:
        self.live = live
        tensors = _named_tensors(live)
        self.names = [
            n for n in tensors if n in trained or n.endswith((".running_mean", ".running_var"))
        ]
        self.head = copy.deepcopy(live.head)
        below = (name for name in self.names if not name.startswith(_IN_HEAD))
        self._pairs = {name: (_cloned(tensors[name]), tensors[name]) for name in below}
        self._pair_up()

    @cached_property
    def network(self) -> Network:
        """Made at first use, since some copies are only ever copied from."""
        live = self.live
        # The rest is shared with the live network, and takes no more bytes.
        fixed = (*_named_tensors(live).values(), live.inputs, live.trace, live.rng_scope)
        memo: dict[int, Any] = {id(part): part for part in fixed}
        memo |= {id(source): own for own, source in self._pairs.values()}
        memo |= zip(map(id, live.head.modules()), self.head.modules(), strict=True)
        return deep_copy(live, memo)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._own)

    @torch.no_grad()
    def copy_from_live(self) -> None:
        foreach_copy_(self._own, self._sources)

    @torch.no_grad()
    def copy_from(self, other: "ModelCopy") -> None:
        foreach_copy_(self._own, other._own)

    @torch.no_grad()
    def clear(self) -> None:
        for tensor in self._own:
            tensor.zero_()

    @torch.no_grad()
    def copy_to_live(self) -> None:
        foreach_copy_(self._sources, self._own)

    def grow(self, class_rows: int) -> None:
        """Follow the live head, which has already grown."""
        self.head.grow(class_rows)
        self._pair_up()

    def add_class(self) -> None:
        """Start the newest class from its live row."""
        head = self.head
        while head.classes < self.live.head.classes:
            head.weight.detach()[head.classes] = self.live.head.weight.detach()[head.classes]
            head.classes += 1

    def drop_class(self, index: int, into: int | None) -> None:
        self.head.drop_class(index, into)

    def state_dict(self) -> State:
        return {"tensors": dict(zip(self.names, self._own, strict=True))}

    def load_state_dict(self, state: State) -> None:
        self.head.classes = self.live.head.classes
        for name, tensor in zip(self.names, self._own, strict=True):
            copy_saved(tensor, state["tensors"][name], name)

    def _pair_up(self) -> None:
        own, sources = _named_tensors(self.head), _named_tensors(self.live.head)
        pairs = self._pairs | {_IN_HEAD + name: (own[name], sources[name]) for name in own}
        self._own, self._sources = ([pairs[name][side] for name in self.names] for side in (0, 1))


class ModelEma(ModelCopy):
    """A moving average of the weights. It predicts better than the live ones, which jitter."""

    def __init__(self, live: Network, trained: Collection[str], decay: float, span: float) -> None:
        super().__init__(live, trained)
        self.decay = decay
        self.span = span
        self.steps = 0

    @property
    def flops(self) -> int:
        return FLOPS_PER_VALUE * sum(tensor.numel() for tensor in self._own)

    @torch.no_grad()
    def update(self) -> None:
        """At first it reaches back over `span` of the updates, and never to the initial weights."""
        self.steps += 1
        weight = max(1 - self.decay, 1 / max(1, self.span * self.steps))
        foreach_lerp_(self._own, self._sources, weight)

    def state_dict(self) -> State:
        return {"steps": self.steps} | super().state_dict()

    def load_state_dict(self, state: State) -> None:
        self.steps = state["steps"]
        super().load_state_dict(state)


def _cloned(tensor: Tensor) -> Tensor:
    own = tensor.detach().clone()
    return nn.Parameter(own, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else own


def _named_tensors(network: nn.Module) -> dict[str, Tensor]:
    return {**dict(network.named_parameters()), **dict(network.named_buffers())}
