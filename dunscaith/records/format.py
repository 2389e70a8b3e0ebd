"""Reads and writes a job.json and an event in each stored format.

A job has the lowest format that expresses it, so that an older release can go on serving every job
that uses nothing new. docs/contributing.md has the rules.
"""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from dunscaith.errors import NewerFormatError
from dunscaith.policy.fact import Since, Stored
from dunscaith.records.events import Event, FormatRaised, parse_event
from dunscaith.records.job import ResolvedJob

# The highest format of a job that this release knows.
FORMAT = 3

T = TypeVar("T")


def format_of(value: Stored) -> int:
    """Return the lowest format that can express a value."""
    return _format_and_exclusions(value)[0]


def encode(value: Stored, indent: int | None = None) -> bytes:
    return (
        value.model_dump_json(exclude=_format_and_exclusions(value)[1], indent=indent).encode()
        + b"\n"
    )


def encode_job(job: ResolvedJob) -> bytes:
    """Encode a job.json, wrapped in {"format": N, "job": ...} if its format is above 1.

    Release 0.1 refuses this envelope, where it would ignore a key that it does not know.
    """
    needed, data = format_of(job), encode(job, indent=1)
    return data if needed == 1 else b'{"format": %d, "job": %b}\n' % (needed, data.rstrip())


def decode_job(data: bytes, known: int) -> tuple[ResolvedJob, int]:
    """Return a job and its format. Raises NewerFormatError, or ValueError if it is damaged."""
    try:
        return ResolvedJob.model_validate_json(data), 1
    except ValidationError:
        content = json.loads(data)
        if not isinstance(content, dict):
            raise
    needed, job = content.get("format", 1), content.get("job", content)
    try:
        _refuse_if_above(needed, known)
        return _parse_strictly(ResolvedJob.model_validate_json, json.dumps(job).encode()), needed
    except NewerFormatError as error:
        error.job_name = job.get("name") if isinstance(job, dict) else None
        raise


def decode_event(data: bytes, known: int) -> Event:
    event = _parse_strictly(parse_event, data)
    if isinstance(event, FormatRaised):
        _refuse_if_above(event.format, known)
    return event


def _refuse_if_above(needed: int, known: int) -> None:
    if needed > known:
        raise NewerFormatError(f"it has format {needed}, and this one knows {known}")


def _parse_strictly(parse: Callable[[bytes], T], data: bytes) -> T:
    """Parse data. An unknown key or kind of event means a newer release, and not damage."""
    try:
        return parse(data)
    except ValidationError as error:
        for each in error.errors():
            if each["type"] == "extra_forbidden":
                raise NewerFormatError(f'this one knows no key "{each["loc"][-1]}"') from None
            if each["type"] == "union_tag_invalid":
                raise NewerFormatError(f'this one knows no event "{each["ctx"]["tag"]}"') from None
        raise


def _format_and_exclusions(value: object) -> tuple[int, dict[Any, Any]]:
    """Return the format that a value needs, and pydantic's `exclude` for the keys to leave out."""
    needed, left_out = value.least_format if isinstance(value, Stored) else 1, dict[Any, Any]()
    parts: dict[Any, object] = dict(enumerate(value)) if isinstance(value, tuple) else {}
    for name, field in type(value).model_fields.items() if isinstance(value, BaseModel) else ():
        since = next((each.format for each in field.metadata if isinstance(each, Since)), None)
        if since and getattr(value, name) == field.default:
            left_out[name] = True
        else:
            needed, parts[name] = max(needed, since or 1), getattr(value, name)
    for key, part in parts.items():
        if isinstance(part, tuple | BaseModel):
            inner, keys = _format_and_exclusions(part)
            needed, left_out = max(needed, inner), left_out | ({key: keys} if keys else {})
    return needed, left_out
