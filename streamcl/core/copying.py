"""A deep copy of a module in a third of the time, since most of its attributes are empty tables."""

import copy
from collections import OrderedDict
from functools import lru_cache
from typing import Any, TypeVar

from torch import nn

Module = TypeVar("Module", bound=nn.Module)
_IMMUTABLE = frozenset((bool, int, float, str, type(None)))
_CONTAINERS = frozenset((dict, OrderedDict, set))
_HOOKS = "__deepcopy__", "__getstate__", "__setstate__", "__reduce_ex__", "__reduce__"


def deep_copy(module: Module, memo: dict[int, Any]) -> Module:
    """As `copy.deepcopy`, which still copies any layer that has its own way of being copied."""
    own_layers: list[Any] = [layer for layer in module.modules() if id(layer) not in memo]
    plain = [layer for layer in own_layers if _is_plain(layer.__class__)]
    memo |= {id(layer): object.__new__(type(layer)) for layer in plain}
    for layer in plain:
        own = vars(memo[id(layer)])
        for name, value in layer.__getstate__().items():
            if (kind := type(value)) in _IMMUTABLE:
                own[name] = value
            else:
                is_empty = kind in _CONTAINERS and not value
                own[name] = kind() if is_empty else copy.deepcopy(value, memo)
    return copy.deepcopy(module, memo)


@lru_cache(256)
def _is_plain(kind: type) -> bool:
    return all(getattr(kind, name, None) is getattr(nn.Module, name, None) for name in _HOOKS)
