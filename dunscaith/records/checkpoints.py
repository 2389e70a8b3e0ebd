"""The checkpoints that a job or a sweep names, by their real paths."""

import json
import os
from collections.abc import Iterable, Iterator
from functools import cache

from dunscaith.errors import RecordError
from dunscaith.records.record import Record


def real_places(checkpoints: Iterable[str | None]) -> Iterator[str]:
    """Resolve each checkpoint to one spelling. A URL only loses its last slash."""
    real_directory = cache(os.path.realpath)  # a sweep has thousands in one directory
    for checkpoint in filter(None, checkpoints):
        directory, name = os.path.split(checkpoint)
        if not checkpoint.startswith("/"):
            yield checkpoint.rstrip("/")
        elif name in ("", ".", "..") or os.path.islink(checkpoint):
            yield os.path.realpath(checkpoint)
        else:
            yield os.path.join(real_directory(directory), name)


def named_checkpoints(record: Record) -> list[str | None]:
    """List a job's checkpoint, or that of each member of a sweep. No change can alter them."""
    job = record.job_at(0)
    if not job.sweep:
        return [job.checkpoint]
    try:
        lines = record.read_lines(record.paths.members)
        return [json.loads(line)["job"].get("checkpoint", job.checkpoint) for line in lines]
    except (ValueError, LookupError, TypeError):
        raise RecordError(f"{record.paths.members} is damaged") from None
