"""Per-sample gradients at a few weights, read off the ordinary backward pass.

A weight's gradient is one input channel times one output-gradient channel, summed over
positions. Leaving out the sum over the batch gives each sample's share of it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from streamcl.core.state import Part
from streamcl.core.torch_private import padding_of
from streamcl.memory.retrieval import Sketch
from streamcl.networks.trace import Trace

PROBED_SHARE = 0.0005
#: Cosines over fewer coordinates than this are mostly noise.
MIN_COORDINATES = 32
#: A probe's time goes to each layer's gathers, hardly to its coordinates.
PROBED_LAYERS = 4


@dataclass(frozen=True)
class _Layer:
    module: nn.Module
    block: int
    positions: int


class GradientProbe(Part):
    arrays = ("layer_indices", "weight_indices")

    def __init__(self, backbone: nn.Module, trace: Trace, rng: Generator) -> None:
        self.batch_rows = trace.rows
        self.layers = [
            _Layer(backbone.get_submodule(owner), index, trace.probeable[owner])
            for index, block in enumerate(trace.blocks)
            for owner, _, kind in (name.rpartition(".") for name in block.parameters)
            if kind == "weight" and owner in trace.probeable
        ]
        sizes = np.array([layer.module.get_parameter("weight").numel() for layer in self.layers])
        layers, weights = _choose_coordinates(sizes.astype(np.int64), rng)
        #: For each coordinate, its layer and its place in that layer's flattened weight.
        self.layer_indices = layers.astype(np.int32)
        self.weight_indices = torch.tensor(weights, dtype=torch.int32)

    @property
    def coordinates(self) -> int:
        return len(self.layer_indices)

    def flops(self, depth: int) -> int:
        live = (
            layer for index in self.layer_indices if (layer := self.layers[index]).block >= depth
        )
        return sum(2 * self.batch_rows * layer.positions for layer in live)

    @contextmanager
    def recording(self) -> Iterator[Tensor]:
        """Yield rows × coordinates, which the backward pass of a forward pass in here fills."""
        indices = self.weight_indices.long()
        gradients = torch.zeros(self.batch_rows, self.coordinates, device=indices.device)
        probed = np.unique(self.layer_indices, return_index=True, return_counts=True)
        with ExitStack() as hooks:
            for index, start, count in zip(*probed, strict=True):
                tap = partial(_tap, indices[start:][:count], gradients[:, start : start + count])
                hooks.enter_context(self.layers[index].module.register_forward_hook(tap))
            yield gradients

    def sketch(self, gradients: Tensor, depth: int) -> Sketch:
        frozen_layers = sum(layer.block < depth for layer in self.layers)
        first_live = int(np.searchsorted(self.layer_indices, frozen_layers))
        return Sketch(gradients[:, first_live:], first_live)


def _choose_coordinates(sizes: np.ndarray, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """The largest layer of each stretch of the depth stands in for that stretch's weights."""
    total = int(sizes.sum())
    count = min(total, max(MIN_COORDINATES, round(total * PROBED_SHARE)))
    stretches = [s for s in np.array_split(np.arange(len(sizes)), PROBED_LAYERS) if len(s)]
    probed = np.array([stretch[::-1][sizes[stretch[::-1]].argmax()] for stretch in stretches], int)
    if sizes[probed].sum() < 2 * count:  # A tiny network has no weights to leave out.
        stretches, probed = list(np.arange(len(sizes))[:, None]), np.arange(len(sizes))
    reached = np.cumsum([0, *(sizes[stretch].sum() for stretch in stretches)])
    counts = np.diff(-(-reached * count // max(total, 1)))
    chosen = [
        np.sort(rng.choice(size, share, replace=share > size))
        for size, share in zip(sizes[probed], counts, strict=True)
    ]
    return np.repeat(probed, counts), np.concatenate([np.zeros(0, int), *chosen])


def _tap(
    indices: Tensor, into: Tensor, layer: nn.Module, inputs: tuple[Tensor], output: Tensor
) -> None:
    layer_input = inputs[0].detach()

    def record(output_gradient: Tensor) -> None:
        if isinstance(layer, nn.Conv2d):
            left, right = _convolution_factors(layer, indices, layer_input, output_gradient)
        else:
            left, right = _linear_factors(indices, layer_input, output_gradient, len(into))
        into.copy_((left * right).sum(list(range(2, left.ndim))).T)

    if output.requires_grad:
        output.register_hook(record)


def _linear_factors(
    indices: Tensor, x: Tensor, gradient: Tensor, rows: int
) -> tuple[Tensor, Tensor]:
    """Both factors as coordinates × rows × positions. Swin's windows fold into positions."""
    width = x.shape[-1]
    return (
        x.reshape(rows, -1, width).permute(2, 0, 1)[indices % width],
        gradient.reshape(rows, -1, gradient.shape[-1]).permute(2, 0, 1)[indices // width],
    )


def _convolution_factors(
    layer: nn.Conv2d, indices: Tensor, x: Tensor, gradient: Tensor
) -> tuple[Tensor, Tensor]:
    """Both factors as coordinates × rows × output height × output width."""
    padded = nn.functional.pad(x, padding_of(layer))
    per_row, per_plane, per_line, per_pixel = padded.stride()
    kernel = layer.weight.shape[1:]
    steps = (per_plane, per_line * layer.dilation[0], per_pixel * layer.dilation[1])
    reach = 1 + int(np.dot(np.subtract((x.shape[1], *kernel[1:]), 1), steps))
    # Entry n is what a weight sees, if the first value that it sees lies n values in.
    windows = padded.as_strided(
        (reach, len(x), *gradient.shape[2:]),
        (1, per_row, per_line * layer.stride[0], per_pixel * layer.stride[1]),
    )
    outputs = indices // kernel.numel()
    starts = torch.arange(reach, device=x.device).as_strided(kernel, steps)
    starts = starts.take(indices % kernel.numel())
    if layer.groups > 1:
        starts += outputs // (layer.out_channels // layer.groups) * (kernel[0] * per_plane)
    return _rows(windows, starts), _rows(gradient.transpose(0, 1), outputs)


def _rows(view: Tensor, rows: Tensor) -> Tensor:
    """index_select is faster on a CPU. Elsewhere it may first copy the whole view."""
    return view.index_select(0, rows) if view.is_cpu else view[rows]
