"""A transformer's blocks with their weights in int8, and one pass through them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from streamcl.core.devices import CPU, uses_bf16
from streamcl.core.jit import compiled
from streamcl.core.torch_private import cpu_has_vnni, int8_product, pack_int8, packed_product
from streamcl.networks.int8 import loops

#: Among a block's six linear layers, those of each product: query, key and value; the attention's
#: output; and the two of the MLP.
GROUPS = slice(0, 3), slice(3, 4), slice(4, 5), slice(5, 6)
#: From this many tokens on, torch's attention is the quicker.
LONG = 64
#: oneDNN compiles a product for each number of rows, so more than `LONG` are rounded up to this.
_ROW_STEP = 16


class Product:
    """Of linear layers that take the same input. Each output has a scale of its own."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        weight, bias = (torch.cat([getattr(one, n) for one in layers]) for n in ("weight", "bias"))
        # Without VNNI, two neighbours' products are added in 16 bits, which they must not exceed.
        pairs = weight.unflatten(1, (-1, 2)).sum(2).abs().amax(1)
        scales = weight.abs().amax(1).maximum(pairs).clamp(min=1e-30) / loops.LEVELS
        levels = weight.div_(scales[:, None]).round_()
        self.terms = torch.stack([scales, scales * levels.sum(1), bias]).numpy()
        self.is_signed, levels = cpu_has_vnni(), levels.to(torch.int8)
        self.weight = levels.T if self.is_signed else pack_int8(levels)

    def sums(self, levels: Tensor, room: Tensor) -> Tensor:
        """torch's plain product has the least overhead, but is quick only with VNNI."""
        if self.is_signed:
            return int8_product(levels, self.weight, out=room)
        return packed_product(levels.view(torch.uint8), self.weight)


class Norm(NamedTuple):
    terms: np.ndarray
    epsilon: float

    @classmethod
    def of(cls, layer: Any, factors: Tensor | None = None) -> "Norm":
        """The `factors` are those of the update that is added before it."""
        factors = torch.ones_like(layer.weight) if factors is None else factors
        return cls(torch.stack([factors, layer.weight, layer.bias]).numpy(), layer.eps)


class Block(NamedTuple):
    products: list[Product]
    #: Those after the attention, and after the MLP.
    norms: Sequence[Norm]
    heads: int


def linear_layers_of(module: nn.Module) -> list[Any]:
    """In order, without any adapters' own. Their names differ among releases of transformers."""
    if isinstance(module, nn.Linear):
        return [module]
    return [layer for child in module.children() for layer in linear_layers_of(child)]


class Pass:
    """For the tokens of several samples, one after another. Each sample attends to itself alone."""

    def __init__(self, states: np.ndarray, lengths: Sequence[int], is_post_norm: bool) -> None:
        """A post-norm block adds to the normed states, and any other to those before the norm."""
        self.states, self.normed, self.is_post_norm = states, states.copy(), is_post_norm
        ends = np.cumsum(lengths).tolist()
        self.spans = list(zip([0, *ends], ends, strict=False))
        self._short = np.array([s for s in self.spans if s[1] - s[0] < LONG], int).reshape(-1, 2)
        self._long = [slice(*span) for span in self.spans if span[1] - span[0] >= LONG]
        self._ranges, self._mixed = np.empty((len(states), 2), np.float32), np.empty_like(states)
        self._rooms: dict[object, tuple[np.ndarray, Tensor]] = {}

    def add(self, update: np.ndarray, norm: Norm) -> None:
        if self.is_post_norm:
            self.states, self.normed = self.normed, self.states
        compiled(loops.add_and_norm, True)(self.states, update, *norm, self.normed)

    def through(self, block: Block, adapted: Sequence[Any] = ()) -> None:
        """`adapted` are the block's linear layers, where they have adapters."""
        projecting, mixing, widening, narrowing = (
            (product, adapted[group]) for product, group in zip(block.products, GROUPS, strict=True)
        )
        self._attend(self._linear(self.normed, *projecting), block.heads)
        self.add(self._linear(self._mixed, *mixing), block.norms[0])
        compiled(loops.gelu, True)(wide := self._linear(self.normed, *widening))
        self.add(self._linear(wide, *narrowing), block.norms[1])

    def _attend(self, projected: np.ndarray, heads: int) -> None:
        if len(self._short):
            compiled(loops.attend, True)(projected, self._short, heads, self._mixed)
        for span in self._long:
            parts = (
                torch.from_numpy(projected[span]).unflatten(1, (3, heads, -1)).permute(1, 2, 0, 3)
            )
            dtype = torch.bfloat16 if uses_bf16("auto", CPU) else torch.float32
            queries, keys, values = parts.to(dtype, memory_format=torch.contiguous_format)
            scores = (queries * keys.shape[2] ** -0.5) @ keys.mT
            mixed = torch.from_numpy(self._mixed[span]).unflatten(1, (heads, -1))
            mixed.copy_((scores.softmax(2) @ values).transpose(0, 1))

    def _linear(self, rows: np.ndarray, product: Product, adapted: Sequence[Any]) -> np.ndarray:
        width = product.terms.shape[1]
        levels, given = self._room(rows.shape[1], np.int8)
        (_, room), (out, _) = self._room(width, np.int32), self._room(width, np.float32)
        compiled(loops.quantise, True)(rows, 0 if product.is_signed else 128, levels, self._ranges)
        sums = product.sums(given, room).numpy()
        compiled(loops.dequantise, True)(sums, self._ranges, product.terms, out)
        for place, layer in enumerate(adapted):
            factors = layer.adapter.arrays()
            compiled(loops.add_low_rank, True)(rows, *factors, out, place * width // len(adapted))
        return out

    def _room(self, width: int, dtype: type) -> tuple[np.ndarray, Tensor]:
        """The tensor has the array's rows, and any spare ones."""
        if not (room := self._rooms.get((width, dtype))):
            count = len(self.states)
            spare = -count % _ROW_STEP * (count > LONG)
            array: np.ndarray = np.empty((count + spare, width), dtype)
            room = self._rooms[width, dtype] = array[:count], torch.from_numpy(array)
        return room
