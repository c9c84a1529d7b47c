"""Records as JSON, the form that HTTP and the brokers carry."""

import base64
import binascii
import io
import json
import math
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from PIL import Image, UnidentifiedImageError
from pydantic import (
    BeforeValidator,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
)

from streamcl.core.chat import is_chat
from streamcl.core.errors import InvalidTypeError, InvalidValueError, shown
from streamcl.core.prompt import Prompt
from streamcl.core.shape import Shape
from streamcl.core.validation import validated
from streamcl.learner.corrections import ACTIONS
from streamcl.live.records import Record, as_learner_name, checked_name, plain_sample
from streamcl.samples import pixels
from streamcl.samples.pixels import DECODE_ERRORS, as_pixels, open_image
from streamcl.samples.times import Moment

MAX_PIXELS = 16 * 2**20
#: A photograph of more pixels is reduced, until its shorter side is near this one.
LARGE_PIXELS, REDUCED_SIDE, PIXELS_PER_BYTE = 4 * 2**20, 640, 100
#: Pillow would hand some other formats to outside programs.
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")


class TooLargeError(InvalidValueError):
    """Input past a stated limit."""


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text.rpartition(",")[2])
    except (binascii.Error, ValueError) as error:
        raise InvalidValueError(f"image must be an image file in base64: {error}") from error


def _no_target(y: object) -> None:
    if y is not None:
        raise InvalidValueError("a prediction takes x and no y")


_Name = StrictStr | StrictInt


@dataclass(frozen=True)
class SampleRequest:
    x: Annotated[
        dict[Any, Any] | list[Any] | StrictStr | None,
        Field(description="A dict, a vector, a text, a chat's messages, or rows of pixels."),
    ] = None
    image: Annotated[StrictStr | None, Field(description="In place of x: a file in base64.")] = None
    images: Annotated[
        list[StrictStr] | None, Field(description="Beside a prompt as x: files in base64.")
    ] = None
    id: Annotated[_Name | None, Field(description="Joins x to y, and makes a retry safe.")] = None
    task: _Name | StrictBool | None = None
    key: Annotated[_Name | None, Field(description="What a correction finds the sample by.")] = None

    weight: Annotated[
        StrictInt | StrictFloat | None, Field(description="How many samples it counts as.")
    ] = None

    def __post_init__(self) -> None:
        is_prompt = isinstance(self.x, str | None) or is_chat(self.x)
        if self.images is not None and not (is_prompt and self.image is None):
            raise InvalidValueError(
                "images is a list of files in base64, and goes with a text as x"
            )
        if self.image is not None and self.x is not None:
            raise InvalidValueError("give x or image, not both; a prompt takes a list, images")

    def sample(self, max_pixels: int) -> Any:
        """`x`, with any images decoded."""
        x: Any = self.x
        if self.images is not None:
            images = []
            for file in self.images:
                images.append(decode_image(_from_base64(file), max_pixels))
                max_pixels -= math.prod(images[-1].shape[:2])
            return Prompt.of(x or "", images)
        if self.image is not None or (isinstance(x, str) and x.startswith("data:image/")):
            return decode_image(
                _from_base64(str(x) if self.image is None else self.image), max_pixels
            )
        return _from_rows(x) if isinstance(x, list) and x and isinstance(x[0], list) else x


@dataclass(frozen=True)
class LearnRequest(SampleRequest):
    y: Annotated[
        _Name | StrictBool | StrictFloat | list[_Name] | dict[str, Any] | None,
        Field(description="The label, the list of labels, the number or the answer."),
    ] = None

    def record(self, x: object) -> Record:
        return Record.checked(x, self.y, self.id, self.task, self.key, self.weight)


@dataclass(frozen=True)
class PredictRequest(SampleRequest):
    y: Annotated[None, BeforeValidator(_no_target)] = None

    def record(self, x: object) -> Record:
        """It needs no id."""
        if x is None:
            raise InvalidValueError("a prediction takes x and no y")
        if self.id is not None:
            return Record.checked(x, None, self.id, self.task, self.key, self.weight)
        return Record(plain_sample(x), task=checked_name(self.task, "task"))


