"""The modules that let a Vision Transformer take another path for each task."""

from typing import Any

import torch
from torch import Tensor, nn

#: One number for each block: an expert's, or `SKIP`.
Path = list[int]
PRETRAINED, SKIP = 0, -1


class ExpertLayer(nn.Linear):
    """A linear layer beside its experts, of which `choice` runs.

    An expert with a parent is a low-rank update to it. One with none is a whole layer.
    """

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias
        self.experts = nn.ModuleDict()
        self.parents: dict[int, int | None] = {PRETRAINED: None}
        self.choice = PRETRAINED

    def expert(self, number: int) -> nn.Module:
        return self.experts[str(number)]

    def lineage(self, number: int) -> list[int]:
        """A whole layer, then the updates that lead from it to this expert."""
        line = [number]
        while (parent := self.parents[line[-1]]) is not None:
            line.append(parent)
        return line[::-1]

    def forward(self, x: Tensor) -> Tensor:
        root, *updates = self.lineage(self.choice)
        output = super().forward(x) if root == PRETRAINED else self.expert(root)(x)
        for number in updates:
            output = output + self.expert(number)(x)
        return output


class Gate(nn.Module):
    """Stands around attention or an MLP. Closed, it adds zeros to the residual stream."""

    def __init__(self, branch: nn.Module) -> None:
        super().__init__()
        self.branch = branch
        self.closed = False
        #: transformers' attention gives a tuple of this length, and timm's a bare tensor.
        self.tuple_length = 0

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.closed:
            return self.branch(hidden_states, *args, **kwargs)
        zeros = torch.zeros_like(hidden_states)
        return (zeros, *[None] * (self.tuple_length - 1)) if self.tuple_length else zeros


class Unfused(nn.Module):
    """A fused `qkv` layer as three, so that one of them can hold experts."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        for index, name in enumerate("qkv"):
            part = nn.Linear(layer.in_features, layer.out_features // 3, False, device="meta")
            for kind, whole in layer.named_parameters():
                setattr(part, kind, nn.Parameter(whole.chunk(3)[index], requires_grad=False))
            self.add_module(name, part)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self.children()], -1)


class TaskTokens(nn.Module):
    """For each task that has one, an offset to the first token as it enters the first block."""

    def __init__(self) -> None:
        super().__init__()
        self.offsets = nn.ParameterDict()
        self.choice: int | None = None

    def add_to(self, block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if self.choice is None:
            return inputs
        tokens, offset = inputs[0], self.offsets[str(self.choice)]
        return torch.cat([tokens[:, :1] + offset, tokens[:, 1:]], 1), *inputs[1:]
