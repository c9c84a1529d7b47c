"""`streamcl flops`: the ledger's prices for a backbone, beside fvcore's."""

import warnings
from collections import Counter
from itertools import pairwise

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import nn

from streamcl.budget.units import format_flops
from streamcl.core.errors import InvalidValueError
from streamcl.networks.catalog import make_backbone
from streamcl.networks.trace import Trace, trace_backbone

# fvcore also counts normalisation and pooling, which budgets leave out.
_FVCORE_PRODUCTS = ("conv", "linear", "addmm", "matmul", "bmm", "einsum")


def print_flops(name: str, image_size: int | None, batch_size: int) -> None:
    size = (image_size, image_size) if image_size else None
    backbone = make_backbone(name, size, seed=0, download=False)
    if backbone.reader:
        raise InvalidValueError(f"{name} takes text, and this command prices image backbones only")
    trace = trace_backbone(backbone.module, size or backbone.native_size or (224, 224), batch_size)
    by_block, total, missed = _count_with_fvcore(backbone.module, trace)

    def mega(flops: int) -> str:
        return f"{flops / batch_size / 1e6:,.2f}"

    table = Table(box=box.SIMPLE, show_footer=True)
    table.add_column("Depth", justify="right")
    table.add_column("Block", "Total", overflow="fold")
    table.add_column("Forward", mega(trace.forward_flops), justify="right")
    table.add_column("Backward", mega(trace.backward_by_depth[0]), justify="right")
    table.add_column("fvcore forward", mega(total * batch_size), justify="right")
    for index, (live, frozen) in enumerate(pairwise(trace.backward_by_depth)):
        costs = trace.forward_by_block[index], live - frozen, by_block[index] * batch_size
        table.add_row(str(index + 1), trace.blocks[index].name, *map(mega, costs))

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(f"{name}: MFLOPs for one {trace.input_shape} image; a multiply-add is 2 FLOPs.")
    console.print(table, soft_wrap=False)
    update = format_flops(trace.forward_flops + trace.backward_by_depth[0])
    console.print(
        "Backward is what freezing a block saves, once those above it in the table are frozen.\n"
        f"An unfrozen batch of {batch_size} costs {update}, before the head and the optimizer.\n"
        "Normalisation, activations and pooling are not billed. fvcore's count is doubled.\n"
        f"Operators that streamcl cannot price: {', '.join(trace.unpriced) or 'none'}"
    )
    if missed:
        console.print(f"fvcore counts nothing for: {', '.join(missed)}")


def _count_with_fvcore(module: nn.Module, trace: Trace) -> tuple[list[int], int, list[str]]:
    """One image's FLOPs by block and in all, and the attention operators that fvcore skips."""
    height, width, channels = trace.input_shape
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # fvcore stands on torch.jit, which is deprecated
        from fvcore.nn import FlopCountAnalysis

        analysis = FlopCountAnalysis(module.eval(), torch.zeros(1, channels, height, width))
        analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
        counts = analysis.by_module_and_operator()
    flops = {path: 2 * int(sum(ops[op] for op in _FVCORE_PRODUCTS)) for path, ops in counts.items()}

    # A block is charged for the largest modules that hold its weights and no other block's.
    owners: dict[str, set[int]] = {}
    for index, block in enumerate(trace.blocks):
        for parts in (name.split(".") for name in block.parameters):
            for length in range(len(parts)):
                owners.setdefault(".".join(parts[:length]), set()).add(index)
    by_block: Counter[int] = Counter()
    for path, blocks in owners.items():
        if len(blocks) == 1 and (not path or len(owners[path.rpartition(".")[0]]) > 1):
            by_block[min(blocks)] += flops.get(path, 0)
    missed = [op for op in analysis.unsupported_ops() if "attention" in op]
    return [by_block[index] for index in range(len(trace.blocks))], flops[""], missed
