"""Pricing a backbone by tracing its operators, forward and at every freeze depth.

The trace runs on meta tensors, which have shapes but no values, so it does no arithmetic.
"""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from streamcl.core.errors import InvalidValueError
from streamcl.core.rng import seeded
from streamcl.core.shape import Shape
from streamcl.core.torch_private import tree_leaves, without_dispatch_modes
from streamcl.networks.blocks import Block, split_blocks
from streamcl.networks.folding import foldable_pairs
from streamcl.networks.operators import OperatorCounter
from streamcl.networks.text import PADDING

#: A transformer's costs are quadratic in the length, so three evenly spaced lengths fix them.
_TEXT_LENGTHS = (2, 4, 6)
Found = TypeVar("Found")


@dataclass(frozen=True)
class Trace:
    """Costs are FLOPs for a batch of `rows` samples."""

    rows: int
    input_shape: Shape
    feature_width: int
    blocks: list[Block]
    forward_flops: int
    #: The part of it that any number of rows costs, such as computing position biases.
    fixed_forward_flops: int
    forward_by_block: list[int]
    #: Entry n is the backward pass with the first n blocks frozen; the last entry is 0.
    backward_by_depth: list[int]
    #: For each layer whose per-sample gradients can be read, its output positions an image.
    probeable: dict[str, int]
    #: Each convolution whose batch norm can be folded into it, and that norm.
    foldable: list[tuple[str, str]]
    unpriced: list[str]
    #: The passes that draw random numbers: any of "training", "evaluation" and "backward".
    draws: frozenset[str]
    #: For text, the traces at `_TEXT_LENGTHS`. This one is then for the longest that is allowed.
    short: tuple["Trace", ...] = ()
    #: For an encoder and a decoder, what one padded position saves: forward, then by depth.
    savings: tuple[tuple[int, ...], ...] = ()

    def at(self, length: int) -> "Trace":
        """For a batch of texts padded to `length` tokens. An image's trace is its own."""
        if not self.short:
            return self
        steps = Fraction(length - _TEXT_LENGTHS[0], _TEXT_LENGTHS[1] - _TEXT_LENGTHS[0])

        def fit(a: int, b: int, c: int) -> int:
            return math.ceil(a + steps * (b - a) + steps * (steps - 1) / 2 * (c - 2 * b + a))

        traces = self.short
        return replace(
            self,
            input_shape=Shape(length, 1, 1),
            forward_flops=fit(*(trace.forward_flops for trace in traces)),
            fixed_forward_flops=fit(*(trace.fixed_forward_flops for trace in traces)),
            forward_by_block=list(map(fit, *(trace.forward_by_block for trace in traces))),
            backward_by_depth=list(map(fit, *(trace.backward_by_depth for trace in traces))),
            probeable={n: fit(*(trace.probeable[n] for trace in traces)) for n in self.probeable},
        )

    def forward_flops_of(self, rows: int) -> int:
        fixed = self.fixed_forward_flops
        return fixed + math.ceil((self.forward_flops - fixed) * rows / self.rows)

    def backward_flops_of(self, rows: int) -> int:
        """With nothing frozen. An upper bound where there is a fixed part."""
        return 2 * self.fixed_forward_flops + math.ceil(
            self.backward_by_depth[0] * rows / self.rows
        )


def pool_features(output: object, rows: int) -> Tensor:
    if not isinstance(output, Tensor) or output.ndim not in (2, 4) or output.shape[0] != rows:
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise InvalidValueError(f"it must return N×D features or an N×C×H×W map, not {found}")
    return output if output.ndim == 2 else output.mean((2, 3))


def trace_backbone(module: nn.Module, size: tuple[int, int], rows: int) -> Trace:
    """Trace on colour images or, if the module takes none, on grey ones."""
    shapes = [Shape(*size, channels) for channels in (3, 1)]
    return first_that_runs(partial(trace_module, module, partial(_images, rows)), shapes)


def trace_text_backbone(module: nn.Module, size: tuple[int, int], rows: int) -> Trace:
    shapes = (Shape(length, 1, 1) for length in _TEXT_LENGTHS)
    work = partial(trace_module, module, partial(token_ids, rows))
    short = tuple(first_that_runs(work, [shape], "token ids") for shape in shapes)
    return replace(short[-1], short=short).at(size[0])


def trace_feature_backbone(module: nn.Module, size: tuple[int, int], rows: int) -> Trace:
    work = partial(trace_module, module, partial(_vectors, rows))
    return first_that_runs(work, [Shape(*size, 1)], f"vectors of {size[0]} numbers")


def first_that_runs(
    work: Callable[[Shape, str], Found], shapes: list[Shape], inputs: str = "these images"
) -> Found:
    """`work` traces a module on an input's shape and a device's name."""
    # The module is foreign code, and may fail in any way.
    for shape in shapes:
        # A counter that the user runs around us must not take shape inference for work.
        with suppress(Exception), without_dispatch_modes():
            return work(shape, "meta")
    failures = []
    for shape in shapes:  # A module that branches on its values needs real ones.
        try:
            return work(shape, "cpu")
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            failures.append(f"{shape}: {error}" if len(shapes) > 1 else repr(error))
    raise InvalidValueError(f"the backbone cannot take {inputs}. {' '.join(failures)}")


