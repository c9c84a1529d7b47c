"""A backbone and a growing linear head, from uint8 images, token ids or features to logits."""

import math

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn.functional import normalize

from streamcl.backbones.catalog import Backbone
from streamcl.backbones.folding import Folded
from streamcl.backbones.trace import Trace, pool_features
from streamcl.core.images import Shape, conform
from streamcl.core.runtime import upload
from streamcl.core.texts import trimmed
from streamcl.heads.readout import cosine_logits

#: Gives a spare row no probability. Unlike -inf, it can be multiplied by a mask.
_SPARE_LOGIT = -1e9
#: Pixels or tokens in one batch of predictions. On a CPU, larger ones fall out of the cache.
BATCH_PIXELS = {"cpu": 256 * 32 * 32, "cuda": 2048 * 32 * 32}
BATCH_TOKENS = {"cpu": 8192, "cuda": 32768}
#: Texts are predicted in groups of one length, rounded up to this.
LENGTH_STEP = 8
#: A standardised feature is clipped to this many standard deviations.
MOST_SPREADS = 6


class GrowingHead(nn.Module):
    """Has spare rows, so that most new classes change no shapes. Spare rows give no logits."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.classes = 0
        self.weight = nn.Parameter(torch.zeros(0, width))
        self.bias = nn.Parameter(torch.zeros(0))

    def forward(self, features: Tensor) -> Tensor:
        return nn.functional.linear(features, self.weight, self.bias)[:, : self.classes]

    def padded(self, features: Tensor, active: Tensor) -> Tensor:
        """A logit for every row, so that a new class changes the mask and no shape."""
        return nn.functional.linear(features, self.weight, self.bias).where(active, _SPARE_LOGIT)

    def grow(self, rows: int) -> None:
        for name, old in list(self.named_parameters()):
            spare = old.new_zeros(rows - len(old), *old.shape[1:])
            setattr(self, name, nn.Parameter(torch.cat([old.detach(), spare])))

    def add_class(self, rng: Generator) -> None:
        width = self.weight.shape[1]
        row = rng.uniform(-1, 1, width) / np.sqrt(width)
        self.weight.detach()[self.classes] = upload(row, self.weight.device)
        self.classes += 1


class CosineHead(GrowingHead):
    """Scores by angle, with no bias. A class's row is zero until a batch first holds the class."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        del self.bias

    def forward(self, features: Tensor) -> Tensor:
        return cosine_logits(features, self.weight)[:, : self.classes]

    def padded(self, features: Tensor, active: Tensor) -> Tensor:
        logits = cosine_logits(features, self.weight)
        return logits.where(active & self.weight.any(1), _SPARE_LOGIT)

    def add_class(self, rng: Generator) -> None:
        self.classes += 1

    @torch.no_grad()
    def start_rows(self, features: Tensor, labels: Tensor) -> None:
        """Set each zero row to the mean unit feature of its class in this batch."""
        shares = ~self.weight[labels].any(1) / (labels[:, None] == labels).sum(1)
        self.weight.index_add_(0, labels, shares[:, None] * normalize(features))


