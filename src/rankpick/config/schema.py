"""Base class and field types for parameter validation, with messages that name the key and the remedy."""

from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from rankpick.exceptions import InputError
from rankpick.utils.text import suggest_name

_Item = TypeVar("_Item")


OneOrMore = Annotated[
    list[_Item], BeforeValidator(lambda value: [value] if isinstance(value, str | int | float) else value)
]
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Count = Annotated[int, Field(ge=1)]


class Schema(BaseModel):
    """Frozen settings. An unknown key is an error, and a key set to null takes its default."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, raw: Any) -> Any:
        if not isinstance(raw, Mapping):
            return raw
        fields = cls.model_fields
        for key in raw:
            if key not in fields:
                raise ValueError(f"unknown key '{key}'. {suggest_name(str(key), fields)}")
        return {key: value for key, value in raw.items() if value is not None}

    @classmethod
    def parse(cls, raw: Any, origin: str = "parameters") -> Self:
        """Validate `raw`. Raises InputError with one line per error, prefixed with `origin`."""
        try:
            return cls.model_validate(raw)
        except ValidationError as error:
            raise InputError("\n".join(f"{origin}: {_format_error(details)}" for details in error.errors())) from None


def _format_error(details: Any) -> str:
    key_path = ".".join(part for part in details["loc"] if isinstance(part, str))
    if details["type"] == "missing":
        return f"'{key_path}' is required."
    if details["type"] == "value_error":
        message = str(details["ctx"]["error"])
    elif details["type"] == "model_type":
        message = f"give keys and values, not {details['input']!r:.60}."
    else:
        message = f"{details['msg'].removeprefix('Input ')}, not {details['input']!r:.60}."
    return f"{key_path}: {message}" if key_path else message
