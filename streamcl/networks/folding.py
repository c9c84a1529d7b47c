"""Folding each batch norm into the convolution before it, for prediction."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from streamcl.core.torch_private import (
    TorchDispatchMode,
    convolution_of,
    foreach_add,
    foreach_mul_,
    foreach_rsqrt_,
    has_forward_hooks,
    tree_leaves,
)
from streamcl.networks.layers import replaced_forwards


class _Readers(TorchDispatchMode):
    """Counts the operators that take each tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[Tensor] = Counter()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.counts.update(x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
        return operator(*args, **(kwargs or {}))


@torch.no_grad()
def foldable_pairs(module: nn.Module, images: Tensor) -> list[tuple[str, str]]:
    """Convolutions and norms that run once, where nothing else sees what passes between them.

    It leaves `module` in eval mode and with hooks, so pass a copy.
    """
    passing: dict[str, list[Tensor]] = defaultdict(list)
    for name, layer in module.named_modules():
        layer.training = False  # In some transformers releases, `eval` refuses meta tensors.
        if has_forward_hooks(layer) or "forward" in vars(layer):
            continue
        if type(layer) is nn.Conv2d:
            layer.register_forward_hook(lambda _, __, out, name=name: passing[name].append(out))
        elif type(layer) is nn.BatchNorm2d and layer.affine and layer.track_running_stats:
            layer.register_forward_pre_hook(lambda _, args, name=name: passing[name].extend(args))
    with _Readers() as readers:
        readers.counts[module(images)] += 1
    names_by_tensor: dict[Tensor, list[str]] = defaultdict(list)
    for name, tensors in passing.items():
        if len(tensors) == 1 and readers.counts[tensors[0]] == 1:
            names_by_tensor[tensors[0]].append(name)
    return [(names[0], names[1]) for names in names_by_tensor.values() if len(names) == 2]


class Folded:
    """The folded weights of `pairs`, as they were at the last `refresh`."""

    def __init__(self, pairs: Sequence[tuple[Any, Any]], dtype: torch.dtype) -> None:
        self.pairs = pairs
        self.weights = [torch.empty_like(conv.weight, dtype=dtype) for conv, _ in pairs]
        self.biases = [torch.empty_like(norm.bias, dtype=dtype) for _, norm in pairs]
        self.forwards: dict[nn.Module, Any] = {norm: _unchanged for _, norm in pairs}
        for (conv, _), weight, bias in zip(pairs, self.weights, self.biases, strict=True):
            self.forwards[conv] = partial(convolution_of(conv), weight=weight, bias=bias)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.weights, *self.biases))

    def refresh(self) -> Self:
        norms = [norm for _, norm in self.pairs]
        with torch.no_grad():
            scales = foreach_add([n.running_var for n in norms], [n.eps for n in norms])
            foreach_rsqrt_(scales)
            foreach_mul_(scales, [norm.weight for norm in norms])
            tables = zip(self.pairs, scales, self.weights, self.biases, strict=True)
            for (conv, norm), scale, weight, bias in tables:
                mean = norm.running_mean if conv.bias is None else norm.running_mean - conv.bias
                torch.mul(conv.weight, scale.view(-1, 1, 1, 1), out=weight)
                torch.addcmul(norm.bias, mean, scale, value=-1, out=bias)
        return self

    def applied(self) -> AbstractContextManager[None]:
        return replaced_forwards(self.forwards)


def _unchanged(x: Tensor) -> Tensor:
    return x
