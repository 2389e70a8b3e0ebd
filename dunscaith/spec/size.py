"""Amounts of memory, such as 480G. Every unit is a power of 1024, as it is to Slurm."""

import re
from typing import Annotated

from pydantic import PlainSerializer, PlainValidator, ValidationInfo

from dunscaith.spec.model import FROM_FILE, matching

_MEBIBYTES = {"T": 1024**2, "G": 1024, "M": 1}
_LARGEST = 1024**3
_SIZE = re.compile(r"([0-9]{1,12})(?:\.([0-9]{1,12}))? ?([MGT])I?B?", re.ASCII | re.IGNORECASE)
_REMEDY = 'write a size with its unit, such as "512M", "480G" or "1.5T"'


def parse_size(text: str) -> int:
    """Rounds up to a whole mebibyte."""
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


Mebibytes = Annotated[
    int,
    PlainValidator(_size),
    PlainSerializer(format_size, when_used="json"),
    matching(r"[0-9]+(\.[0-9]+)? ?[MGTmgt][Ii]?[Bb]?"),
]
