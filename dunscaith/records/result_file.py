"""Copies a job's result from its `resultFile` into the record, when an attempt ends.

The file is noted before the attempt's tasks start, so that one which they have not written is never
taken for theirs.
"""

import json
import os
from contextlib import suppress
from datetime import timedelta
from pathlib import Path, PurePath

from pydantic import JsonValue

from dunscaith.records.disk import Disk, current_status, publish
from dunscaith.records.job import ResolvedJob
from dunscaith.records.paths import JobPaths
from dunscaith.records.record import Record
from dunscaith.records.result import MOST_BYTES, CopiedResult, JobResult, as_result, decode

LARGEST_FILE = 16 << 20
# How far the clock of the file's server may lag behind that of the record root's.
CLOCK_MARGIN = timedelta(minutes=10)


def result_path(job: ResolvedJob, paths: JobPaths) -> Path | None:
    """Return the job's `resultFile` as the host sees it, outside any image."""
    if not (given := job.launch.result_file):
        return None
    sources = {each.target: each.source for each in job.containers.mounts} if job.containers else {}
    if job.containers and job.containers.outputs:
        sources[job.containers.outputs] = str(paths.outputs)
    for target in sorted(sources, reverse=True):  # the innermost mount first
        if PurePath(given).is_relative_to(target):
            return Path(sources[target], PurePath(given).relative_to(target))
    return Path(paths.snapshot if job.snapshot else job.work_dir, given)


def note_result_file(record: Record, attempt: int) -> None:
    """Note what the file holds before an attempt's tasks start."""
    if path := result_path(record.job, record.paths):
        before = {"stamp": _stamp(path), "values": _read(record.disk, path).values}
        record.disk.write(record.paths.attempt(attempt).result_before, json.dumps(before).encode())


def copy_result_file(record: Record, has_succeeded: bool) -> None:
    """Copy the file if the current attempt has written it. Of racing passes, the first one does."""
    attempt, path = record.state.attempt, result_path(record.job, record.paths)
    if not (path and attempt.claim):
        return
    paths = record.paths.attempt(attempt.number)
    if not (noted := record.disk.read(paths.result_before)):  # the tasks never started
        return
    before, result, stamp = json.loads(noted), _read(record.disk, path), _stamp(path)
    earliest = (attempt.claim.at - CLOCK_MARGIN).timestamp()
    if stamp and (stamp == before["stamp"] or stamp[0] / 1e9 < earliest):
        copy = CopiedResult(None, f"the result file {path} is left from an earlier run", False)
    elif result.values and not has_succeeded:
        # Trainer adds to the keys that it finds in all_results.json, and may not have got to all.
        old = (before["values"] or {}).items()
        new = {key: value for key, value in result.values.items() if (key, value) not in old}
        copy = CopiedResult(new, result.error, bool(new))
    else:
        copy = CopiedResult(*result, stamp is not None)
    if copy.is_written or has_succeeded:
        publish(record.disk, paths.result_copy, json.dumps(copy._asdict()).encode())


def _stamp(path: Path) -> list[int] | None:
    """Return a file's mtime and size, which change when it is written."""
    with suppress(OSError):
        status = current_status(Path(os.path.realpath(path)))
        return [status.st_mtime_ns, status.st_size]
    return None


def _read(disk: Disk, path: Path) -> JobResult:
    try:
        data = disk.last_bytes(path, LARGEST_FILE + 1)
    except (FileNotFoundError, NotADirectoryError):
        return JobResult(error=f"the result file {path} was not written")
    except OSError as error:
        return JobResult(error=f"the result file {path} cannot be read: {error.strerror}")
    if not data.strip():
        return JobResult(error=f"the result file {path} is empty, or is not a file")
    if len(data) > LARGEST_FILE:
        return JobResult(error=f"the result file {path} is larger than the limit of 16 MiB")
    try:
        return _fitted(_last_document(data))
    except (ValueError, RecursionError) as error:
        return JobResult(error=f"the result file {path} is cut short, or is not JSON: {error}")


def _last_document(data: bytes) -> JsonValue:
    """Decode a JSON file, or the last line of a file that has JSON on each line."""
    try:
        return decode(data)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" or "\n" in error.doc[: error.pos].strip():
            raise
        return decode(error.doc.strip().rpartition("\n")[2])


def _fitted(document: JsonValue) -> JobResult:
    """Make a result of a document. If that is too large, leave out its lists."""
    left_out: list[str] = []
    if isinstance(document, dict) and len(json.dumps(document)) > MOST_BYTES:
        document = _without_lists(document, "", left_out)
        if len(json.dumps(document)) > MOST_BYTES:
            return JobResult(error="the result file is larger than 64 KiB, even without its lists")
    result = as_result(document)
    if left_out and result.values is not None:
        names = ", ".join(left_out[:5])[:200]
        return result._replace(error=f"to fit into 64 KiB, its lists are left out: {names}")
    return result


def _without_lists(
    values: dict[str, JsonValue], prefix: str, left_out: list[str]
) -> dict[str, JsonValue]:
    kept: dict[str, JsonValue] = {}
    for key, value in values.items():
        if isinstance(value, list):
            left_out.append(prefix + key)
        else:
            kept[key] = (
                _without_lists(value, f"{prefix}{key}.", left_out)
                if isinstance(value, dict)
                else value
            )
    return kept
