"""A quick pass of a BERT encoder on a CPU, by weights that oneDNN has laid out once."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, scaled_dot_product_attention

from streamcl.core.torch_private import pack_linear, packed_linear, packs_bf16
from streamcl.networks.low_rank import AdaptedLinear

_LINEAR = (
    *(f"attention.self.{name}" for name in ("query", "key", "value")),
    *(f"{name}.dense" for name in ("attention.output", "intermediate", "output")),
)
#: The layout suits about so many tokens, and takes any number.
_USUAL_TOKENS = 16
_is_packing = ContextVar("is_packing", default=False)
#: It lasts as long as the weights do, and so serves every learner that shares them.
_by_storage = WeakKeyDictionary[object, dict[object, tuple[Tensor, Tensor]]]()


def can_pack(bf16: bool) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and torch.backends.mkldnn.is_available() and (not bf16 or packs_bf16())


def is_plain_bert(model: Any) -> bool:
    config, layers = model.config, dict(model.named_modules())
    return (
        type(model).__name__ == "BertModel"
        and (config.hidden_act, config.is_decoder) == ("gelu", False)
        and all(type(layers.get(f"encoder.layer.0.{name}")) is nn.Linear for name in _LINEAR)
    )


@contextmanager
def packing() -> Iterator[None]:
    """Around passes with no gradients, whose frozen weights are never changed in place."""
    token = _is_packing.set(True)
    try:
        yield
    finally:
        _is_packing.reset(token)


def is_packing() -> bool:
    return _is_packing.get() and not torch.is_grad_enabled()


def bert_states(model: Any, ids: Tensor, real: Tensor) -> Tensor:
    """The model's `last_hidden_state`. It rounds where autocast would."""
    dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else torch.float32
    mask, states = None if real.all() else real[:, None, None], model.embeddings(ids)
    by_head = *ids.shape, model.config.num_attention_heads, -1
    for layer in model.encoder.layer:
        attention, x = layer.attention, states.to(dtype)
        query, key, value = (
            _linear(one, x).view(by_head).transpose(1, 2)
            for one in (attention.self.query, attention.self.key, attention.self.value)
        )
        mixed = scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)
        states = _added(attention.output, mixed, states)
        wide = nn.functional.gelu(_linear(layer.intermediate.dense, states.to(dtype)))
        states = _added(layer.output, wide, states)
    return states


def _added(output: Any, x: Tensor, states: Tensor) -> Tensor:
    norm, total = output.LayerNorm, states.add_(_linear(output.dense, x))
    return layer_norm(total, norm.normalized_shape, norm.weight, norm.bias, norm.eps)


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    weight = layer.weight
    kept = _by_storage.setdefault(weight.untyped_storage(), {})
    if not (pair := kept.get(key := (weight.storage_offset(), x.dtype))):
        own = pack_linear(weight.to(x.dtype).contiguous(), _USUAL_TOKENS)
        pair = kept[key] = own, layer.bias.to(x.dtype, copy=True)
    found = packed_linear(x, *pair)
    return found.add_(layer.adapter(x)) if isinstance(layer, AdaptedLinear) else found
