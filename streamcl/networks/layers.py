"""Stock layers in forms that are faster on channels-last maps. Each gives the stock result."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class MeanPool(nn.Module):
    """Its gradient stays channels-last. The stock one's sends the layers below down slow paths."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).mean((1, 2), keepdim=True).permute(0, 3, 1, 2)


class Gelu(nn.Module):
    """torch takes its faster CPU kernel only for tensors that it sees as contiguous."""

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.gelu(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class HalvingMaxPool(nn.Module):
    """With no backward pass to come, it need not find where each maximum lay."""

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad or x.shape[2] % 2 or x.shape[3] % 2:
            return nn.functional.max_pool2d(x, 2, ceil_mode=True)
        lines = torch.maximum(x[:, :, ::2], x[:, :, 1::2])
        return torch.maximum(lines[..., ::2], lines[..., 1::2])


@contextmanager
def replaced_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Changes the layers themselves, which reaches them however their parent holds them."""
    try:
        for layer, forward in forwards.items():
            vars(layer)["forward"] = forward
        yield
    finally:
        for layer in forwards:
            vars(layer).pop("forward", None)
