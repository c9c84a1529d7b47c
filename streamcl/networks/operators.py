"""The price of each torch operator. One multiply-add is 2 FLOPs.

torch's own counter misses fused attention on CPU, and overcharges a grouped convolution's
backward pass by its number of groups.
"""

import math
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from streamcl.core.rng import may_draw
from streamcl.core.torch_private import TorchDispatchMode

Price = Callable[[Sequence[Any], Any], int]


def _product(left_index: int) -> Price:
    """Each output element sums over the last axis of the left operand."""
    return lambda args, output: 2 * output.numel() * args[left_index].shape[-1]


def _grouped_product(args: Sequence[Any], output: Any) -> int:
    """Experts' layers. Each element of a matrix belongs to one group alone."""
    left, right = args[:2]
    return 2 * left.numel() * right.shape[-1] if left.ndim == 2 else _product(0)(args, output)


def _convolution_flops(image: Any, weight: Any, output: Any, transposed: bool) -> int:
    return 2 * (image if transposed else output).numel() * math.prod(weight.shape[1:])


def _convolution(args: Sequence[Any], output: Any) -> int:
    return _convolution_flops(args[0], args[1], output, transposed=args[6])


def _convolution_backward(args: Sequence[Any], _: Any) -> int:
    """The input's gradient and the weight's each cost one forward pass, where they are wanted."""
    output_gradient, image, weight = args[:3]
    transposed, wanted = args[7], args[10]
    return sum(wanted[:2]) * _convolution_flops(image, weight, output_gradient, transposed)


def _attention(args: Sequence[Any], _: Any) -> int:
    query, key, value = args[:3]
    return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _attention_backward(args: Sequence[Any], output: Any) -> int:
    """Priced as the unfused form, so that a budget buys the same updates on every device."""
    return 2 * _attention(args[1:], output)


PRICES: dict[str, Price] = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot"], _product(0)),
    **dict.fromkeys(["addmm", "baddbmm", "addmv"], _product(1)),
    **dict.fromkeys(["_grouped_mm", "grouped_mm_fallback"], _grouped_product),
    "linalg_solve_triangular": lambda args, output: output.numel() * args[0].shape[-1],
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
}
for _kernel in (
    "flash_attention_for_cpu",
    "flash_attention",
    "efficient_attention",
    "cudnn_attention",
):
    PRICES[f"_scaled_dot_product_{_kernel}"] = _attention
    PRICES[f"_scaled_dot_product_{_kernel}_backward"] = _attention_backward

# A few FLOPs an element, or none. The field's convention, and so its budgets, leave them out.
_FREE_FAMILIES = re.compile(
    r"batch_norm|layer_norm|group_norm|rms_norm|pool|softmax|dropout|upsample|pad|index|scatter"
    r"|gather|embedding|_like$|^new_|copy|^unsafe_|^_unsafe_|^hard|elu|log_sigmoid"
)
_FREE_NAMES = frozenset(
    """arange bernoulli cat clone cumsum empty empty_strided fill flip floor_divide full glu
    im2col col2im linalg_vector_norm linspace _local_scalar_dense masked_fill max mean min mish
    normal ones pixel_shuffle pixel_unshuffle rand randn repeat roll scalar_tensor select slice
    softplus stack std sum threshold tril triu unfold uniform var var_mean zero zeros
    argsort bincount bucketize diagonal eye histc nonzero promote_types
    searchsorted sort topk _unique2""".split()
)
_FREE_TAGS = {torch.Tag.pointwise, torch.Tag.inplace_view, torch.Tag.reduction}


@cache
def _facts(operator: Any) -> tuple[Price | None, bool, bool]:
    """Its price; whether it should have one and does not; and whether it draws."""
    name = operator.overloadpacket.__name__.removesuffix("_")
    unpriced = name not in PRICES and not _is_free(operator, name)
    return PRICES.get(name), unpriced, may_draw(operator) and "attention" not in name


def _is_free(operator: Any, name: str) -> bool:
    return bool(
        operator.is_view
        or _FREE_TAGS.intersection(operator.tags)
        or _FREE_FAMILIES.search(name)
        or name.removesuffix("_backward") in _FREE_NAMES
    )


class OperatorCounter(TorchDispatchMode):
    """Adds up the FLOPs of the operators run inside it, and names those it has no price for."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.unpriced: set[str] = set()
        self.draws = False

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        output = operator(*args, **(kwargs or {}))
        price, unpriced, draws = _facts(operator)
        if unpriced:
            self.unpriced.add(str(operator.overloadpacket))
        self.draws |= draws
        self.record(args, price(args, output) if price else 0)
        return output

    def record(self, args: Sequence[Any], flops: int) -> None:
        self.flops += flops