class Network(nn.Module):
    sample_dtype = torch.uint8
    #: Whether every batch has one shape, as CUDA graphs need.
    fixed_shapes = True

    def __init__(self, backbone: Backbone, trace: Trace, device: torch.device, bf16: bool) -> None:
        super().__init__()
        self.device = device
        self.bf16 = bf16
        self.input_shape = trace.input_shape
        self.layout = torch.channels_last if backbone.channels_last else torch.contiguous_format
        self.normalisation = [
            255 * torch.tensor(values[: self.input_shape.channels], device=device).view(-1, 1, 1)
            for values in backbone.normalisation
        ]
        self.backbone = backbone.module
        self.head = GrowingHead(trace.feature_width)
        self.to(device=device, memory_format=self.layout)  # type: ignore[call-overload]
        self._always_in_eval = [layer for layer in self.modules() if not layer.training]
        self._foldable = [
            (self.backbone.get_submodule(conv), self.backbone.get_submodule(norm))
            for conv, norm in trace.foldable
        ]

    @property
    def keeps_running_statistics(self) -> bool:
        """Whether a training pass may change a buffer."""
        training = (layer for layer in self.modules() if layer not in self._always_in_eval)
        return any(True for layer in training for _ in layer.buffers(recurse=False))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.parameters(), *self.buffers()))

    def forward(self, images: Tensor, training: bool = True) -> Tensor:
        return self.head(self.features(images, training))

    def features(self, images: Tensor, training: bool) -> Tensor:
        """fp32 features of uint8 N×H×W×C images no larger than the input shape."""
        if training != self.training:
            self.train(training)
            for layer in self._always_in_eval:
                layer.training = False
        inputs = self._prepare(images)
        # Cast weights must not be cached, or a CUDA graph could replay stale ones.
        with torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=False):
            return pool_features(self.backbone(inputs), len(images)).float()

    def trimmed(self, batch: Tensor) -> Tensor:
        """The batch without the padding that none of its rows needs."""
        return batch

    def reduced(self, pixels: np.ndarray) -> np.ndarray:
        """For prediction. As in the memory, Pillow reduces an image and the device enlarges it."""
        if pixels.shape == self.input_shape:
            return pixels
        return conform(pixels, Shape(*pixels.shape).within(self.input_shape))

    def prediction_rows(self) -> int:
        return max(1, BATCH_PIXELS[self.device.type] // math.prod(self.input_shape[:2]))

    def describe(self, shape: Shape) -> str:
        return f"{shape} images"

    def folded(self) -> Folded:
        return Folded(self._foldable, torch.bfloat16 if self.bf16 else torch.float32)

    def _prepare(self, images: Tensor) -> Tensor:
        x = images.permute(0, 3, 1, 2).float()
        size = self.input_shape[:2]
        if x.shape[2:] != size:
            x = nn.functional.interpolate(x, size, mode="bicubic").clamp_(0, 255)
        if x.shape[1] == 1:
            # Not contiguous(), which leaves a grey batch with strides that pass for either layout.
            x = x.expand(-1, self.input_shape.channels, -1, -1).clone(memory_format=self.layout)
        mean, std = self.normalisation
        return x.contiguous(memory_format=self.layout).sub_(mean).div_(std)


class TextNetwork(Network):
    sample_dtype = torch.int32
    fixed_shapes = False

    def trimmed(self, batch: Tensor) -> Tensor:
        return trimmed(batch)

    def reduced(self, pixels: np.ndarray) -> np.ndarray:
        return trimmed(pixels[None], LENGTH_STEP)[0]

    def prediction_rows(self) -> int:
        return max(1, BATCH_TOKENS[self.device.type] // self.input_shape.height)

    def describe(self, shape: Shape) -> str:
        return f"texts of {self.input_shape.height} tokens"

    def _prepare(self, images: Tensor) -> Tensor:
        return images.flatten(1).long()


class FeatureNetwork(Network):
    sample_dtype = torch.float32
    standardisation: Tensor

    def __init__(self, backbone: Backbone, trace: Trace, device: torch.device, bf16: bool) -> None:
        super().__init__(backbone, trace, device, bf16)
        #: Off for a closed-form head, whose sums could not follow moving statistics.
        self.standardises = True
        self.register_buffer("standardisation", torch.zeros(3, self.input_shape[0], device=device))

    def prediction_rows(self) -> int:
        return max(1, BATCH_PIXELS[self.device.type] // max(self.input_shape.height, 256))

    def describe(self, shape: Shape) -> str:
        return f"samples of {self.input_shape.height} features"

    def _prepare(self, images: Tensor) -> Tensor:
        values = images.flatten(1)
        if not self.standardises:
            return values.nan_to_num()
        means, scales, offsets = self.standardisation
        scores = ((values - means) * scales).clamp_(-MOST_SPREADS, MOST_SPREADS)
        return scores.add_(offsets).nan_to_num_()