def parse_json(text: bytes | str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidValueError(f"it is not JSON: {error}") from error


def decode_message(message: bytes) -> object:
    """A broker's message, as a record or a correction."""
    data = as_object(parse_json(message))
    name = as_learner_name(data.pop("learner")) if "learner" in data else None
    if is_correction(data):
        return data | ({} if name is None else {"learner": name})
    request = validated(LearnRequest, data, "field")
    record = request.record(request.sample(MAX_PIXELS))
    return record if name is None else replace(record, learner=name)


def as_object(data: object) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise InvalidTypeError(
            f'a record is an object such as {{"x": [1, 2], "y": "a"}}: {shown(data, 40)}'
        )
    return data


def is_correction(data: dict[str, Any]) -> bool:
    return len(data) == 1 and data.keys() <= ACTIONS.keys()


def to_json(record: Record) -> dict[str, Any]:
    """What `decode_message` reads, so that a dead letter can be sent again."""
    if record.correction:
        return {record.correction.action: record.correction.arguments()}
    x: Any = record.x
    data = {"x": x, "y": record.y, "id": record.id, "task": record.task, "key": record.key}
    data["weight"] = record.weight
    if isinstance(x, np.ndarray) and x.ndim == 3:
        data |= {"x": None, "image": _as_png(x)}
    elif isinstance(x, Prompt):
        messages = [{"role": role, "content": text} for role, text in x.turns]
        is_plain = not x.history and x.role == "user"
        data |= {"x": x.text if is_plain else messages, "images": list(map(_as_png, x.images))}
    elif isinstance(x, np.ndarray):
        data["x"] = x.tolist()
    elif isinstance(x, dict):
        data["x"] = {
            str(key): value.time.isoformat() if isinstance(value, Moment) else value
            for key, value in x.items()
        }
    return {name: value for name, value in data.items() if value is not None}


def input_as_json(x: Any) -> Any:
    """A stored input, as the `x` of a request."""
    if isinstance(x, np.ndarray) and x.ndim == 1:
        return [None if math.isnan(value) else value for value in x.tolist()]
    data = to_json(Record(x))
    return f"data:image/png;base64,{data['image']}" if "image" in data else data.get("x")


def decode_image(file: bytes, max_pixels: int = MAX_PIXELS) -> np.ndarray:
    try:
        with open_image(io.BytesIO(file), IMAGE_FORMATS) as image:
            if (reduced := _reduced(image, len(file))) is not None:
                if math.prod(reduced.shape[:2]) <= max_pixels:
                    return reduced
            elif image.width * image.height <= max_pixels:
                return as_pixels(image)
    except Image.DecompressionBombError:
        pass
    except UnidentifiedImageError as error:
        raise InvalidValueError(
            f"the image is none of: {', '.join(IMAGE_FORMATS)}, HEIC"
        ) from error
    except DECODE_ERRORS as error:
        raise InvalidValueError(f"cannot read the image: {error}") from error
    raise TooLargeError(f"a message holds at most {MAX_PIXELS:,} pixels")


def _reduced(image: Image.Image, nbytes: int) -> np.ndarray | None:
    """None for a small image, and for one that only unpacks huge."""
    if not LARGE_PIXELS < image.width * image.height <= pixels.MAX_PIXELS:
        return None
    image.draft(None, (REDUCED_SIDE, REDUCED_SIDE))  # A JPEG is then decoded at a smaller size.
    if image.width * image.height > PIXELS_PER_BYTE * nbytes:
        return None
    height, width, channels = (whole := as_pixels(image)).shape
    step = max(1, min(height, width) // REDUCED_SIDE)
    return pixels.conform(whole, Shape(height // step, width // step, channels))


def _as_png(x: np.ndarray) -> str:
    Image.fromarray(x[:, :, 0] if x.shape[2] == 1 else x).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def _from_rows(rows: list[Any]) -> np.ndarray:
    problem = InvalidValueError(
        "a nested x is an image: H×W or H×W×C integers from 0 to 255. "
        'Send a batch as a list of records, [{"x": …}, {"x": …}]'
    )
    try:
        levels = np.array(rows)
    except ValueError as error:
        raise problem from error
    if levels.dtype.kind != "i" or levels.min() < 0 or levels.max() > 255:
        raise problem
    return levels.astype(np.uint8)
