"""A network of known layers as one list of calls, for one image, where each call's time shows."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from streamcl.core.torch_private import has_forward_hooks
from streamcl.networks.builtin import BasicBlock, Layer, PlainBlock, Residual
from streamcl.networks.folding import Folded
from streamcl.networks.layers import Gelu, HalvingMaxPool, MeanPool

Step = Callable[[Tensor], Tensor]
_SEQUENCES = nn.Sequential, Layer, PlainBlock
_OWN = *_SEQUENCES, Residual, BasicBlock, Gelu, HalvingMaxPool, MeanPool


def flattened(backbone: nn.Module, folded: Folded | None) -> Step | None:
    """It reads the weights in place, folded or not. None unless it knows every layer."""
    layers = list(backbone.modules())
    if not (all(map(_is_known, layers)) and nn.Conv2d in map(type, layers)):
        return None
    return partial(_run, list(_steps(backbone, folded.forwards if folded else {})))


def _is_known(layer: nn.Module) -> bool:
    is_stock = type(layer).__module__.startswith("torch.nn.modules.") and not [*layer.children()]
    is_changed = has_forward_hooks(layer) or "forward" in vars(layer)
    return (is_stock or type(layer) in _OWN) and not is_changed


def _steps(layer: Any, folded: Mapping[nn.Module, Any]) -> Iterator[Step]:
    def of(layers: Any) -> list[Step]:
        return [step for inner in layers for step in _steps(inner, folded)]

    if type(layer) in _SEQUENCES:
        yield from of(layer)
    elif type(layer) is Residual:
        yield partial(_added, of(layer), [])
    elif type(layer) is BasicBlock:
        yield from (partial(_added, of(layer.branch), of(layer.shortcut)), torch.relu_)
    elif type(layer) is nn.Conv2d and layer in folded and layer.padding_mode == "zeros":
        options = layer.stride, layer.padding, layer.dilation, layer.groups
        yield partial(_convolved, (*folded[layer].keywords.values(), *options))
    elif layer in folded:
        if type(layer) is nn.Conv2d:  # Its norm has nothing left to do.
            yield folded[layer]
    elif type(layer) is nn.BatchNorm2d and layer.track_running_stats:
        yield partial(
            _normed, (layer.weight, layer.bias, layer.running_mean, layer.running_var), layer.eps
        )
    elif type(layer) is nn.ReLU:
        yield torch.relu_  # Its input is nobody else's.
    elif type(layer) is Gelu:
        yield nn.functional.gelu  # The kernel that is faster on a batch is slow to start.
    elif type(layer) is MeanPool or (
        type(layer) is nn.AdaptiveAvgPool2d and layer.output_size in (1, (1, 1))
    ):
        yield partial(torch.mean, dim=(2, 3), keepdim=True)
    else:
        yield layer.forward


def _run(steps: list[Step], x: Tensor) -> Tensor:
    for step in steps:
        x = step(x)
    return x


def _convolved(arguments: tuple[Any, ...], x: Tensor) -> Tensor:
    return torch.conv2d(x, *arguments)


def _added(branch: list[Step], shortcut: list[Step], x: Tensor) -> Tensor:
    return _run(branch, x).add_(_run(shortcut, x))


def _normed(held: tuple[Any, Any, Any, Any], eps: float, x: Tensor) -> Tensor:
    return torch.native_batch_norm(x, *held, False, 0, eps)[0]
