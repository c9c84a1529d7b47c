"""A built-in network as one list of calls, for a single image, where each call's own time shows."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from streamcl.networks.builtin import BasicBlock, Layer, PlainBlock, Pooled, Residual
from streamcl.networks.folding import Folded
from streamcl.networks.layers import Gelu, MeanPool

Step = Callable[[Tensor], Tensor]


def flattened(backbone: nn.Module, folded: Folded | None) -> Step | None:
    """It reads the weights in place, folded or not. None for a network that is not built in."""
    steps = _steps(backbone, folded.forwards if folded else {})
    return partial(_run, list(steps)) if type(backbone) is Pooled else None


def _steps(layer: Any, folded: Mapping[nn.Module, Any]) -> Iterator[Step]:
    def of(layers: nn.Module) -> list[Step]:
        return [step for inner in layers.children() for step in _steps(inner, folded)]

    if type(layer) in (Pooled, Layer, PlainBlock):
        yield from of(layer)
    elif type(layer) is Residual:
        yield partial(_added, of(layer), [])
    elif type(layer) is BasicBlock:
        yield from (partial(_added, of(layer.branch), of(layer.shortcut)), torch.relu_)
    elif type(layer) is nn.Conv2d:
        own = folded[layer].keywords if layer in folded else {"weight": layer.weight}
        yield partial(torch.conv2d, stride=layer.stride, padding=layer.padding, **own)
    elif type(layer) is nn.BatchNorm2d and layer not in folded:
        yield partial(
            _normed, (layer.weight, layer.bias, layer.running_mean, layer.running_var), layer.eps
        )
    elif type(layer) is Gelu:
        yield nn.functional.gelu  # The kernel that is faster on a batch is slow to start.
    elif type(layer) is MeanPool:
        yield partial(torch.mean, dim=(2, 3))
    elif layer not in folded and type(layer) is not nn.Flatten:
        yield layer.forward


def _run(steps: list[Step], x: Tensor) -> Tensor:
    for step in steps:
        x = step(x)
    return x


def _added(branch: list[Step], shortcut: list[Step], x: Tensor) -> Tensor:
    return _run(branch, x).add_(_run(shortcut, x))


def _normed(held: tuple[Any, Any, Any, Any], eps: float, x: Tensor) -> Tensor:
    return torch.native_batch_norm(x, *held, False, 0, eps)[0]
