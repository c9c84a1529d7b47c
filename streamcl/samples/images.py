"""Images as a kind of input."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from streamcl.core.errors import InvalidTypeError, InvalidValueError
from streamcl.core.prompt import Prompt
from streamcl.core.shape import Shape
from streamcl.networks.builtin import Size
from streamcl.networks.catalog import Backbone
from streamcl.networks.trace import Trace, trace_backbone
from streamcl.samples.features import is_features
from streamcl.samples.kind import INPUTS, Encoded, InputKind, KeptKind
from streamcl.samples.pixels import as_pixels, conform, on_a_ground

MAX_INPUT_SIDE = 1024
#: ITU-R 601, as Pillow has it.
_LUMA = (0.299, 0.587, 0.114)
#: By the most pixels. A small image will be enlarged, and any flaw of its compression with it.
_PACKING: tuple[tuple[float, dict[str, Any]], ...] = (
    (64 * 64, {"format": "PNG"}),
    (128 * 128, {"format": "JPEG", "quality": 95, "subsampling": "4:4:4"}),
    (np.inf, {"format": "JPEG", "quality": 88}),
)


class Images(KeptKind):
    name, noun, dtype, augments, compresses = "images", "image", torch.uint8, True, True
    lost = None

    def __init__(self, backbone: Backbone, shape: Shape, device: torch.device) -> None:
        super().__init__(backbone, shape, device)
        self.layout, self.normalisation = backbone.layout, backbone.normalisation
        self.is_flipped = bool((backbone.description or {}).get("bgr"))
        self.mean, self.std = (
            255 * torch.tensor(values[: shape.channels], device=device).view(-1, 1, 1)
            for values in backbone.normalisation
        )

    @staticmethod
    def recognises(x: object) -> bool:
        return not (isinstance(x, str | Prompt) or is_features(x))

    @staticmethod
    def trace(backbone: Backbone, size: Size, rows: int) -> Trace:
        return trace_backbone(backbone.module, size, rows)

    @staticmethod
    def read(x: object, backbone: Backbone) -> tuple[np.ndarray, bool]:
        if is_features(x):
            raise InvalidTypeError(
                "this learner takes images, not vectors or dicts. For those, make a learner with "
                "the backbone auto, mlp:WIDTH or linear, and no image_size"
            )
        return as_pixels(x), False

    @staticmethod
    def size_for(first: np.ndarray, max_features: int | None) -> Size:
        height, width, _ = first.shape
        if max(height, width) > MAX_INPUT_SIDE:
            raise InvalidValueError(
                f"the first image is {height}×{width}, and a network's input is at most "
                f"{MAX_INPUT_SIDE} pixels a side; set image_size to have images reduced"
            )
        return height, width

    def describe(self, shape: Shape) -> str:
        return f"{shape} images"

    def prediction_rows(self) -> int:
        return self._rows_for(self.shape.height * self.shape.width, 2**18, 2**21)

    def prepare(self, batch: Tensor) -> Tensor:
        x, size = batch.permute(0, 3, 1, 2).float(), self.shape[:2]
        if x.shape[2:] != size:
            shrinks = x.shape[2] > size[0] or x.shape[3] > size[1]
            x = interpolate(x, size, mode="bicubic", antialias=shrinks).clamp_(0, 255)
        if x.shape[1] == 1:
            # Not contiguous(), which leaves a grey batch with strides that pass for either layout.
            x = x.expand(-1, self.shape.channels, -1, -1).clone(memory_format=self.layout)
        return x.contiguous(memory_format=self.layout).sub_(self.mean).div_(self.std)

    def card(self) -> dict[str, Any]:
        mean, std = self.normalisation
        pixels = {"mean": mean, "std": std} | ({"bgr": True} if self.is_flipped else {})
        return {"image_size": self.shape[:2], "channels": self.shape[2], **pixels}

    def onnx_examples(self) -> dict[str, tuple[Tensor, int]]:
        height, width, _ = self.shape
        return {"images": (torch.zeros(5, height + 2, width + 4, 3, dtype=torch.uint8), 4)}

    def from_onnx(self, *given: Tensor) -> Tensor:
        """As the learner does: a larger image is reduced smoothly, and a smaller one enlarged."""
        x, (height, width, channels) = given[0].permute(0, 3, 1, 2).float(), self.shape
        x = torch.cat([x, x, x], 1)[:, :3]  # grey, colour, or colour and alpha
        opaque = torch.full_like(x, 255)
        alpha = torch.cat([given[0].permute(0, 3, 1, 2).float()[:, 3:], opaque], 1)[:, :1]
        x = on_a_ground(x, alpha)
        if channels == 1:
            x = (x * torch.tensor(_LUMA).view(3, 1, 1)).sum(1, keepdim=True)
        within: Any = torch.sym_min(x.shape[2], height), torch.sym_min(x.shape[3], width)
        x = interpolate(x, within, mode="bicubic", antialias=True).round().clamp(0, 255)
        x = interpolate(x, (height, width), mode="bicubic").clamp(0, 255)
        return (x - self.mean) / self.std

    def slot_shape(self, values: np.ndarray) -> Shape:
        return self.shape if values.shape == self.shape else Shape(*values.shape).within(self.shape)

    def reduced(self, values: np.ndarray) -> np.ndarray:
        """As in the memory, Pillow reduces an image and the device enlarges it."""
        return conform(values, self.slot_shape(values))

    def shrunk(self, x: Any) -> Any:
        return self.reduced(x)

    def packed(self, sample: Encoded) -> bytes:
        """The pixels alone, no larger than the network's input."""
        pixels = self.reduced(sample.fields[INPUTS])
        image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
        pixel_count = image.width * image.height
        options = next(options for most, options in _PACKING if pixel_count <= most)
        image.save(file := io.BytesIO(), **options)
        return file.getvalue()

    @staticmethod
    def unpacked(packed: bytes) -> np.ndarray:
        return np.atleast_3d(np.array(Image.open(io.BytesIO(packed), formats=["JPEG", "PNG"])))

    def batch_of(self, packed: Sequence[bytes]) -> np.ndarray:
        return np.array([conform(self.unpacked(one), self.shape) for one in packed])

    def for_adapters(self, backbone: Backbone, shape: Shape) -> tuple[InputKind, KeptKind]:
        return (resized := Images(backbone, shape, self.device)), resized
