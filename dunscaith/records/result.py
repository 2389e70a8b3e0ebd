"""Reads what a job has written to $DISPATCH_RESULT_FILE."""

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
    # Why there are no values, although there is a file.
    error: str = ""


def read_result(disk: Disk, paths: JobPaths, attempts: range) -> JobResult:
    """Read the result of the last of these attempts that has written one."""
    for number in reversed(attempts):
        try:
            return _parse(disk.last_bytes(paths.attempt(number).result, MOST_BYTES + 1))
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            return JobResult(error=f"the result file cannot be read: {error.strerror}")
    return JobResult()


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
        values = json.loads(data, parse_constant=str, parse_float=_number)
        json.dumps(values, ensure_ascii=False).encode()  # refuses a lone surrogate
    except (ValueError, RecursionError) as error:
        return JobResult(error=f"the result file is not JSON: {error}")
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
