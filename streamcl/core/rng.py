"""Torch's random numbers, from a learner's own generators.

Initialisers, dropout and RandAugment take no generator. So their operators are given one as they
are dispatched, in this thread alone, and the global generators are never touched.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from streamcl.core.devices import CPU
from streamcl.core.torch_private import (
    TorchDispatchMode,
    arguments_of,
    plain_attention,
    pop_mode,
    push_mode,
    tree_leaves,
    tree_map_only,
)


class RngScope:
    def __init__(self, device: torch.device = CPU, borrows: bool = False) -> None:
        self.device = device
        #: For a backbone that recomputes its dropout, which torch does from the global generators.
        self.borrows = borrows
        self.generators = {CPU: torch.Generator()}
        with suppress(RuntimeError):  # A device that has none gets its draws from the host.
            self.generators.setdefault(device, torch.Generator(device))

    def seed(self, seed: int) -> Self:
        for generator in self.generators.values():
            generator.manual_seed(seed)
        return self

    def own(self, needed: bool = True) -> AbstractContextManager[object]:
        """It slows every operator in the block, so a caller that draws nothing says so."""
        if not needed:
            return nullcontext()
        return self._borrowed() if self.borrows else self._redirected()

    @contextmanager
    def forked(self) -> Iterator[None]:
        """What a block draws is drawn again after it."""
        with ExitStack() as undo:
            for generator in self.generators.values():
                undo.callback(generator.set_state, generator.get_state())
            yield

    @contextmanager
    def _redirected(self) -> Iterator[None]:
        push_mode(_Redirect(self.generators))  # `with` would also set flags for every thread.
        try:
            with nullcontext() if self.device == CPU else UnfusedDropout():
                yield
        finally:
            pop_mode()

    @contextmanager
    def _borrowed(self) -> Iterator[None]:
        device, seed = self.device, int(torch.randint(2**62, (), generator=self.generators[CPU]))
        others = [other for other in self.generators if other != CPU]
        with torch.random.fork_rng(others, device_type=device.type if others else "cuda"):
            torch.default_generator.manual_seed(seed)
            if others:
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
            yield


def seeded(seed: int) -> AbstractContextManager[object]:
    """For making weights."""
    return RngScope().seed(seed).own()


@cache
def may_draw(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


class _Redirect(TorchDispatchMode):
    def __init__(self, generators: Mapping[torch.device, torch.Generator]) -> None:
        super().__init__()
        self.generators = generators

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not may_draw(operator):
            return operator(*args, **kwargs)
        if operator is torch.ops.aten.native_dropout.default and args[2] and args[1] < 1:
            x, kept = args[0], 1 - args[1]
            mask = self._draw(torch.ops.aten.bernoulli_.float, [torch.empty_like(x), kept], {})
            return x * (mask / kept), mask.bool()
        return self._draw(operator, args, kwargs)

    def _draw(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        packet, given = operator.overloadpacket, tree_leaves((args, kwargs))
        device = kwargs.get("device") or getattr(args[0], "device", CPU)
        own = any(isinstance(value, torch.Generator) for value in given)
        if own or device.type == "meta" or not _takes_generator(packet):
            return operator(*args, **kwargs)
        for place, generator in self.generators.items():
            if place.type == device.type:
                return packet(*args, **kwargs | {"generator": generator})
        # Most of these operators only fill a tensor, whose values are not worth a wait.
        fills = packet.__name__.endswith(("_", "_like")) and "rrelu" not in packet.__name__
        on_host = tree_map_only(Tensor, Tensor.cpu, args[fills:])
        on_host = [torch.empty_like(args[0], device=CPU), *on_host] if fills else on_host
        drawn = self._draw(operator, on_host, kwargs | dict.fromkeys({"device"} & {*kwargs}, CPU))
        for spec, tensor, written in zip(arguments_of(operator), args, on_host, strict=False):
            if spec.is_write:
                tensor.copy_(written.pin_memory(), non_blocking=True)
        in_place = drawn is on_host[0]
        return args[0] if in_place else drawn.pin_memory().to(device, non_blocking=True)


@cache
def _takes_generator(packet: Any) -> bool:
    overloads = (getattr(packet, name) for name in packet.overloads())
    return any(spec.name == "generator" for one in overloads for spec in arguments_of(one))


class UnfusedDropout(TorchFunctionMode):
    """A GPU's fused attention and recurrent layers drop out by the global generator alone."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is nn.functional.scaled_dot_product_attention:
            return _attention(*args, **kwargs)
        if function is nn.functional.multi_head_attention_forward and args[10]:
            # No mode sees the calls within it, but it fuses nothing if its weights are wanted.
            output, weights = function(*args, **kwargs | {"need_weights": True})
            return output, weights if kwargs["need_weights"] else None
        if function in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu):
            return _layer_by_layer(function, *args)
        return function(*args, **kwargs)


def _layer_by_layer(recur: Any, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    sizes = () if isinstance(rest[2], bool) else rest[:1]  # A packed sequence has them.
    start, weights, has_biases, layers, dropout, training, *options = rest[len(sizes) :]
    if not (dropout and training):
        return recur(x, *rest)
    starts = [start] if isinstance(start, Tensor) else start
    ends, count = [], len(weights) // layers
    for layer in range(layers):
        own = [state.chunk(layers)[layer] for state in starts]
        x, *end = recur(
            nn.functional.dropout(x, dropout) if layer else x,
            *sizes,
            own[0] if isinstance(start, Tensor) else own,
            weights[layer * count :][:count],
            *(has_biases, 1, 0.0, training, *options),
        )
        ends.append(end)
    return x, *map(torch.cat, zip(*ends, strict=True))


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *rest: Any, **options: Any
) -> Tensor:
    if not (rest[0] if rest else options.get("dropout_p")):
        attend = nn.functional.scaled_dot_product_attention
        return attend(query, key, value, attn_mask, *rest, **options)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0, -torch.inf).to(query.dtype)
    return plain_attention(query, key, value, attn_mask, *rest, **options)[0]
