"""Images as users give them, checked and turned into uint8 H×W×C arrays of 1 or 3 channels."""

import struct
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor
from torch.nn.functional import interpolate

from streamcl.core.errors import InvalidTypeError, InvalidValueError
from streamcl.core.prompt import Prompt
from streamcl.core.shape import Shape
from streamcl.networks.builtin import Size
from streamcl.networks.catalog import Backbone
from streamcl.networks.trace import Trace, trace_backbone
from streamcl.samples.features import is_features
from streamcl.samples.kind import InputKind

MAX_PIXELS, MAX_SIDE = 64_000_000, 65_535
MAX_INPUT_SIDE = 1024
# What Pillow's decoders raise on a damaged file.
DECODE_ERRORS = (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError)
_TURNS: dict[Any, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_ROUNDING_SLACK = 1e-3
#: ITU-R 601, as Pillow has it.
_LUMA = (0.299, 0.587, 0.114)


class Images(InputKind):
    name, noun, dtype, augments, compresses = "images", "image", torch.uint8, True, True

    def __init__(self, backbone: Backbone, shape: Shape, device: torch.device) -> None:
        super().__init__(backbone, shape, device)
        self.layout, self.normalisation = backbone.layout, backbone.normalisation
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
            x = interpolate(x, size, mode="bicubic").clamp_(0, 255)
        if x.shape[1] == 1:
            # Not contiguous(), which leaves a grey batch with strides that pass for either layout.
            x = x.expand(-1, self.shape.channels, -1, -1).clone(memory_format=self.layout)
        return x.contiguous(memory_format=self.layout).sub_(self.mean).div_(self.std)

    def card(self) -> dict[str, Any]:
        mean, std = self.normalisation
        return {"image_size": self.shape[:2], "channels": self.shape[2], "mean": mean, "std": std}

    def onnx_examples(self) -> dict[str, tuple[Tensor, int]]:
        height, width, _ = self.shape
        return {"images": (torch.zeros(5, height + 2, width + 4, 3, dtype=torch.uint8), 4)}

    def from_onnx(self, *given: Tensor) -> Tensor:
        """As the learner does: a larger image is reduced smoothly, and a smaller one enlarged."""
        x, (height, width, channels) = given[0].permute(0, 3, 1, 2).float(), self.shape
        x = torch.cat([x, x, x], 1)[:, :3]  # grey, colour, or colour and alpha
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


def as_pixels(image: object) -> np.ndarray:
    """Check one image. The result may share memory with it, so callers must not write to it."""
    if isinstance(image, Image.Image):
        pixels = _from_pil(image)
    elif isinstance(image, torch.Tensor):
        pixels = _from_tensor(image)
    elif isinstance(image, np.ndarray):
        pixels = _from_array(image)
    else:
        raise InvalidTypeError(
            "an image must be a PIL image, a uint8 array (H×W×C or H×W) or a C×H×W tensor, "
            f"not {type(image).__name__}"
            + (". Text needs a text backbone, such as an hf: one" if isinstance(image, str) else "")
        )
    return pixels[:, :, None] if pixels.ndim == 2 else pixels[:, :, :3]


def conform(pixels: np.ndarray, shape: Shape) -> np.ndarray:
    """Resize (bicubic, antialiased) and convert between grey and colour, as needed."""
    if pixels.shape == shape:
        return pixels
    image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
    image = image.resize((shape.width, shape.height), Image.Resampling.BICUBIC)
    return np.asarray(image.convert("L" if shape.channels == 1 else "RGB")).reshape(shape)


def _check_size(height: int, width: int) -> None:
    if max(height, width) > MAX_SIDE:
        raise InvalidValueError(f"an image's side is at most {MAX_SIDE:,}, not {height}×{width}")
    if not 0 < height * width <= MAX_PIXELS:
        raise InvalidValueError(
            f"an image must have 1 to {MAX_PIXELS:,} pixels, not {height}×{width}"
        )


def _from_pil(image: Image.Image) -> np.ndarray:
    _check_size(image.height, image.width)
    if image.mode in ("F", "I"):
        raise InvalidValueError(
            f"PIL mode {image.mode!r} has no fixed range; convert it to 'L' or 'RGB'"
        )
    try:
        upright = _upright(image)
        if upright.mode.startswith("I;16"):  # convert() would clip these, not scale them
            return (np.asarray(upright) >> 8).astype(np.uint8)
        if upright.mode in ("La", "RGBa"):  # Pillow converts these only by way of plain alpha.
            upright = upright.convert(upright.mode.upper())
        return np.asarray(upright.convert("L" if upright.mode in ("1", "L", "LA") else "RGB"))
    except DECODE_ERRORS as error:
        raise InvalidValueError(f"the image is corrupt: {error}") from error


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's own function also writes the tags again, which fails on many cameras' odd ones."""
    image.load()  # A TIFF is turned as it loads.
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation))
    except (*DECODE_ERRORS, TypeError, struct.error):  # The tags are damaged, and not the pixels.
        turn = None
    return image if turn is None else image.transpose(turn)


def _from_array(array: np.ndarray) -> np.ndarray:
    if array.dtype != np.uint8:
        raise InvalidTypeError(f"an image array must have dtype uint8, not {array.dtype}")
    if not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))):
        raise InvalidValueError(
            f"an image array must have shape H×W or H×W×C with 1, 3 or 4 channels: {array.shape}"
        )
    _check_size(*array.shape[:2])
    return array


def _from_tensor(tensor: torch.Tensor) -> np.ndarray:
    if tensor.ndim != 3 or tensor.shape[0] not in (1, 3, 4):
        raise InvalidValueError(
            f"an image tensor must have shape C×H×W with 1, 3 or 4 channels: {tuple(tensor.shape)}"
        )
    _check_size(*tensor.shape[1:])
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point():
        if not tensor.isfinite().all():
            raise InvalidValueError("the image holds NaN or infinite values")
        low, high = map(float, tensor.aminmax())
        if low < -_ROUNDING_SLACK or high > 1 + _ROUNDING_SLACK:
            raise InvalidValueError(
                f"a float image must lie in [0, 1], not [{low:.3g}, {high:.3g}]; "
                "pass it without normalising it"
            )
        tensor = tensor.float().mul(255).round().to(torch.uint8)
    elif tensor.dtype != torch.uint8:
        raise InvalidTypeError(f"an image tensor must be uint8 or float, not {tensor.dtype}")
    return tensor.permute(1, 2, 0).numpy()
