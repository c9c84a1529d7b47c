"""Pricing a backbone by tracing its operators, forward and at every freeze depth.

Where it can, the trace runs on meta tensors, which have shapes but no values.
"""

import copy
import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from streamcl.core.errors import InvalidValueError
from streamcl.core.rng import seeded
from streamcl.core.shape import Shape
from streamcl.core.torch_private import tree_leaves, without_dispatch_modes
from streamcl.networks.backward import count_backward, is_reentrant
from streamcl.networks.binned import binned_layer
from streamcl.networks.blocks import Block, split_blocks
from streamcl.networks.builtin import Mlp
from streamcl.networks.folding import foldable_pairs
from streamcl.networks.operators import OperatorCounter
from streamcl.networks.windows import Windows

#: A transformer's costs are quadratic in the length, so three evenly spaced lengths fix them.
TEXT_LENGTHS = (2, 4, 6)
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
    #: For text, the traces at `TEXT_LENGTHS`. This one is then for the longest that is allowed.
    short: tuple["Trace", ...] = ()
    #: For an encoder and a decoder, what one padded position saves: forward, then by depth.
    savings: tuple[tuple[int, ...], ...] = ()
    #: Where no quadratic fits, as with attention in chunks: a trace at the given lengths.
    exact: Callable[..., "Trace"] | None = None
    #: Whether it uses reentrant gradient checkpointing.
    reenters: bool = False
    #: Where a frozen encoder reads a long text in these.
    windows: Windows | None = None

    def at(self, length: int) -> "Trace":
        """For a batch of texts padded to `length` tokens. An image's trace is its own."""
        if not self.short:
            return self
        if self.windows and length > self.windows.size:
            before, rest = self.windows.lengths(length)
            passes = [self.at(self.windows.size)] * before + [self.at(rest)]
            return replace(self.of_passes(passes), input_shape=Shape(length, 1, 1))
        if self.exact:
            return self.priced_as(self.exact(length))
        past, step = length - TEXT_LENGTHS[0], TEXT_LENGTHS[1] - TEXT_LENGTHS[0]

        def fit(a: int, b: int, c: int) -> int:
            """Newton's form of the quadratic, rounded up."""
            rise = past * (2 * step * (b - a) + (past - step) * (c - 2 * b + a))
            return a - -rise // (2 * step**2)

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

    def of_passes(self, passes: Sequence["Trace"]) -> "Trace":
        """For a frozen encoder that makes all of these."""
        return replace(
            self,
            forward_flops=sum(one.forward_flops for one in passes),
            fixed_forward_flops=sum(one.fixed_forward_flops for one in passes),
        )

    def priced_as(self, other: "Trace") -> "Trace":
        prices = "forward_flops fixed_forward_flops forward_by_block backward_by_depth probeable"
        return replace(self, **{n: getattr(other, n) for n in (*prices.split(), "input_shape")})

    def in_order(self, weights: Sequence[str]) -> "Trace":
        """With each block's weights in this order, where they are among them."""
        places = {name: place for place, name in enumerate(weights)}
        blocks = [
            Block(block.name, tuple(sorted(block.parameters, key=lambda n: places.get(n, 0))))
            for block in self.blocks
        ]
        return replace(self, blocks=blocks)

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
    return first_that_runs(partial(_trace_copy, module, partial(_images, rows)), shapes)


def trace_feature_backbone(module: nn.Module, size: tuple[int, int], rows: int) -> Trace:
    work = partial(_trace_copy, module, partial(_vectors, rows))
    if type(module) is Mlp:  # Meta tensors would take seconds to import their operators.
        with without_dispatch_modes():
            width = layer.input_width if (layer := binned_layer(module)) else size[0]
            return replace(work(Shape(width, 1, 1), "cpu"), input_shape=Shape(*size, 1))
    return first_that_runs(work, [Shape(*size, 1)], f"vectors of {size[0]} numbers")


def first_that_runs(
    work: Callable[[Shape, str], Found], shapes: list[Shape], inputs: str = "these images"
) -> Found:
    """`work` traces a module on an input's shape and a device's name."""
    # The module is foreign code, and may fail in any way.
    for shape in shapes:
        # A counter that the user runs around us must not take shape inference for work.
        with suppress(Exception), without_dispatch_modes(), AsOnRealTensors():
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


class AsOnRealTensors(TorchFunctionMode):
    """Makes a pass on meta tensors cost what a real one does."""

    def __init__(self, decides: bool = False) -> None:
        super().__init__()
        #: transformers asks whether it may skip a mask, and a meta tensor has no values to say.
        self.decides = decides

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if self.decides and function is Tensor.__bool__ and args[0].is_meta:
            return False
        if function is nn.functional.scaled_dot_product_attention and len(args) > 2:
            # A fused kernel gives all three gradients, or none.
            tie = 0 * (args[0].sum() + args[1].sum() + args[2].sum())
            args = [*(operand + tie for operand in args[:3]), *args[3:]]
        return function(*args, **(kwargs or {}))


