"""Finding a backbone's linear layers and its attention by what they do, whatever their names."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from streamcl.core.rng import seeded
from streamcl.core.torch_private import tree_leaves, without_dispatch_modes

_PRODUCTS = frozenset("matmul __matmul__ bmm baddbmm einsum".split())
#: What a tensor is to the layer that it came from.
_OUTPUT, _SCORES, _WEIGHTS = range(3)
_Sources = frozenset[tuple[int, str]]


def linear_layers(module: nn.Module) -> dict[str, nn.Linear]:
    """Subclasses with a `forward` of their own are left out."""
    return {name: layer for name, layer in module.named_modules() if name and _is_linear(layer)}


def linear_maps(module: nn.Module) -> dict[str, bool]:
    """Every layer that acts as a linear one, and whether it holds its weight transposed."""
    with without_dispatch_modes(), seeded(0):
        found = {name: _orientation(layer) for name, layer in module.named_modules() if name}
    return {name: transposed for name, transposed in found.items() if transposed is not None}


def unfuse_attention(module: nn.Module) -> None:
    """In bf16 on a CPU, the fused kernel's backward pass takes as long as the rest of a step."""
    for layer in module.modules():
        if hasattr(layer, "set_attn_implementation"):  # transformers
            layer.set_attn_implementation("eager")  # type: ignore[operator]
        elif hasattr(layer, "fused_attn"):  # timm
            vars(layer)["fused_attn"] = False


def _is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) and type(layer).forward is nn.Linear.forward


@torch.no_grad()
def _orientation(layer: Any) -> bool | None:
    if _is_linear(layer):
        return False
    own = {name for name, _ in (*layer.named_parameters(), *layer.named_buffers())}
    if own - {"bias"} != {"weight"} or layer.weight.ndim != 2 or isinstance(layer, nn.Embedding):
        return None
    for transposed, weight in enumerate((layer.weight, layer.weight.T)):
        x = torch.randn(1, 2, weight.shape[1]).to(weight)
        with suppress(Exception):  # It is foreign code, and may fail in any way.
            found, wanted = layer.forward(x), linear(x, weight, getattr(layer, "bias", None))
            if found.shape == wanted.shape and (found - wanted).norm() < 0.02 * wanted.norm():
                return bool(transposed)
    return None


class _Flow(TorchFunctionMode):
    """Follows each linear layer's output until it meets another's."""

    def __init__(self) -> None:
        super().__init__()
        #: By a tensor's id. Keeping the tensor keeps that unique.
        self.sources: dict[int, tuple[Tensor, _Sources]] = {}
        self.found: set[str] = set()

    def mark(self, output: object, sources: _Sources) -> None:
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor):
                self.sources[id(tensor)] = tensor, sources

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        output, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        given = [self.sources.get(id(x), (x, _Sources()))[1] for x in tensors]
        self.mark(args[0] if name == "__setitem__" else output, self._passed_on(name, given))
        return output

    def _passed_on(self, name: str, given: list[_Sources]) -> _Sources:
        every = _Sources().union(*given)
        if name == "scaled_dot_product_attention":
            self.found.update(layer for _, layer in given[0] | given[2])
        elif name == "conv1d":
            self.found.update(layer for _, layer in given[0])
        elif name == "softmax":
            return _Sources((_WEIGHTS, layer) for role, layer in every if role == _SCORES)
        elif name in _PRODUCTS and any(role == _WEIGHTS for role, _ in every):
            self.found.update(layer for _, layer in every)
        elif name in _PRODUCTS and len(given) > 1 and all(given[-2:]):
            return _Sources((_SCORES, layer) for _, layer in given[-2])
        elif name.endswith(("_as", "_like")) or name == "to" or name.startswith("new_"):
            return given[0] if given and not name.startswith("new_") else _Sources()
        elif name != "linear":
            return every
        return _Sources()


@torch.no_grad()
def attention_layers(module: nn.Module, layers: Collection[str], example: Tensor) -> set[str]:
    """Those that make queries or values, or that feed a state-space mixer's convolution."""
    flow = _Flow()

    def note(name: str, _: nn.Module, __: object, output: Tensor) -> None:
        flow.mark(output, _Sources([(_OUTPUT, name)]))

    with ExitStack() as hooks, without_dispatch_modes(), seeded(0):
        for name in layers:
            layer = module.get_submodule(name)
            hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        with flow:
            module(example)
    return flow.found
