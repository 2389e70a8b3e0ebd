"""Turns pydantic's errors into advice for someone who is editing a file."""

from collections.abc import Iterator
from typing import get_args

from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from dunscaith.spec.model import Model
from dunscaith.spec.reading.scalars import Ambiguous

A_MAPPING = "write a mapping, with a key: value on each line"
A_LIST = "write a list, in [brackets] or with a - before each item"

_REMEDIES = {
    "bool_type": "write true or false, without quotes",
    "dict_type": A_MAPPING,
    "finite_number": "write a finite number",
    "float_type": "write a number, without quotes",
    "greater_than": "write a number greater than {gt:g}",
    "greater_than_equal": "write a number that is at least {ge}",
    "int_type": "write a whole number, without quotes",
    "less_than_equal": "write a number that is at most {le}",
    "literal_error": "write {expected}",
    "mapping_type": A_MAPPING,
    "model_type": A_MAPPING,
    "tuple_type": A_LIST,
    "value_error": "{error}",
}


def remedy(model: type[Model], error: ErrorDetails) -> str:
    if error["type"] == "missing":
        field = keys_at(model, error["loc"][:-1])[str(error["loc"][-1])]
        return f"add it: {field.description}" if field.description else "add it"
    if error["type"] in ("int_type", "float_type") and isinstance(error["input"], Ambiguous):
        return "write a number of ordinary size with no leading zero, which some read as octal"
    if template := _REMEDIES.get(error["type"]):
        return template.format_map(error.get("ctx", {}))
    return error["msg"]


def keys_at(model: type[Model], path: tuple[str | int, ...] = ()) -> dict[str, FieldInfo]:
    """Return the fields of the model at `path` inside `model`, by their keys in a file."""
    keys = {field.alias or name: field for name, field in model.model_fields.items()}
    for part in path:
        if isinstance(part, str):
            keys = keys_at(next(_models(keys[part].annotation)))
    return keys


def _models(annotation: object) -> Iterator[type[Model]]:
    if isinstance(annotation, type) and issubclass(annotation, Model):
        yield annotation
    for argument in get_args(annotation):
        yield from _models(argument)
