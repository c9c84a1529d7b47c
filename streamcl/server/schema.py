"""The OpenAPI description of the bodies, which the routes read themselves."""

from typing import Any

from streamcl.server.bodies import MAX_BATCH

_NAME = {"type": ["string", "integer", "boolean"]}
_FIELDS = {
    "x": {
        "type": ["object", "array", "string"],
        "description": "A dict of features, a vector, a text, or an image as rows of pixels.",
    },
    "image": {"type": "string", "description": "In place of x: an image file in base64."},
    "y": _NAME | {"description": "The label."},
    "id": {"type": ["string", "integer"], "description": "Joins halves, and makes a retry safe."},
    "task": _NAME,
}
_ERRORS = {
    "401": "The bearer token is missing or wrong.",
    "413": "The request is past a limit.",
    "422": "A record is malformed, or does not suit the learner. None was accepted.",
    "429": "The queue is full. Try again after Retry-After seconds.",
    "507": "The journal could not be written. None was accepted.",
}


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _one_or_many(schema: dict[str, Any]) -> dict[str, Any]:
    return {"oneOf": [schema, {"type": "array", "items": schema, "maxItems": MAX_BATCH}]}


def _operation(example: dict[str, Any], answer: dict[str, Any]) -> dict[str, Any]:
    fields = {name: field for name, field in _FIELDS.items() if name != "y" or "y" in example}
    form = {name: {"type": "string"} for name in fields if name != "image"}
    form["x"] = {"type": "string", "format": "binary"}
    bodies = {
        "application/json": {"schema": _one_or_many(_object(fields)), "example": example},
        "multipart/form-data": {"schema": _object(form)},
    }
    return {
        "requestBody": {"required": True, "content": bodies},
        "responses": {"200": {"content": {"application/json": {"schema": answer}}}}
        | {status: {"description": text} for status, text in _ERRORS.items()},
    }


_X = {"amount": 12.5, "country": "fr"}
LEARN = _operation(
    {"x": _X, "y": "ok", "id": "order-1"},
    _object({"accepted": {"type": "integer"}, "duplicates": {"type": "integer"}}),
)
PREDICT = _operation(
    {"x": _X},
    _one_or_many(
        _object(
            {
                "label": {"type": [*_NAME["type"], "null"]},
                "probabilities": {"type": "object", "additionalProperties": {"type": "number"}},
            }
        )
    ),
)