class _ForwardCounter(OperatorCounter):
    """Charges each operator to the trainable parameter that was used last."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.names = {id(p): name for name, p in module.named_parameters() if p.requires_grad}
        self.flops_by_parameter: Counter[str] = Counter()  # in order of first use
        self.latest = ""

    def record(self, args: Sequence[Any], flops: int) -> None:
        super().record(args, flops)
        for operand in tree_leaves(args):
            if id(operand) in self.names:
                self.latest = self.names[id(operand)]
                self.flops_by_parameter[self.latest] += 0
        if self.latest:
            self.flops_by_parameter[self.latest] += flops


def _images(rows: int, shape: Shape) -> Tensor:
    return torch.rand(rows, shape.channels, shape.height, shape.width)


def token_ids(rows: int, shape: Shape) -> Tensor:
    ids = torch.ones(rows, shape.height, dtype=torch.int64)
    ids[0, -1] = PADDING
    return ids


def _vectors(rows: int, shape: Shape) -> Tensor:
    return torch.rand(rows, shape.height)


def copied(module: nn.Module, device: str) -> nn.Module:
    """In fp32. A copy on meta tensors takes no memory, however large the model."""
    twins: dict[int, Tensor] = {}
    for weight in module.parameters() if device == "meta" else ():
        twins[id(weight)] = nn.Parameter(weight.detach().to(device), weight.requires_grad)
    return copy.deepcopy(module, twins).to(device).float()


def trace_module(
    original: nn.Module,
    example: Callable[[Shape], Tensor],
    shape: Shape,
    device: str,
    options: dict[str, Any] | None = None,
) -> Trace:
    with seeded(0), torch.inference_mode(False):
        module = copied(original, device)
        if options:
            vars(module)["forward"] = partial(module.forward, **options)
        with torch.device(device):
            images = example(shape)
        rows = len(images)
        with _ForwardCounter(module) as forward:
            features = pool_features(module(images), rows)
        used = list(forward.flops_by_parameter) if features.requires_grad else []
        blocks = split_blocks(module, used)
        backward = [_count_backward(module, features, blocks)] if blocks else []
        # Where the whole pass drew nothing, the shorter ones are spared the cost of redirecting.
        with nullcontext() if backward and backward[0].draws else without_dispatch_modes():
            backward += [
                _count_backward(module, features, blocks[n:]) for n in range(1, len(blocks))
            ]
        fixed_flops = _fixed_forward_flops(module, images, forward.flops)
        probeable = _probeable_layers(module, images, set(used))
        with OperatorCounter() as evaluation:
            foldable = foldable_pairs(module, images)
        passes = zip(
            ("training", "evaluation", "backward"), (forward, evaluation, *backward), strict=False
        )
        return Trace(
            rows=rows,
            input_shape=shape,
            feature_width=features.shape[1],
            blocks=blocks,
            forward_flops=forward.flops,
            fixed_forward_flops=fixed_flops,
            forward_by_block=[
                sum(forward.flops_by_parameter[name] for name in block.parameters)
                for block in blocks
            ],
            backward_by_depth=[counter.flops for counter in backward] + [0],
            probeable=probeable,
            # A module that needs real values may take another path on other images.
            foldable=foldable if device == "meta" else [],
            unpriced=sorted(forward.unpriced.union(*(counter.unpriced for counter in backward))),
            draws=frozenset(name for name, counter in passes if counter.draws),
        )


def _count_backward(module: nn.Module, features: Tensor, live: list[Block]) -> OperatorCounter:
    parameters = [module.get_parameter(name) for block in live for name in block.parameters]
    seed = torch.ones_like(features)
    with OperatorCounter() as counter:
        torch.autograd.grad(features, parameters, seed, retain_graph=True, allow_unused=True)
    return counter


def _fixed_forward_flops(module: nn.Module, images: Tensor, batch_flops: int) -> int:
    with OperatorCounter() as doubled:
        module(torch.cat([images, images]))
    return max(0, 2 * batch_flops - doubled.flops)


def _probeable_layers(module: nn.Module, images: Tensor, trainable: set[str]) -> dict[str, int]:
    """Plain linear and convolution layers that run once, with samples along their first axis."""
    shapes: dict[str, list[torch.Size]] = defaultdict(list)
    with torch.no_grad(), ExitStack() as hooks:
        for name, layer in module.named_modules():
            if f"{name}.weight" in trainable and _is_plain(layer):
                hooks.enter_context(
                    layer.register_forward_hook(
                        lambda _, __, out, name=name: shapes[name].append(out.shape)
                    )
                )
        module(images[:2])
        module(torch.cat([images[:1]] * 3))
    return {
        name: calls[0].numel() // (2 * len(module.get_parameter(f"{name}.weight")))
        for name, calls in shapes.items()
        if len(calls) == 2 and calls[0][0] * 3 == calls[1][0] * 2
    }


def _is_plain(layer: nn.Module) -> bool:
    """Subclasses that pad or standardise in `forward` have another gradient."""
    if isinstance(layer, nn.Conv2d) and type(layer).forward is nn.Conv2d.forward:
        return layer.padding_mode == "zeros"
    return type(layer).forward is nn.Linear.forward
