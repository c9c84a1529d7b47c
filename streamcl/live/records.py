"""What a runner is given: a sample, a label, or both, checked and copied."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self

import numpy as np

from streamcl.core.chat import is_chat
from streamcl.core.errors import InvalidTypeError, InvalidValueError, check_choice, shown
from streamcl.core.prompt import Prompt
from streamcl.core.validation import field_names
from streamcl.learner.corrections import ACTIONS, Correction
from streamcl.learner.session import ABSENT, Row, Session
from streamcl.samples.features import is_features, read_features
from streamcl.samples.frames import from_row
from streamcl.samples.keys import Key, as_key
from streamcl.samples.label_lists import as_any_target, as_labels
from streamcl.samples.labels import Label, as_label, label_nbytes
from streamcl.samples.pixels import as_pixels
from streamcl.samples.target_kind import TargetKind
from streamcl.samples.values import Value, plain_features, restored, stored
from streamcl.samples.weights import as_weight

FIELDS = ("x", "y", "id", "task", "key", "weight")
#: The most of an unreadable input that a dead letter keeps, in characters.
MAX_SHOWN = 65_536
#: For a label, an id or a task.
MAX_NAME_NBYTES = 256
MAX_ANSWER_NBYTES = 65_536
#: Roughly what Python takes for a record, and for each feature in a dict or a list.
_RECORD_NBYTES, _FEATURE_NBYTES = 256, 128
Sample = np.ndarray | str | Prompt | dict[Any, Value] | list[float | None]
#: A source's name, and the record's place in it.
Position = tuple[str, int | str]


@dataclass(frozen=True, slots=True)
class Record:
    """With only `x` or only `y`, it waits for the record that has the other, and the same `id`."""

    x: Sample | None = None
    y: Label | float | tuple[Label, ...] | None = None
    #: 7 and "7" are one id.
    id: Key | None = None
    task: Label | None = None
    position: Position | None = None
    #: Why it cannot be read. It is still queued, so that its position is passed in order.
    refusal: str | None = None
    key: Key | None = None
    #: For a sample that waits for its label: the answer that it got on arrival and then, for a
    #: classifier, its likeliest labels with their probabilities.
    answer: tuple[Any, ...] | None = None
    #: Likewise, how many samples had been learned by then.
    asked_at: int | None = None
    #: Likewise, the time by the clock of the default labels.
    since: float | None = None
    weight: float | None = None
    #: Whether `y` is the default label, which is only for a sample that still waits.
    is_default: bool = False
    #: In a pool: its learner's name, and its place among all that a broker has given the pool.
    learner: str | None = None
    origin: Position | None = None
    #: In place of a sample.
    correction: Correction | None = None
    #: Likewise: work for the writer's thread, such as a snapshot. It is never journalled.
    command: Callable[[], Any] | None = None
    #: Where somebody waits for the outcome of either.
    outcome: Future[Any] | None = None

    @classmethod
    def checked(
        cls,
        x: object,
        y: object,
        id: object = None,
        task: object = None,
        key: object = None,
        weight: object = None,
    ) -> Self:
        if x is None and y is None:
            raise InvalidValueError("the record has neither x nor y")
        if id is None and (x is None or y is None):
            missing = "x" if x is None else "y"
            raise InvalidValueError(f"the record has no {missing}, and no id to wait for it by")
        return cls(
            None if x is None else plain_sample(x),
            None if y is None else checked_target(y),
            None if id is None else _checked_id(id),
            checked_name(task, "task"),
            key=None if key is None else as_key(key),
            weight=None if weight is None else as_weight(weight),
        )

    @classmethod
    def correcting(cls, action: str, given: Mapping[str, Any]) -> Self:
        correction = Correction.checked(action, given)
        if action == "relabel":  # `rows_of` checks a label, once it is known to be no answer.
            checked_target(correction.new)
        else:
            checked_name(correction.new, "label")
        return cls(correction=correction)

    @property
    def own_key(self) -> Key | None:
        """What a correction finds it by."""
        return self.id if self.key is None else self.key

    def is_erased_by(self, correction: Correction) -> bool:
        of_class = correction.old is not None and self.y == correction.old
        return correction.action == "forget" and (of_class or self.own_key in correction.keys)

    @property
    def nbytes(self) -> int:
        """A label fits in what any record takes, and a long answer may not."""
        keys = len(self.correction.keys) if self.correction else 0
        keys += len(self.y) if isinstance(self.y, tuple) else 0
        long_answer = max(0, len(self.y) - MAX_NAME_NBYTES) if isinstance(self.y, str) else 0
        return self._input_nbytes + long_answer + _FEATURE_NBYTES * keys

    @property
    def _input_nbytes(self) -> int:
        x = self.x
        if isinstance(x, np.ndarray | Prompt):
            return _RECORD_NBYTES + x.nbytes
        if isinstance(x, dict):
            cells = [cell for value in x.values() for cell in labels_in(value)]
            texts = (cell for cell in (*x, *cells) if isinstance(cell, str))
            return _RECORD_NBYTES + _FEATURE_NBYTES * len(cells) + sum(map(len, texts))
        return _RECORD_NBYTES + len(x or ()) * (_FEATURE_NBYTES if isinstance(x, list) else 1)

    def packed(self) -> bytes:
        """A line of JSON, then an array's bytes. The journal and the checkpoint store this."""
        x, values = self.x, b""
        head: dict[str, Any] = {"y": self.y, "id": self.id, "task": self.task}
        optional = {
            "key": self.key,
            "answer": self.answer,
            "asked_at": self.asked_at,
            "refusal": self.refusal,
            "since": self.since,
            "origin": self.origin,
            "weight": self.weight,
            "is_default": self.is_default or None,
        }
        head |= {name: value for name, value in optional.items() if value is not None}
        if self.correction:
            head["correction"] = [self.correction.action, self.correction.arguments()]
        elif isinstance(x, np.ndarray):
            head["array"], values = [x.dtype.str, x.shape], x.tobytes()
        elif isinstance(x, Prompt):
            head["prompt"] = [x.text, [image.shape for image in x.images], x.history, x.role]
            values = b"".join(image.tobytes() for image in x.images)
        elif isinstance(x, dict):
            head["pairs"] = [(key, stored(value)) for key, value in x.items()]
        else:
            head["x"] = x
        return json.dumps(head).encode() + b"\n" + values

    @classmethod
    def unpacked(cls, packed: bytes, position: Position | None = None) -> Self:
        line, _, values = packed.partition(b"\n")
        head = json.loads(line)
        head["y"] = _as_name(head["y"])
        head |= {name: tuple(head[name]) for name in ("answer", "origin") if name in head}
        if "correction" in head:
            head["correction"] = Correction.checked(*head["correction"])
        elif "array" in head:
            dtype, shape = head.pop("array")
            head["x"] = np.frombuffer(values, dtype).reshape(shape).copy()
        elif "prompt" in head:
            (text, shapes, *chat), pixels = (
                head.pop("prompt"),
                np.frombuffer(values, np.uint8).copy(),
            )
            images = np.split(pixels, np.cumsum([math.prod(shape) for shape in shapes], dtype=int))
            head["x"] = Prompt(text, list(map(np.reshape, images, shapes)), *chat)
        elif "pairs" in head:
            head["x"] = {_as_name(key): restored(value) for key, value in head.pop("pairs")}
        return cls(**head, position=position)


