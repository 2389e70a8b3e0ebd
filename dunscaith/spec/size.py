"""Amounts of memory, such as 480G. Every unit is a power of 1024, as it is to Slurm."""

import re
from typing import Annotated, Final, Literal

from pydantic import PlainSerializer, PlainValidator, ValidationInfo, WithJsonSchema

from dunscaith.spec.model import FROM_FILE, matching

ALL: Final = "all"

_MEBIBYTES = {"T": 1024**2, "G": 1024, "M": 1}
_LARGEST = 1024**3
_SIZE = re.compile(r"([0-9]{1,12})(?:\.([0-9]{1,12}))? ?([MGT])I?B?", re.ASCII | re.IGNORECASE)
_PATTERN = r"[0-9]+(\.[0-9]+)? ?[MGTmgt][Ii]?[Bb]?"
_REMEDY = 'write a size with its unit, such as "512M", "480G" or "1.5T"'


def parse_size(text: str) -> int:
    """Parse a size with a unit into mebibytes, rounding up."""
    match = _SIZE.fullmatch(text)
    if not match:
        raise ValueError(_REMEDY)
    whole, fraction, unit = match.groups("")
    scale: int = 10 ** len(fraction)
    mebibytes = -(-int(whole + fraction) * _MEBIBYTES[unit.upper()] // scale)
    if mebibytes > _LARGEST:
        raise ValueError(f"write a size of at most {format_size(_LARGEST)}")
    return mebibytes


def format_size(mebibytes: int) -> str:
    unit = next(unit for unit, size in _MEBIBYTES.items() if mebibytes % size == 0)
    return f"{mebibytes // _MEBIBYTES[unit]}{unit}"


def _size(value: object, info: ValidationInfo) -> int:
    if type(value) is int and info.mode == "python" and info.context != FROM_FILE:
        value = format_size(value)
    if type(value) in (int, float):
        raise ValueError(f"{_REMEDY} (a bare number is ambiguous)")
    if not isinstance(value, str):
        raise ValueError(_REMEDY)
    if not (mebibytes := parse_size(value)):
        raise ValueError("write a size that is more than zero")
    return mebibytes


def _memory(value: object, info: ValidationInfo) -> int | Literal["all"]:
    """Validate a size or `all`. Accept 0 too, which is how Slurm asks for all of the memory."""
    if value in (ALL, "0") or (type(value) is int and value == 0):
        return ALL
    try:
        return _size(value, info)
    except ValueError as error:
        raise ValueError(f"{error}, or all for the whole of a node's memory") from None


def _format_memory(memory: int | Literal["all"]) -> str:
    return memory if memory == ALL else format_size(memory)


Mebibytes = Annotated[
    int, PlainValidator(_size), PlainSerializer(format_size, when_used="json"), matching(_PATTERN)
]
Memory = Annotated[
    int | Literal["all"],
    PlainValidator(_memory),
    PlainSerializer(_format_memory, when_used="json"),
    WithJsonSchema({"anyOf": [matching(_PATTERN).json_schema, {"enum": [ALL, "0", 0]}]}),
]
"""What a job asks for on each node."""
