"""The price of any path, put together from one trace of the pretrained one."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from streamcl.core.errors import InvalidValueError
from streamcl.core.shape import Shape
from streamcl.networks.operators import OperatorCounter
from streamcl.networks.trace import Trace, first_that_runs, pool_features
from streamcl.recipes.artihippo.layers import ExpertLayer, Gate, TaskTokens

_ROWS = 2


class Use(NamedTuple):
    """What a path does in a block that it does not skip."""

    #: The low-rank updates that it runs.
    updates: int
    #: Whether the last of them trains or, where there are none, the whole layer.
    trains: bool


@dataclass(frozen=True)
class BlockCosts:
    """FLOPs for one image."""

    #: Through the branch that Skip leaves out. Backward is to the branch's input.
    forward: int
    backward: int
    #: Backward from the features to the plastic layer's output, with nothing skipped.
    reach: int
    #: One product with the whole layer, and with each factor of an update.
    layer: int
    down: int
    up: int
    #: Of the branch's output, if that is a tuple.
    tuple_length: int


@dataclass(frozen=True)
class Costs:
    trace: Trace
    blocks: list[BlockCosts]
    #: Backward from the features to the first block's input, for one image.
    prompt_reach: int
    #: Of the tokens between blocks.
    width: int

    def forward(self, uses: Sequence[Use | None], rows: int) -> int:
        changes = (
            use.updates * (block.down + block.up) if use else -block.forward
            for block, use in zip(self.blocks, uses, strict=True)
        )
        return self.trace.forward_flops_of(rows) + rows * sum(changes)

    def backward(self, uses: Sequence[Use | None], trains_prompt: bool, rows: int) -> int:
        """Nothing runs below the lowest weight that trains."""
        flops = self.prompt_reach if trains_prompt else None
        for block, use in zip(self.blocks, uses, strict=True):
            pair = block.down + block.up
            if flops is not None:
                flops += use.updates * pair if use else -block.backward
            elif use and use.trains:
                flops = block.reach + (block.up if use.updates else 0)
            else:
                continue
            if use and use.trains:
                flops += pair if use.updates else block.layer
        return rows * (flops or 0)


def measure(module: nn.Module, trace: Trace, rank: int) -> Costs:
    return first_that_runs(partial(_measure, module, trace, rank), [trace.input_shape])


def _measure(original: nn.Module, trace: Trace, rank: int, shape: Shape, device: str) -> Costs:
    module = copy.deepcopy(original).to(device)
    gates = [m for m in module.modules() if isinstance(m, Gate)]
    layers = [m for m in module.modules() if isinstance(m, ExpertLayer)]
    first = next(m for m in module.modules() if isinstance(getattr(m, "prompts", None), TaskTokens))
    counter, started, passing = OperatorCounter(), {}, {}

    def enter(part: nn.Module, _: Any) -> None:
        started[part] = counter.flops

    def leave(part: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
        passing[part] = inputs[0], output, counter.flops - started[part]

    for part in (first, *gates, *layers):
        part.register_forward_pre_hook(enter)
        part.register_forward_hook(leave)
    size = _ROWS, shape.channels, shape.height, shape.width
    with counter:
        features = pool_features(module(torch.ones(size, device=device, requires_grad=True)), _ROWS)
    shapes: set[Any] = {passing[layer][1].shape if layer in passing else () for layer in layers}
    if len(shapes) > 1 or len(tokens := shapes.pop()) != 3 or tokens[0] != _ROWS:
        raise InvalidValueError(
            "artihippo needs blocks that all run, on one sequence of tokens an image"
        )

    blocks = []
    for gate, layer in zip(gates, layers, strict=True):
        entering, output, flops = passing[gate]
        outputs = output if isinstance(output, tuple) else ()
        blocks.append(
            BlockCosts(
                forward=flops // _ROWS,
                backward=_backward_flops(outputs[0] if outputs else output, entering),
                reach=_backward_flops(features, passing[layer][1]),
                layer=2 * tokens[1] * layer.in_features * layer.out_features,
                down=2 * tokens[1] * rank * layer.in_features,
                up=2 * tokens[1] * rank * layer.out_features,
                tuple_length=len(outputs),
            )
        )
    entering = passing[first][0]
    return Costs(trace, blocks, _backward_flops(features, entering), entering.shape[-1])


def _backward_flops(output: Tensor, source: Tensor) -> int:
    seed = torch.ones_like(output)
    with OperatorCounter() as counter:
        torch.autograd.grad(output, source, seed, retain_graph=True)
    return counter.flops // _ROWS
