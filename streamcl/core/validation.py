"""Checking what users give against a dataclass, whose annotations pydantic reads."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from functools import lru_cache
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, StrictInt, TypeAdapter, ValidationError, ValidationInfo

from streamcl.core.errors import InvalidTypeError, InvalidValueError, check_choice, shown

Model = TypeVar("Model")

Auto = Literal["auto"]
Count = Annotated[StrictInt, Field(ge=1)]
Index = Annotated[StrictInt, Field(ge=0)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, lt=1)]


def one_of(choices: Collection[str], any_case: bool = False) -> BeforeValidator:
    """Unlike a `Literal`, it suggests the nearest choice."""

    def check(value: Any, info: ValidationInfo) -> str:
        value = value.lower() if any_case and isinstance(value, str) else value
        check_choice(str(info.field_name), value, choices)
        return value

    return BeforeValidator(check)


def field_names(model: Any) -> list[str]:
    return [field.name for field in fields(model)]


adapter: Callable[[Any], TypeAdapter[Any]] = lru_cache(256)(TypeAdapter)


def validated(
    model: type[Model], given: Mapping[str, Any], noun: str, from_text: bool = False
) -> Model:
    """`noun` is what a message calls one of the fields. Only the first fault is named."""
    names = field_names(model)
    for key in given:
        check_choice(noun, key, names)
    try:
        parser = adapter(model)
        return (parser.validate_strings if from_text else parser.validate_python)(dict(given))
    except ValidationError as error:
        faults = error.errors()
    first, name = faults[0], faults[0]["loc"][:1]
    if isinstance(cause := first.get("ctx", {}).get("error"), ValueError):
        raise cause
    if first["type"] == "missing":
        raise InvalidValueError(f"the {noun} {name[0]} is missing")
    # A union has a fault for each of its members.
    wanted = (f["msg"].removeprefix("Input should be ") for f in faults if f["loc"][:1] == name)
    kind = InvalidTypeError if first["type"].endswith("_type") else InvalidValueError
    raise kind(
        f"{name[0]} must be {' or '.join(dict.fromkeys(wanted))}, not {shown(first['input'])}"
    )
