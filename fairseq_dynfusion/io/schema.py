"""pydantic types for configuration whose values are strings, from YAML or ``KEY=VALUE``."""

import re
import reprlib
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from ..errors import InputError, suggest_choice


def require_pattern(pattern: str, description: str) -> AfterValidator:
    """Return a validator for strings that match ``pattern``; errors quote ``description``."""

    def validate(value: str) -> str:
        if not re.fullmatch(pattern, value, re.ASCII | re.DOTALL):
            raise ValueError(f"expected {description}")
        return value

    return AfterValidator(validate)


def _split_values(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _validate_mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict) and value != "":
        raise ValueError("expected keys with values")
    return value or {}


Name = Annotated[str, require_pattern(r"\w[\w+-]*", "a name of letters, digits, _, + and -")]
type Nullable[T] = Annotated[T | None, BeforeValidator(lambda x: None if x == "" else x)]
type NamedValues[T] = Annotated[dict[Name, T], BeforeValidator(_validate_mapping)]
# Values separated by spaces or commas, without duplicates.
type ValueList[T] = Annotated[
    tuple[T, ...],
    BeforeValidator(_split_values),
    AfterValidator(lambda values: tuple(dict.fromkeys(values))),
]


class ConfigModel(BaseModel, frozen=True):
    """An immutable configuration section that rejects unknown keys."""

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        """Validate ``values``. Raise ``InputError`` with the dotted key of the first bad value."""
        try:
            return cls.model_validate(values)
        except ValidationError as validation_error:
            error = validation_error.errors()[0]
        keys = [key for key in error["loc"] if isinstance(key, str) and key != "[key]"]
        reason = error["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
        if error["type"] == "unknown_key":
            raise InputError(f"unknown key {'.'.join([*keys, error['ctx']['key']])!r}; {reason}")
        if not keys:
            raise InputError(reason)
        raise InputError(f"{'.'.join(keys)} is {reprlib.repr(error['input'])}; {reason}.")

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, value: Any) -> dict[str, Any]:
        for key in (values := _validate_mapping(value)):
            if key not in cls.model_fields:
                context = {"key": key, "suggestion": suggest_choice(key, cls.model_fields)}
                raise PydanticCustomError("unknown_key", "{suggestion}", context)
        return values
