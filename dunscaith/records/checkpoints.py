"""Lists the checkpoints that a job or a sweep names, and resolves them to real paths."""

import json
import os
from collections.abc import Iterable, Iterator
from functools import cache

from dunscaith.errors import RecordError
from dunscaith.records.paths import revised
from dunscaith.records.record import Record


def real_places(checkpoints: Iterable[str | None]) -> Iterator[str]:
    """Yield the real path of each checkpoint. A URL only loses its trailing slash."""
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
    """List the checkpoint of a job, or of each member of a sweep. No update can change them."""
    job = record.job_at(0)
    if not job.sweep:
        return [job.checkpoint]
    try:
        lines = record.read_lines(revised(record.paths.members, record.next_job.revision))
        return [json.loads(line)["job"].get("checkpoint", job.checkpoint) for line in lines]
    except (ValueError, LookupError, TypeError):
        raise RecordError(f"{record.paths.members} is damaged") from None
