"""Every private interface of torch that streamcl calls. A new torch may break only this module."""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import _disable_current_modes, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

without_dispatch_modes, push_mode, pop_mode = _disable_current_modes, _push_mode, _pop_mode
without_autocast, is_any_autocast_on = torch._C._DisableAutocast, torch._C._is_any_autocast_enabled
count_function_modes = torch._C._len_torch_function_stack
cudnn_allows_tf32, allow_cudnn_tf32 = torch._C._get_cudnn_allow_tf32, torch._C._set_cudnn_allow_tf32
running_autograd_node = torch._C._current_autograd_node
cpu_has_bf16, cpu_has_vnni = torch.cpu._is_avx512_bf16_supported, torch.cpu._is_vnni_supported
int8_product = torch._int_mm
_ONE, _ZERO = (torch.from_numpy(x) for x in (np.ones(1, np.float32), np.zeros(1, np.int64)))
plain_attention = torch.ops.aten._scaled_dot_product_attention_math
index_put_impl, to_copy = torch.ops.aten._index_put_impl_, torch.ops.aten._to_copy

fused_adam_ = torch._fused_adam_
foreach_add, foreach_add_ = torch._foreach_add, torch._foreach_add_
foreach_lerp, foreach_lerp_ = torch._foreach_lerp, torch._foreach_lerp_
foreach_copy_, foreach_mul_ = torch._foreach_copy_, torch._foreach_mul_
foreach_norm, foreach_rsqrt_ = torch._foreach_norm, torch._foreach_rsqrt_


class TorchDispatchMode(_python_dispatch.TorchDispatchMode):
    """torch's own hides itself from the compiler by importing that, which takes seconds."""

    def __init_subclass__(cls) -> None:
        if plain := vars(cls).get("__torch_dispatch__"):
            hidden = torch._disable_dynamo(plain)

            def dispatch(*args: Any, **kwargs: Any) -> Any:
                return (hidden if "torch._dynamo" in sys.modules else plain)(*args, **kwargs)

            cls.__torch_dispatch__ = dispatch  # type: ignore[method-assign]


def arguments_of(operator: Any) -> Any:
    return operator._schema.arguments


def has_forward_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks)


def padding_of(conv: nn.Conv2d) -> list[int]:
    return conv._reversed_padding_repeated_twice


def convolution_of(conv: nn.Conv2d) -> Any:
    """The layer's `forward`, with a weight and a bias of the caller's."""
    return conv._conv_forward


def pack_int8(weight: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_prepack.default(weight, None)


def packed_product(levels: Tensor, packed: Tensor) -> Tensor:
    """Of uint8 and int8, as float32."""
    unscaled: Any = _ONE, _ZERO, None, 1.0, 0, torch.float32, "none", [], ""
    return torch.ops.onednn.qlinear_pointwise.default(levels, 1.0, 0, packed, *unscaled)
