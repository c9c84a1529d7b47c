"""Records as JSON, the form that HTTP and the brokers carry."""

import base64
import binascii
import io
import json
import math
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from streamcl.core.errors import InvalidTypeError, InvalidValueError, check_choice, shown
from streamcl.core.prompt import Prompt
from streamcl.learner.corrections import ACTIONS
from streamcl.live.records import FIELDS, Record
from streamcl.samples.images import DECODE_ERRORS, as_pixels

MAX_PIXELS = 16 * 2**20
#: Pillow would hand some other formats to outside programs.
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")


class TooLargeError(InvalidValueError):
    """Input past a stated limit."""


def parse_json(text: bytes | str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidValueError(f"it is not JSON: {error}") from error


def decode_message(message: bytes) -> dict[str, Any]:
    return from_json(parse_json(message))


def from_json(data: object, most_pixels: int = MAX_PIXELS) -> dict[str, Any]:
    """The record's fields, with an image decoded into `x`."""
    if not isinstance(data, dict):
        raise InvalidTypeError(
            f'a record is an object such as {{"x": [1, 2], "y": "a"}}: {shown(data, 40)}'
        )
    if len(data) == 1 and data.keys() <= ACTIONS.keys():
        return data
    for key in data:
        check_choice("field", key[:40], (*FIELDS, "image", "images"))
    fields = {name: data.get(name) for name in FIELDS}
    x, image = fields["x"], data.get("image")
    if (files := data.get("images")) is not None:
        if not (isinstance(files, list) and isinstance(x, str | None) and image is None):
            raise InvalidTypeError("images is a list of files in base64, and goes with a text as x")
        images = []
        for file in files:
            images.append(decode_image(_from_base64(file), most_pixels))
            most_pixels -= math.prod(images[-1].shape[:2])
        fields["x"] = Prompt(x or "", images)
    elif image is not None:
        if x is not None:
            raise InvalidValueError("give x or image, not both; a prompt takes a list, images")
        fields["x"] = decode_image(_from_base64(image), most_pixels)
    elif isinstance(x, str) and x.startswith("data:image/"):
        fields["x"] = decode_image(_from_base64(x), most_pixels)
    elif isinstance(x, list) and x and isinstance(x[0], list):
        fields["x"] = _from_rows(x)
    elif not isinstance(x, list | dict | str | None):
        raise InvalidTypeError(
            f"x must be a list of numbers, an object, a text or rows of pixels: {x}"
        )
    return fields


def to_json(record: Record) -> dict[str, Any]:
    """What `from_json` reads, so that a dead letter can be sent again."""
    if record.correction:
        return {record.correction.action: record.correction.arguments()}
    x: Any = record.x
    data = {"x": x, "y": record.y, "id": record.id, "task": record.task, "key": record.key}
    if isinstance(x, np.ndarray) and x.ndim == 3:
        data |= {"x": None, "image": _as_png(x)}
    elif isinstance(x, Prompt):
        data |= {"x": x.text, "images": list(map(_as_png, x.images))}
    elif isinstance(x, np.ndarray):
        data["x"] = x.tolist()
    elif isinstance(x, dict):
        data["x"] = {str(key): value for key, value in x.items()}
    return {name: value for name, value in data.items() if value is not None}


def decode_image(file: bytes, most_pixels: int = MAX_PIXELS) -> np.ndarray:
    try:
        with Image.open(io.BytesIO(file), formats=IMAGE_FORMATS) as image:
            if image.width * image.height <= most_pixels:
                return as_pixels(image)
    except Image.DecompressionBombError:
        pass
    except UnidentifiedImageError as error:
        raise InvalidValueError(f"the image is none of: {', '.join(IMAGE_FORMATS)}") from error
    except DECODE_ERRORS as error:
        raise InvalidValueError(f"cannot read the image: {error}") from error
    raise TooLargeError(f"a message holds at most {MAX_PIXELS:,} pixels")


def _as_png(x: np.ndarray) -> str:
    Image.fromarray(x[:, :, 0] if x.shape[2] == 1 else x).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def _from_base64(text: object) -> bytes:
    if not isinstance(text, str):
        raise InvalidTypeError("image must be an image file in base64")
    try:
        return base64.b64decode(text.rpartition(",")[2])
    except (binascii.Error, ValueError) as error:
        raise InvalidValueError(f"image must be an image file in base64: {error}") from error


def _from_rows(rows: list[Any]) -> np.ndarray:
    problem = InvalidValueError(
        "a nested x is an image: H×W or H×W×C integers from 0 to 255. "
        'Send a batch as a list of records, [{"x": …}, {"x": …}]'
    )
    try:
        pixels = np.array(rows)
    except ValueError as error:
        raise problem from error
    if pixels.dtype.kind != "i" or pixels.min() < 0 or pixels.max() > 255:
        raise problem
    return pixels.astype(np.uint8)