def plain_sample(x: Any) -> Sample:
    """A copy that no longer depends on the caller's buffers or types."""
    x = from_row(x, of_text=False)
    if isinstance(x, str):
        return str.__str__(x)
    if isinstance(x, Prompt) or is_chat(x):
        x = Prompt.of(x)
        return replace(x, images=[as_pixels(image).copy() for image in x.images])
    if isinstance(x, Mapping):
        return plain_features(x)
    if not is_features(x):
        return as_pixels(x).copy()
    vector = read_features(x)
    if np.isnan(vector).any():
        return [None if value != value else value for value in vector.tolist()]
    return vector


def rows_of(records: Sequence[Record], session: Session) -> list[Row]:
    """As a session takes them. A correction counts as the label that it may bring."""
    rows = []
    for record in records:
        y = target_of(record, session.state.target)
        for label in session.state.target.classes([y]):
            checked_name(label, "label")
        x = ABSENT if record.x is None else record.x
        weight = 1.0 if record.weight is None else record.weight
        rows.append(Row(x, ABSENT if y is None else y, record.task, record.own_key, weight))
    return rows


def shrunk(record: Record, session: Session) -> Record:
    """For the journal. The first input stays whole, since a replay must pick the same network."""
    if not (engine := session.state.engine) or not isinstance(record.x, np.ndarray | Prompt):
        return record
    if not engine.inputs.recognises(record.x):
        return record
    return replace(record, x=engine.inputs.shrunk(record.x))


