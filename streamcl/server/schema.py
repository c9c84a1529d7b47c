"""The OpenAPI description of the bodies, which the routes read themselves."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from streamcl.samples.labels import Label
from streamcl.server.bodies import MAX_BATCH

_ERRORS = {
    "401": "The bearer token is missing or wrong.",
    "413": "The request is past a limit.",
    "422": "A record is malformed, or does not suit the learner. None was accepted.",
    "429": "The queue is full. Try again after Retry-After seconds.",
    "507": "The journal could not be written. None was accepted.",
}


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Question(_Closed):
    x: dict[str, Any] | list[Any] | str | None = Field(
        None, description="A dict of features, a vector, a text, or an image as rows of pixels."
    )
    image: str | None = Field(None, description="In place of x: an image file in base64.")
    images: list[str] | None = Field(
        None, description="Beside a prompt as x: image files in base64."
    )
    id: str | int | None = Field(None, description="Joins halves, and makes a retry safe.")
    task: Label | None = None
    key: str | int | None = Field(None, description="What a correction finds the sample by.")


class Lesson(Question):
    y: Label | float | None = Field(None, description="The label, the number or the answer.")


class Receipt(_Closed):
    accepted: int
    duplicates: int


class Answer(_Closed):
    label: Label | float | None
    probabilities: dict[str, float]


class Neighbour(_Closed):
    key: str | int | None
    label: Label | float
    similarity: float


class Relabel(_Closed):
    key: str | int
    label: Label


class Forget(_Closed):
    keys: list[str | int] | None = None
    label: Label | None = None


class Rename(_Closed):
    old: Label
    new: Label


class Touched(_Closed):
    samples: int | None = Field(None, description="How many stored samples; absent for a rename.")


def _one_or_many(model: type[BaseModel]) -> dict[str, Any]:
    schema = model.model_json_schema()
    return {"oneOf": [schema, {"type": "array", "items": schema, "maxItems": MAX_BATCH}]}


def _operation(model: type[Question], example: object, answer: object) -> dict[str, Any]:
    form = {name: {"type": "string"} for name in model.model_fields if not name.startswith("image")}
    form["x"]["format"] = "binary"
    bodies = {
        "application/json": {"schema": _one_or_many(model), "example": example},
        "multipart/form-data": {"schema": {"type": "object", "properties": form}},
    }
    return _exchange(bodies, answer)


def _correction(model: type[BaseModel], example: object) -> dict[str, Any]:
    body = {"schema": model.model_json_schema(), "example": example}
    return _exchange({"application/json": body}, Touched.model_json_schema())


def _exchange(bodies: dict[str, Any], answer: object) -> dict[str, Any]:
    return {
        "requestBody": {"required": True, "content": bodies},
        "responses": {"200": {"content": {"application/json": {"schema": answer}}}}
        | {status: {"description": text} for status, text in _ERRORS.items()},
    }


_X = {"amount": 12.5, "country": "fr"}
LEARN = _operation(Lesson, {"x": _X, "y": "ok", "id": "order-1"}, Receipt.model_json_schema())
PREDICT = _operation(Question, {"x": _X}, _one_or_many(Answer))
NEIGHBOURS = _operation(Question, {"x": _X}, {"type": "array", "items": _one_or_many(Neighbour)})
CORRECTIONS = {
    "relabel": _correction(Relabel, {"key": "order-1", "label": "fraud"}),
    "forget": _correction(Forget, {"keys": ["order-1"]}),
    "rename": _correction(Rename, {"old": "ok", "new": "genuine"}),
}
