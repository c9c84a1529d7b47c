"""Splitting a backbone's trainable weights into the blocks that freeze together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import nn

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


@dataclass(frozen=True)
class Block:
    name: str
    parameters: tuple[str, ...]


def split_blocks(module: nn.Module, used: Sequence[str]) -> list[Block]:
    """Group `used`, the trainable parameters' names in order of first use, into blocks."""
    owners = _owners(module)
    groups: dict[object, list[str]] = {}
    for name in used:
        groups.setdefault(owners.get(name), []).append(name)
    blocks: list[Block] = []
    for owner, names in groups.items():
        # A norm or a bias on its own saves nothing by freezing, so it joins the block before it.
        if blocks and all(module.get_parameter(name).ndim <= 1 for name in names):
            blocks[-1] = Block(blocks[-1].name, (*blocks[-1].parameters, *names))
        else:
            title = owner if isinstance(owner, str) else _shared_module(module, names)
            blocks.append(Block(title, tuple(names)))
    return blocks


def _shared_module(module: nn.Module, names: list[str]) -> str:
    """The deepest submodule that holds all these weights or, failing that, the largest one."""
    path = max(names, key=lambda name: module.get_parameter(name).numel()).split(".")
    prefixes = [".".join(path[:length]) for length in range(len(path) - 1, 0, -1)]
    holders = (prefix for prefix in prefixes if all(n.startswith(f"{prefix}.") for n in names))
    return next(holders, prefixes[0] if prefixes else path[0])


def _owners(module: nn.Module) -> dict[str, object]:
    """Map each parameter's name to a key that it shares with the rest of its block."""
    if callable(block_of := getattr(module, "block_of", None)):
        return {name: block_of(name) for name, _ in module.named_parameters()}
    if callable(matcher := getattr(module, "group_matcher", None)):
        from timm.models import group_parameters

        return dict(group_parameters(module, matcher(coarse=False), reverse=True))
    return {
        name: prefix
        for prefix, child in _children(module)
        for name, _ in child.named_parameters(prefix)
    }


def _children(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The module's children, with plain containers opened up."""
    for name, child in module.named_children():
        if type(child) in _CONTAINERS:
            yield from _children(child, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", child
