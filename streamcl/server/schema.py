"""The answers' models, and the OpenAPI description of the bodies, which the routes read."""

from dataclasses import dataclass
from typing import Any

from pydantic import StrictStr

from streamcl.core.validation import adapter
from streamcl.learner.corrections import ACTIONS
from streamcl.learner.neighbours import Neighbour
from streamcl.live.records import FIELDS
from streamcl.live.wire import LearnRequest, PredictRequest
from streamcl.samples.labels import Label
from streamcl.server.bodies import MAX_BATCH

_ERRORS = {
    "401": "The bearer token is missing or wrong.",
    "405": "It would change a read-only replica.",
    "413": "The request is past a limit.",
    "422": "A record is malformed, or does not suit the learner. None was accepted.",
    "429": "The queue is full. Try again after Retry-After seconds.",
    "507": "The journal could not be written. None was accepted.",
}


@dataclass(frozen=True)
class LearnResponse:
    accepted: int
    duplicates: int


@dataclass(frozen=True)
class PredictResponse:
    label: Label | list[Label] | float | None
    probabilities: dict[str, float]


@dataclass(frozen=True)
class FullerResponse(PredictResponse):
    """It has those of these that were asked for. An interval's infinite end is null."""

    wants_label: bool = False
    explanation: dict[str, float] | None = None
    interval: list[float | None] | None = None


@dataclass(frozen=True)
class CorrectionResponse:
    """How many stored samples it touched. A rename gives an empty object."""

    samples: int = 0


@dataclass(frozen=True)
class SnapshotRequest:
    pass


@dataclass(frozen=True)
class SnapshotResponse:
    snapshot: str


@dataclass(frozen=True)
class RollbackRequest:
    snapshot: StrictStr


@dataclass(frozen=True)
class RollbackResponse(SnapshotResponse):
    undo: str


@dataclass(frozen=True)
class CandidateRequest:
    """A budget is a preset's name, or the arguments of `Budget`."""

    backbone: StrictStr | None = None
    budget: StrictStr | dict[str, Any] | None = None
    settings: dict[str, Any] | None = None


@dataclass(frozen=True)
class PromotionResponse:
    undo: str


def _schema(model: Any) -> dict[str, Any]:
    return adapter(model).json_schema() | {"additionalProperties": False}


def _one_or_many(schema: dict[str, Any]) -> dict[str, Any]:
    return {"oneOf": [schema, {"type": "array", "items": schema, "maxItems": MAX_BATCH}]}


def _operation(model: Any, example: object, answer: object) -> dict[str, Any]:
    file = {"type": "string", "format": "binary"}
    form = {name: {"type": "string"} for name in FIELDS} | {"x": file}
    bodies = {
        "application/json": {"schema": _one_or_many(_schema(model)), "example": example},
        "multipart/form-data": {"schema": {"type": "object", "properties": form}},
        "image/*": {"schema": file},
    }
    return _exchange(bodies, answer)


def _exchange(bodies: dict[str, Any], answer: object) -> dict[str, Any]:
    return {
        "requestBody": {"required": True, "content": bodies},
        "responses": {"200": {"content": {"application/json": {"schema": answer}}}}
        | {status: {"description": text} for status, text in _ERRORS.items()},
    }


_X = {"x": {"amount": 12.5, "country": "fr"}}
LEARN = _operation(LearnRequest, _X | {"y": "ok", "id": "order-1"}, _schema(LearnResponse))
PREDICT = _operation(
    PredictRequest, _X, _one_or_many({"anyOf": [_schema(PredictResponse), _schema(FullerResponse)]})
)
NEIGHBOURS = _operation(
    PredictRequest, _X, _one_or_many({"type": "array", "items": _schema(Neighbour)})
)
_EXAMPLES = {
    "relabel": {"key": "order-1", "label": "fraud"},
    "forget": {"keys": ["order-1"]},
    "rename": {"old": "ok", "new": "genuine"},
}
CORRECTIONS = {
    action: _exchange(
        {"application/json": {"schema": _schema(model), "example": _EXAMPLES[action]}},
        _schema(CorrectionResponse),
    )
    for action, model in ACTIONS.items()
}
SNAPSHOT, ROLLBACK, PROMOTE = (
    _exchange({"application/json": {"schema": _schema(asked)}}, _schema(answer))
    for asked, answer in (
        (SnapshotRequest, SnapshotResponse),
        (RollbackRequest, RollbackResponse),
        (SnapshotRequest, PromotionResponse),
    )
)
CANDIDATE = _exchange(
    {"application/json": {"schema": _schema(CandidateRequest)}}, {"type": "object"}
)