def target_of(record: Record, kind: TargetKind) -> Any:
    if correction := record.correction:
        return correction.target(kind)
    return record.y


def renamed(y: Any, old: Label | None, new: Label | None) -> Any:
    """A label or a list of them. With no `new`, the old one is left out."""
    if isinstance(y, tuple | list):
        return as_labels({*y, new} - {old, None}) if old in y else y
    return new if y == old else y


def labels_in(y: object) -> tuple[Any, ...]:
    return tuple(y) if isinstance(y, tuple | list) else () if y is None else (y,)


def checked_name(value: object, role: str, maximum: int = MAX_NAME_NBYTES) -> Label | None:
    if value is None:
        return None
    name = as_label(value, role)
    if label_nbytes(name) > maximum:
        raise InvalidValueError(f"a {role} takes at most {maximum:,} bytes")
    return name


def as_learner_name(name: object) -> str:
    """7 and "7" are one name."""
    if not isinstance(name, str | Integral) or isinstance(name, bool):
        raise InvalidTypeError(f"a learner's name is a string, not {shown(name)}")
    if not (text := str(checked_name(name, "learner's name"))).strip():
        raise InvalidValueError("a learner's name must not be empty")
    return text


def as_record(item: object) -> Record:
    """From an `(x, y)` pair, a dict with some of `FIELDS`, or one such as `{"forget": {...}}`."""
    if isinstance(item, Record):
        return item
    if isinstance(item, tuple | list) and len(item) == 2:
        return Record.checked(*item)
    if not isinstance(item, Mapping):
        raise InvalidTypeError(f"a record is an (x, y) pair or a dict, not {type(item).__name__}")
    if "learner" in item:
        rest = {name: value for name, value in item.items() if name != "learner"}
        return replace(as_record(rest), learner=as_learner_name(item["learner"]))
    if len(item) == 1 and (action := next(iter(item))) in ACTIONS:
        if not isinstance(item[action], Mapping):
            raise InvalidTypeError(
                f"{action} takes a dict of: {', '.join(field_names(ACTIONS[action]))}"
            )
        return Record.correcting(action, item[action])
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
        if isinstance(item, bytes):
            text = item[:MAX_SHOWN].decode(errors="backslashreplace")
        else:
            text = shown(item, MAX_SHOWN)
        cause = (str(error) if ours else shown(error, 1000))[:1000]
        record = Record(text, refusal=cause or "it cannot be read", **_names_in(item))
    return replace(record, position=position) if position else record


def _names_in(item: Any) -> dict[str, Any]:
    """What can be read of an unreadable record, so that `forget` finds its dead letter."""
    if isinstance(item, dict) and b"record" in item:
        item = item[b"record"]
    if isinstance(item, bytes):
        with suppress(ValueError, RecursionError):
            item = json.loads(item)
    if isinstance(item, tuple | list) and len(item) == 2:
        item = {"y": item[1]}
    found: dict[str, Any] = {}
    for name, check in (
        ("key", as_key),
        ("id", _checked_id),
        ("y", checked_target),
        ("learner", as_learner_name),
    ):
        with suppress(TypeError, ValueError, KeyError):
            found[name] = check(item[name]) if isinstance(item, dict) else None
    return found


def _checked_id(id: object) -> Key:
    name = checked_name(id, "record's id")
    return as_key(str(name) if isinstance(name, bool) else name)


def checked_target(y: object) -> Any:
    if isinstance(y := as_any_target(y), tuple | float):
        return y
    return checked_name(y, "label or an answer", MAX_ANSWER_NBYTES)


def _as_name(key: Any) -> Any:
    return tuple(map(_as_name, key)) if isinstance(key, list) else key
