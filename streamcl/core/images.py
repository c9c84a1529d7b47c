"""Images as users give them, checked and turned into uint8 H×W×C arrays of 1 or 3 channels."""

from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

MAX_PIXELS = 64_000_000
# What Pillow's decoders raise on a damaged file.
DECODE_ERRORS = (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError)
_ROUNDING_SLACK = 1e-3


class Shape(NamedTuple):
    height: int
    width: int
    channels: int

    def __str__(self) -> str:
        return f"{self.height}×{self.width} {'grey' if self.channels == 1 else 'colour'}"

    def within(self, limit: "Shape") -> "Shape":
        return Shape(*map(min, self, limit))

    def covering(self, other: "Shape") -> "Shape":
        return Shape(*map(max, self, other))


def as_pixels(image: object) -> np.ndarray:
    """Check one image. The result may share memory with it, so callers must not write to it."""
    if isinstance(image, Image.Image):
        pixels = _from_pil(image)
    elif isinstance(image, torch.Tensor):
        pixels = _from_tensor(image)
    elif isinstance(image, np.ndarray):
        pixels = _from_array(image)
    else:
        raise TypeError(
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
    if not 0 < height * width <= MAX_PIXELS:
        raise ValueError(f"an image must have 1 to {MAX_PIXELS:,} pixels, not {height}×{width}")


def _from_pil(image: Image.Image) -> np.ndarray:
    _check_size(image.height, image.width)
    if image.mode in ("F", "I"):
        raise ValueError(f"PIL mode {image.mode!r} has no fixed range; convert it to 'L' or 'RGB'")
    try:
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith("I;16"):  # convert() would clip these, not scale them
            return (np.asarray(upright) >> 8).astype(np.uint8)
        return np.asarray(upright.convert("L" if upright.mode in ("1", "L", "LA") else "RGB"))
    except DECODE_ERRORS as error:
        raise ValueError(f"the image is corrupt: {error}") from error


def _from_array(array: np.ndarray) -> np.ndarray:
    if array.dtype != np.uint8:
        raise TypeError(f"an image array must have dtype uint8, not {array.dtype}")
    if not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))):
        raise ValueError(
            f"an image array must have shape H×W or H×W×C with 1, 3 or 4 channels: {array.shape}"
        )
    _check_size(*array.shape[:2])
    return array


def _from_tensor(tensor: torch.Tensor) -> np.ndarray:
    if tensor.ndim != 3 or tensor.shape[0] not in (1, 3, 4):
        raise ValueError(
            f"an image tensor must have shape C×H×W with 1, 3 or 4 channels: {tuple(tensor.shape)}"
        )
    _check_size(*tensor.shape[1:])
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point():
        if not tensor.isfinite().all():
            raise ValueError("the image holds NaN or infinite values")
        low, high = map(float, tensor.aminmax())
        if low < -_ROUNDING_SLACK or high > 1 + _ROUNDING_SLACK:
            raise ValueError(
                f"a float image must lie in [0, 1], not [{low:.3g}, {high:.3g}]; "
                "pass it without normalising it"
            )
        tensor = tensor.float().mul(255).round().to(torch.uint8)
    elif tensor.dtype != torch.uint8:
        raise TypeError(f"an image tensor must be uint8 or float, not {tensor.dtype}")
    return tensor.permute(1, 2, 0).numpy()
