"""The backward pass through a backbone: running it, and its price at every freeze depth."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from streamcl.core.torch_private import running_autograd_node
from streamcl.networks.operators import OperatorCounter

#: The operands whose gradients each cost the same, and are computed only where they are wanted.
_OPERANDS = {
    **dict.fromkeys(["Mm", "Bmm", "GroupedMm", "Convolution"], (0, 1)),
    **dict.fromkeys(["Addmm", "Baddbmm"], (1, 2)),
}


class _ByNode(OperatorCounter):
    def __init__(self) -> None:
        super().__init__()
        self.by_node: Counter[tuple[Any, bool]] = Counter()

    def record(self, args: Sequence[Any], flops: int) -> None:
        super().record(args, flops)
        if flops:  # Only a checkpoint's recomputation runs with gradients on.
            self.by_node[running_autograd_node(), torch.is_grad_enabled()] += flops


def gradients_of(
    output: Tensor, weights: Sequence[Tensor], keep_graph: bool, reenters: bool
) -> Sequence[Tensor | None]:
    """Reentrant checkpointing hides its weights from the graph, and allows only a whole pass."""
    if not reenters:
        return torch.autograd.grad(output, weights, retain_graph=keep_graph, allow_unused=True)
    for weight in weights:
        weight.grad = None
    output.backward(retain_graph=keep_graph)
    found = [weight.grad for weight in weights]
    for weight in weights:
        weight.grad = None
    return found


def count_backward(
    features: Tensor, blocks: Sequence[Sequence[Tensor]], reenters: bool
) -> tuple[list[int], OperatorCounter]:
    """Entry n is the price with the first n blocks frozen. One pass gives them all."""
    reach = _highest_blocks(features, {id(w): n for n, block in enumerate(blocks) for w in block})
    total = features.sum()
    with _ByNode() as counter:
        gradients_of(total, [weight for block in blocks for weight in block], False, reenters)
    if reenters:
        return [counter.flops] * len(blocks), counter
    by_block = [0] * len(blocks)
    for (node, recomputes), flops in counter.by_node.items():
        operands = () if recomputes else _OPERANDS.get(node.name().removesuffix("Backward0"), ())
        below = (reach.get(node.next_functions[operand][0], -1) for operand in operands)
        for block in (wanted := [block for block in below if block >= 0] or [reach[node]]):
            by_block[block] += flops // len(wanted)
    return [sum(by_block[depth:]) for depth in range(len(blocks))], counter


def is_reentrant(output: Tensor) -> bool:
    return any("CheckpointFunction" in node.name() for node in _highest_blocks(output, {}))


def _highest_blocks(output: Tensor, block_of: dict[int, int]) -> dict[Any, int]:
    """For each node of autograd's graph, the last block that its gradient reaches, or -1."""
    reach: dict[Any, int] = {}
    stack: list[Any] = [output.grad_fn] if output.grad_fn else []
    while stack:
        below = [node for node, _ in stack[-1].next_functions if node]
        if unknown := [node for node in below if node not in reach]:
            stack += unknown
            continue
        own = block_of.get(id(getattr(node := stack.pop(), "variable", None)), -1)
        reach[node] = max([own, *map(reach.__getitem__, below)])
    return reach
