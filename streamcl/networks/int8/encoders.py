"""The two kinds of encoder, each quantised once for all learners that share its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from streamcl.networks.int8.blocks import GROUPS, Block, Norm, Pass, Product, linear_layers_of
from streamcl.networks.low_rank import AdaptedLinear

#: More tokens than this would fall out of the cache.
TOKENS_AT_ONCE = 256
_is_allowed = ContextVar("is_allowed", default=False)
#: An entry lasts as long as the weights do. Merging an adapter replaces those of every layer.
_by_storage = WeakKeyDictionary[object, Any]()


def can_quantise(model: Any) -> bool:
    config = model.config
    return (
        type(model).__name__ in ("BertModel", "Dinov2Model")
        and config.hidden_act == "gelu"
        and not (getattr(config, "is_decoder", False) or getattr(config, "use_swiglu_ffn", False))
        and [one.bias is not None for one in linear_layers_of(model.encoder.layer[0])] == [True] * 6
    )


def cpu_can_quantise() -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and torch.backends.mkldnn.is_available()


@contextmanager
def quantising() -> Iterator[None]:
    """Around passes whose frozen weights are never changed in place."""
    token = _is_allowed.set(True)
    try:
        with torch.no_grad():
            yield
    finally:
        _is_allowed.reset(token)


def is_quantising() -> bool:
    return not torch.compiler.is_exporting() and _is_allowed.get()


class _Encoder:
    def __init__(self, model: Any, norms: list[Norm]) -> None:
        """The first norm comes before the first block."""
        self.first_norm, self.blocks = norms[0], list[Block]()
        for place, layer in enumerate(model.encoder.layer):
            products = [Product(linear_layers_of(layer)[group]) for group in GROUPS]
            own = norms[1 + 2 * place :][:2]
            self.blocks.append(Block(products, own, model.config.num_attention_heads))

    @classmethod
    def of(cls, model: Any) -> tuple[Self, list[Any]]:
        """With each block's adapted layers."""
        layers = model.encoder.layer
        first = next(one for one in next(iter(layers)).modules() if isinstance(one, nn.Linear))
        if not (found := _by_storage.get(storage := first.weight.untyped_storage())):
            found = _by_storage[storage] = cls(model)  # type: ignore[call-arg]
        has_adapters = isinstance(first, AdaptedLinear)
        return found, [linear_layers_of(layer) if has_adapters else () for layer in layers]

    def run(self, tokens: Pass, positions: np.ndarray, adapted: list[Any]) -> np.ndarray:
        tokens.add(positions, self.first_norm)
        for block, layers in zip(self.blocks, adapted, strict=True):
            tokens.through(block, layers)
        return tokens.normed


class Bert(_Encoder):
    def __init__(self, model: Any) -> None:
        super().__init__(model, [Norm.of(n) for n in model.modules() if type(n) is nn.LayerNorm])
        tables = model.embeddings
        self.words = tables.word_embeddings.weight.detach().numpy()
        positions = tables.position_embeddings.weight + tables.token_type_embeddings.weight[0]
        self.positions = positions.numpy()

    @classmethod
    def means(cls, model: Any, ids: np.ndarray, real: np.ndarray) -> np.ndarray:
        """Of each text's last states."""
        (self, adapted), lengths, found = cls.of(model), real.sum(1), []
        rows = max(1, int(TOKENS_AT_ONCE // lengths.mean()))
        for start in range(0, len(ids), rows):
            some = slice(start, start + rows)
            tokens = Pass(self.words[ids[some][real[some]]], lengths[some], is_post_norm=True)
            states = self.run(tokens, self.positions[real[some].nonzero()[1]], adapted)
            found += [states[first:end].sum(0) / (end - first) for first, end in tokens.spans]
        return np.array(found)


class Dino(_Encoder):
    def __init__(self, model: Any) -> None:
        layers = model.encoder.layer
        norms = [*(n for layer in layers for n in (layer.norm1, layer.norm2)), model.layernorm]
        scales = [s.lambda1 for layer in layers for s in (layer.layer_scale1, layer.layer_scale2)]
        super().__init__(model, list(map(Norm.of, norms, [None, *scales])))
        #: By an image's size: the positions, with the class token and the patches' bias.
        self.positions: dict[object, np.ndarray] = {}

    @classmethod
    def class_tokens(cls, model: Any, images: Tensor) -> np.ndarray:
        (self, adapted), found = cls.of(model), []
        patches = model.embeddings.patch_embeddings.projection
        if (size := images.shape[2:]) not in self.positions:
            self.positions[size] = model.embeddings(torch.zeros_like(images[:1]))[0].numpy()
        for image in images.split(1):
            own = nn.functional.conv2d(image, patches.weight, None, patches.stride)
            states = np.zeros_like(self.positions[size])
            states[1:] = own[0].flatten(1).T.numpy()
            tokens = Pass(states, [len(states)], is_post_norm=False)
            found.append(self.run(tokens, self.positions[size], adapted)[0])
        return np.array(found)
