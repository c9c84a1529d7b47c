"""Images as users give them, turned into what a viewer would show: uint8 H×W×C, grey or colour."""

import struct
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from streamcl.core.errors import InvalidTypeError, InvalidValueError
from streamcl.core.shape import Shape

MAX_PIXELS, MAX_SIDE = 64_000_000, 65_535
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
#: A pixel would not show on white if no channel is below this.
_PALE = 224
#: An image is pale if the pixels that would show are less than this share of it, and of its ground.
_SHOWING_SHARE = 0.1


def open_image(file: Path | IO[bytes], formats: tuple[str, ...] | None = None) -> Image.Image:
    """Not yet decoded. Registering HEIC with Pillow would change it for the whole process."""
    try:
        return Image.open(file, formats=formats)
    except UnidentifiedImageError as error:
        from pillow_heif import HeifImageFile

        if not isinstance(file, Path):
            file.seek(0)
        try:
            return HeifImageFile(file)
        except SyntaxError:
            raise error from None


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
    if pixels.dtype != np.uint8:
        pixels = (pixels >> 8).astype(np.uint8)
    if (pixels := np.atleast_3d(pixels)).shape[2] in (1, 3):
        return pixels
    if pixels[:, :, -1].min() == 255:
        return pixels[:, :, :-1]
    layers = torch.from_numpy(pixels.astype(np.float32)).permute(2, 0, 1)[None]
    return on_a_ground(layers[:, :-1], layers[:, -1:])[0].permute(1, 2, 0).byte().numpy()


def on_a_ground(colours: Tensor, alpha: Tensor) -> Tensor:
    """N×C×H×W values up to 255, laid on white or, if they would vanish there, on black."""
    alpha = alpha / 255
    showing, covered, clear = (
        part.sum((2, 3), keepdim=True)
        for part in (alpha * (colours.amin(1, keepdim=True) < _PALE), alpha, 1 - alpha)
    )
    ground = 255 * (showing >= _SHOWING_SHARE * torch.minimum(covered, clear))
    return (colours * alpha + ground * (1 - alpha)).round()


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
    try:
        upright = _upright(image)
        if upright.mode in ("La", "RGBa"):  # Pillow converts these only by way of plain alpha.
            upright = upright.convert(upright.mode.upper())
        if upright.mode[0] not in "IF":  # convert() would clip those, not scale them
            mode = "L" if upright.mode in ("1", "L", "LA") else "RGB"
            return np.asarray(upright.convert(mode + "A" * upright.has_transparency_data))
        levels = np.array(upright)
    except DECODE_ERRORS as error:
        raise InvalidValueError(f"the image is corrupt: {error}") from error
    if image.mode == "F":
        return _from_tensor(torch.from_numpy(levels)[None])
    if not 0 <= levels.min() <= levels.max() < 2**16:
        raise InvalidValueError(
            f"an image has at most 16 bits, and this one runs from {levels.min()} to {levels.max()}"
        )
    # Pillow opens a 16-bit PGM in mode I, which is also what it makes of 8 bits on request.
    if image.mode == "I" and image.format not in ("PPM", "PNG") and levels.max() < 2**8:
        return levels.astype(np.uint8)
    return np.dstack([levels, (2**16 - 1) * (levels != image.info.get("transparency", -1))])


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's own function also writes the tags again, which fails on many cameras' odd ones."""
    image.load()  # A TIFF is turned as it loads.
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation))
    except (*DECODE_ERRORS, TypeError, struct.error):  # The tags are damaged, and not the pixels.
        turn = None
    return image if turn is None else image.transpose(turn)


def _from_array(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind != "u" or array.itemsize > 2:
        raise InvalidTypeError(f"an image array must have dtype uint8 or uint16, not {array.dtype}")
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
    elif tensor.dtype not in (torch.uint8, torch.uint16):
        raise InvalidTypeError(f"an image tensor must be uint8 or float, not {tensor.dtype}")
    return tensor.permute(1, 2, 0).numpy()
