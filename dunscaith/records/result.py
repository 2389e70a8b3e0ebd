"""Reads a job's result: what it wrote to $DISPATCH_RESULT_FILE, and the copy of its resultFile."""

import json
import math
from typing import NamedTuple

from pydantic import JsonValue

from dunscaith.records.disk import Disk
from dunscaith.records.paths import JobPaths

MOST_BYTES = 64 << 10
MOST_KEYS = 200
MOST_LEVELS = 16


class JobResult(NamedTuple):
    values: dict[str, JsonValue] | None = None
    # Why some or all of the values are missing.
    error: str = ""


class CopiedResult(NamedTuple):
    """What an attempt's end found in the job's `resultFile`."""

    values: dict[str, JsonValue] | None
    error: str
    is_written: bool


def read_result(disk: Disk, paths: JobPaths, attempts: range, has_file: bool = False) -> JobResult:
    """Read the result of the last of these attempts that has written one.

    If the job `has_file`, $DISPATCH_RESULT_FILE adds to the keys of its `resultFile`.
    """
    own = _read_own(disk, paths, attempts)
    if not has_file:
        return own
    copy = _read_copy(disk, paths, attempts)
    values = own.values if copy.values is None else copy.values | (own.values or {})
    return JobResult(values, "; ".join(filter(None, (copy.error, own.error))))


def _read_own(disk: Disk, paths: JobPaths, attempts: range) -> JobResult:
    for number in reversed(attempts):
        try:
            return _parse(disk.last_bytes(paths.attempt(number).result, MOST_BYTES + 1))
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            return JobResult(error=f"the result file cannot be read: {error.strerror}")
    return JobResult()


def _read_copy(disk: Disk, paths: JobPaths, attempts: range) -> JobResult:
    why_none = ""
    for path in (paths.attempt(number).result_copy for number in reversed(attempts)):
        try:
            if data := disk.read(path):
                if (copy := CopiedResult(**json.loads(data))).is_written:
                    return JobResult(copy.values, copy.error)
                why_none = copy.error
        except (OSError, ValueError, TypeError):
            return JobResult(error=f"{path} is damaged, or cannot be read")
    return JobResult(error=why_none)


def flatten(values: dict[str, JsonValue], prefix: str = "") -> dict[str, JsonValue]:
    """Flatten nested objects into one, with dotted keys."""
    flat: dict[str, JsonValue] = {}
    for key, value in values.items():
        flat |= (
            flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


def _parse(data: bytes) -> JobResult:
    if len(data) > MOST_BYTES:
        return JobResult(error="the result file is larger than the limit of 64 KiB")
    try:
        return as_result(decode(data))
    except (ValueError, RecursionError) as error:
        return JobResult(error=f"the result file is not JSON: {error}")


def decode(data: bytes | str) -> JsonValue:
    """Decode JSON as Python writes it. Raise ValueError or RecursionError."""
    values: JsonValue = json.loads(data, parse_constant=str, parse_float=_number)
    json.dumps(values, ensure_ascii=False).encode()  # refuses a lone surrogate
    return values


def as_result(values: JsonValue) -> JobResult:
    if not isinstance(values, dict):
        return JobResult(error="the result file does not hold a JSON object")
    if _is_deeper(values, MOST_LEVELS) or len(flatten(values)) > MOST_KEYS:
        limits = f"{MOST_KEYS} keys or {MOST_LEVELS} levels"
        return JobResult(error=f"the result file has more than the limit of {limits}")
    return JobResult(values)


def _number(text: str) -> float | str:
    """Parse a float. An overflow is kept as text, as NaN is, so that the JSON stays valid."""
    return number if math.isfinite(number := float(text)) else text


def _is_deeper(value: JsonValue, levels: int) -> bool:
    if not isinstance(value, list | dict):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(item, levels - 1) for item in items)