class _ForwardCounter(OperatorCounter):
    """Charges each operator to the trainable parameter that was used last."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.names = {id(p): name for name, p in module.named_parameters() if p.requires_grad}
        self.flops_by_parameter: Counter[str] = Counter()  # in order of first use
        self.latest = ""
        #: Whether a trainable weight was used with gradients off.
        self.hides_weights = False

    def record(self, args: Sequence[Any], flops: int) -> None:
        super().record(args, flops)
        for operand in tree_leaves(args):
            if id(operand) in self.names:
                self.latest = self.names[id(operand)]
                self.hides_weights |= not torch.is_grad_enabled()
                self.flops_by_parameter[self.latest] += 0
        if self.latest:
            self.flops_by_parameter[self.latest] += flops


def _images(rows: int, shape: Shape) -> Tensor:
    return torch.rand(rows, shape.channels, shape.height, shape.width)


def _vectors(rows: int, shape: Shape) -> Tensor:
    return torch.rand(rows, shape.height)


def copied(module: nn.Module, device: str, shares: bool = False) -> nn.Module:
    """In fp32. It takes no memory on meta tensors, or where it `shares` the weights' values."""
    twins = {
        id(weight): nn.Parameter(weight.detach().to(device, copy=not shares), weight.requires_grad)
        for weight in module.parameters()
    }
    return copy.deepcopy(module, twins).to(device).float()


def _trace_copy(
    original: nn.Module, example: Callable[[Shape], Tensor], shape: Shape, device: str
) -> Trace:
    with seeded(0), torch.inference_mode(False):
        module = copied(original, device)
        with torch.device(device):
            inputs = example(shape)
        trace = trace_module(module, module, inputs, shape)
        with OperatorCounter() as evaluation:
            foldable = foldable_pairs(module, inputs)
    # A module that needs real values may take another path on other images.
    return replace(
        trace,
        foldable=foldable if device == "meta" else [],
        draws=trace.draws | ({"evaluation"} if evaluation.draws else set()),
    )


def trace_module(
    module: nn.Module,
    run: Callable[[Tensor], object],
    inputs: Tensor,
    shape: Shape,
    like: Trace | None = None,
) -> Trace:
    """`run` calls the module. `like` is its trace at another length, which may save a pass."""
    rows = len(inputs)
    features, forward, shapes = _forward(module, run, inputs)
    reenters = False
    if forward.hides_weights and inputs.is_floating_point():
        tracked = inputs.detach().requires_grad_().clone()
        if reenters := is_reentrant((again := _forward(module, run, tracked))[0]):
            inputs, (features, forward, shapes) = tracked, again
    used = list(forward.flops_by_parameter) if features.requires_grad else []
    blocks, by_depth, backward = split_blocks(module, used), list[int](), OperatorCounter()
    if blocks:
        weights = [list(map(module.get_parameter, block.parameters)) for block in blocks]
        by_depth, backward = count_backward(features, weights, reenters)
    if like and not like.fixed_forward_flops:
        fixed_flops, probeable = 0, [name for name in like.probeable if name in shapes]
    else:
        _, doubled, twice = _forward(module, run, torch.cat([inputs, inputs]))
        fixed_flops = max(0, 2 * forward.flops - doubled.flops)
        # Layers that run once, with samples along their first axis.
        probeable = [
            name
            for name, calls in shapes.items()
            if len(calls) == 1 and [2 * calls[0][0]] == [call[0] for call in twice[name]]
        ]
    passes = {"training": forward, "backward": backward}
    return Trace(
        rows=rows,
        input_shape=shape,
        feature_width=features.shape[1],
        blocks=blocks,
        forward_flops=forward.flops,
        fixed_forward_flops=fixed_flops,
        forward_by_block=[
            sum(forward.flops_by_parameter[name] for name in block.parameters) for block in blocks
        ],
        backward_by_depth=[*by_depth, 0],
        probeable={
            name: shapes[name][0].numel() // (rows * len(module.get_parameter(f"{name}.weight")))
            for name in probeable
        },
        foldable=[],
        unpriced=sorted(forward.unpriced | backward.unpriced),
        draws=frozenset(name for name, counter in passes.items() if counter.draws),
        reenters=reenters,
    )


def _forward(
    module: nn.Module, run: Callable[[Tensor], object], inputs: Tensor
) -> tuple[Tensor, _ForwardCounter, dict[str, list[torch.Size]]]:
    """The features, the operators, and the outputs' shapes of the plain layers that train."""
    shapes: dict[str, list[torch.Size]] = defaultdict(list)

    def note(name: str, _: nn.Module, __: object, output: Tensor) -> None:
        if output.requires_grad:
            shapes[name].append(output.shape)

    with ExitStack() as hooks, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
        for name, layer in module.named_modules():
            if name and _is_plain(layer):
                hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        with _ForwardCounter(module) as forward:
            return pool_features(run(inputs), len(inputs)), forward, shapes


def _is_plain(layer: nn.Module) -> bool:
    """Subclasses that pad or standardise in `forward` have another gradient."""
    if not getattr(dict(layer.named_parameters(recurse=False)).get("weight"), "requires_grad", 0):
        return False
    if isinstance(layer, nn.Conv2d) and type(layer).forward is nn.Conv2d.forward:
        return layer.padding_mode == "zeros"
    return type(layer).forward is nn.Linear.forward
