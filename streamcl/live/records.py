"""What a runner is given: a sample, a label, or both, checked and copied."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from streamcl.core.errors import InvalidTypeError, InvalidValueError, check_choice
from streamcl.core.prompt import Prompt
from streamcl.learner.session import ABSENT, Session
from streamcl.samples.features import is_features, plain_features, read_features
from streamcl.samples.images import as_pixels
from streamcl.samples.labels import Label, as_label, label_nbytes

FIELDS = ("x", "y", "id", "task")
#: For a label, an id or a task.
MAX_NAME_NBYTES = 256
MAX_ANSWER_NBYTES = 65_536
#: Roughly what Python takes for a record, and for each feature in a dict or a list.
_RECORD_NBYTES, _FEATURE_NBYTES = 256, 128
Sample = np.ndarray | str | Prompt | dict[Any, float | str] | list[float | None]
#: A source's name, and the record's place in it.
Position = tuple[str, int | str]


@dataclass(frozen=True, slots=True)
class Record:
    """With only `x` or only `y`, it waits for the other half that has its `id`."""

    x: Sample | None = None
    y: Label | None = None
    id: str | None = None
    task: Label | None = None
    position: Position | None = None
    #: Why it cannot be read. It is still queued, so that its position is passed in order.
    refusal: str | None = None

    @classmethod
    def checked(cls, x: object, y: object, id: object = None, task: object = None) -> Self:
        if x is None and y is None:
            raise InvalidValueError("the record has neither x nor y")
        if id is None and (x is None or y is None):
            missing = "x" if x is None else "y"
            raise InvalidValueError(f"the record has no {missing}, and no id to wait for it by")
        return cls(
            None if x is None else plain_sample(x),
            checked_name(y, "label", MAX_ANSWER_NBYTES),
            None if id is None else str(checked_name(id, "record's id")),
            checked_name(task, "task"),
        )

    @property
    def nbytes(self) -> int:
        """A label fits in what any record takes, and a long answer may not."""
        return self._input_nbytes + max(0, len(str(self.y)) - MAX_NAME_NBYTES)

    @property
    def _input_nbytes(self) -> int:
        x = self.x
        if isinstance(x, np.ndarray | Prompt):
            return _RECORD_NBYTES + x.nbytes
        if isinstance(x, dict):
            texts = (cell for pair in x.items() for cell in pair if isinstance(cell, str))
            return _RECORD_NBYTES + _FEATURE_NBYTES * len(x) + sum(map(len, texts))
        return _RECORD_NBYTES + len(x or ()) * (_FEATURE_NBYTES if isinstance(x, list) else 1)

    def packed(self) -> bytes:
        """A line of JSON, then an array's bytes. The journal and the checkpoint store this."""
        x, values = self.x, b""
        head: dict[str, Any] = {"y": self.y, "id": self.id, "task": self.task}
        if isinstance(x, np.ndarray):
            head["array"], values = [x.dtype.str, x.shape], x.tobytes()
        elif isinstance(x, Prompt):
            head["prompt"] = [x.text, [image.shape for image in x.images]]
            values = b"".join(image.tobytes() for image in x.images)
        elif isinstance(x, dict):
            head["pairs"] = list(x.items())
        else:
            head["x"] = x
        return json.dumps(head).encode() + b"\n" + values

    @classmethod
    def unpacked(cls, packed: bytes, position: Position | None = None) -> Self:
        line, _, values = packed.partition(b"\n")
        head = json.loads(line)
        if "array" in head:
            dtype, shape = head.pop("array")
            head["x"] = np.frombuffer(values, dtype).reshape(shape).copy()
        elif "prompt" in head:
            (text, shapes), pixels = head.pop("prompt"), np.frombuffer(values, np.uint8).copy()
            images = np.split(pixels, np.cumsum([math.prod(shape) for shape in shapes], dtype=int))
            head["x"] = Prompt(text, list(map(np.reshape, images, shapes)))
        elif "pairs" in head:
            head["x"] = {_as_key(key): value for key, value in head.pop("pairs")}
        return cls(**head, position=position)


def plain_sample(x: Any) -> Sample:
    """A copy that no longer depends on the caller's buffers or types."""
    if isinstance(x, str):
        return str.__str__(x)
    if isinstance(x, Prompt):
        return Prompt(x.text, [as_pixels(image).copy() for image in x.images])
    if isinstance(x, Mapping):
        return plain_features(x)
    if not is_features(x):
        return as_pixels(x).copy()
    vector = read_features(x)
    if np.isnan(vector).any():
        return [None if value != value else value for value in vector.tolist()]
    return vector


def columns_of(
    records: Sequence[Record], session: Session
) -> tuple[list[object], list[object], list[Label | None]]:
    """As a session takes them."""
    for record in () if session.built.target.writes else records:
        checked_name(record.y, "label")
    xs = [ABSENT if record.x is None else record.x for record in records]
    ys = [ABSENT if record.y is None else record.y for record in records]
    return xs, ys, [record.task for record in records]


def checked_name(value: object, role: str, most: int = MAX_NAME_NBYTES) -> Label | None:
    if value is None:
        return None
    name = as_label(value, role)
    if label_nbytes(name) > most:
        raise InvalidValueError(f"a {role} takes at most {most:,} bytes")
    return name


def as_record(item: object) -> Record:
    """From an `(x, y)` pair, or a dict with some of `FIELDS`."""
    if isinstance(item, Record):
        return item
    if isinstance(item, tuple | list) and len(item) == 2:
        return Record.checked(*item)
    if not isinstance(item, Mapping):
        raise InvalidTypeError(f"a record is an (x, y) pair or a dict, not {type(item).__name__}")
    for key in item:
        check_choice("field", key, FIELDS)
    return Record.checked(*map(item.get, FIELDS))


def read_or_refuse(
    item: Any, decode: Callable[[Any], object] = as_record, position: Position | None = None
) -> Record:
    try:
        record = as_record(decode(item))
    except Exception as error:  # `decode` may be the user's, and fail in any way.
        ours = isinstance(error, ValueError | TypeError)
        shown = item.decode(errors="backslashreplace") if isinstance(item, bytes) else repr(item)
        record = Record(shown, refusal=str(error) if ours else repr(error))
    return replace(record, position=position) if position else record


def _as_key(key: Any) -> Any:
    return tuple(map(_as_key, key)) if isinstance(key, list) else key
