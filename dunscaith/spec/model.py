"""The base of every model, and the strict types that their fields are made of."""

from typing import Annotated, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    WithJsonSchema,
    model_validator,
)
from pydantic.alias_generators import to_camel

FROM_FILE = "from file"
"""The validation context of values that a person wrote."""

LARGEST_COUNT = 2**31 - 1

T = TypeVar("T")


class Model(BaseModel):
    """The base of every model that a user writes.

    A validator's ValueError gives only the remedy. `Document` adds the line, the key and the value.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        hide_input_in_errors=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _leave_out_empty_keys(cls, data: object) -> object:
        if not isinstance(data, dict) or None not in data.values():
            return data
        optional = {field.alias for field in cls.model_fields.values() if not field.is_required()}
        return {k: value for k, value in data.items() if value is not None or k not in optional}

    def overlaid(self, other: "Model") -> Self:
        """Return a copy in which each key that was set in `other` replaces this model's, whole."""
        return self.model_copy(update={key: getattr(other, key) for key in other.model_fields_set})


def _text(value: object) -> str:
    if value is None:
        raise ValueError('write a string, or "" for an empty one')
    if isinstance(value, list | dict):
        raise ValueError("write one string, and quote it if it has brackets, braces or a colon")
    if not isinstance(value, str):
        raise ValueError("quote it, since a string is needed here")
    if "\0" in value:
        raise ValueError("remove the NUL character")
    if not value.isascii() and any("\ud800" <= character <= "\udfff" for character in value):
        raise ValueError("remove the lone surrogate, which is half of a character")
    return value


def _line(text: str) -> str:
    if not text.strip():
        raise ValueError("give it a value, or leave it out")
    if not text.isprintable():
        raise ValueError("remove the control or invisible characters")
    return text


def _argv(arguments: tuple[str, ...]) -> tuple[str, ...]:
    if arguments and not arguments[0]:
        raise ValueError("its first item is the program, and must not be empty")
    return arguments


def _list(value: object) -> object:
    if not isinstance(value, list | tuple):
        raise ValueError("write a list, one item for each argument, such as [python, train.py]")
    return value


def _not_empty(items: tuple[T, ...]) -> tuple[T, ...]:
    if not items:
        raise ValueError("give it at least one item")
    return items


def _string(pattern: str) -> dict[str, str]:
    return {"type": "string", "pattern": f"^(?:{pattern})$"}


def matching(pattern: str) -> WithJsonSchema:
    """Give the JSON Schema a pattern for a string that a validator checks."""
    return WithJsonSchema(_string(pattern))


Text = Annotated[str, BeforeValidator(_text), matching(r"[^\u0000]*")]
"""Any string that can be an argument, a path or the value of a variable."""

Line = Annotated[Text, AfterValidator(_line), matching(r" *[^\u0000- ][^\u0000-\u001f]*")]
"""A string that is safe on one line of a script."""

Argv = Annotated[
    tuple[Text, ...],
    BeforeValidator(_list),
    AfterValidator(_argv),
    WithJsonSchema(
        {"type": "array", "prefixItems": [_string(r"[^\u0000]+")], "items": _string(r"[^\u0000]*")}
    ),
]
Count = Annotated[StrictInt, Field(ge=0, le=LARGEST_COUNT)]
PositiveCount = Annotated[StrictInt, Field(ge=1, le=LARGEST_COUNT)]

NOT_EMPTY = AfterValidator(_not_empty)
NOTHING_IS_NONE = AfterValidator(lambda value: value or None)
"""For a key whose empty string or zero means what leaving it out means."""
