"""Removes finished jobs from a root, in steps that are each safe to interrupt."""

from collections.abc import Iterator
from datetime import timedelta
from enum import StrEnum

from dunscaith.errors import NewerFormatError, RecordError
from dunscaith.records import keys
from dunscaith.records.events import Pruned
from dunscaith.records.record import Record
from dunscaith.records.root import Root


class Fate(StrEnum):
    REMOVED = "removed"
    HOLDS_KEY = "holdsKey"
    NOT_UPLOADED = "notUploaded"
    DAMAGED = "damaged"
    NEWER = "newer"


def prune(
    root: Root, age: timedelta, with_keys: bool, dry_run: bool, with_outputs: bool = False
) -> Iterator[tuple[str, Fate]]:
    """What becomes of each job that finished at least `age` ago, or cannot be read."""
    active = root.markers()
    for job_id in root.job_ids():
        record = root.record(job_id)
        try:
            if job_id in active or not _is_due(root, record, age):
                continue
            if not with_keys and _holds_key(root, record):
                yield job_id, Fate.HOLDS_KEY
            elif not with_outputs and _lacks_upload(record):
                yield job_id, Fate.NOT_UPLOADED
            elif (dry_run or _remove(root, record)) and record.state.attempts:
                yield job_id, Fate.REMOVED
        except NewerFormatError:
            yield job_id, Fate.NEWER
        except (RecordError, FileNotFoundError):
            if root.disk.modified(record.paths.directory):  # or another prune came first
                yield job_id, Fate.DAMAGED
    if not dry_run:
        root.disk.remove_tree(root.paths.trash)


def _is_due(root: Root, record: Record, age: timedelta) -> bool:
    state = record.refresh()
    if not state.is_closed or state.updated_at is None:
        return False
    record.check_format()
    if state.attempts and state.is_kept(root.now()):
        return False
    return record.is_pruned or root.now() - state.updated_at >= age


def _lacks_upload(record: Record) -> bool:
    return not record.is_pruned and bool(record.state.unuploaded and record.job.upload)


def _holds_key(root: Root, record: Record) -> bool:
    """Without its holder, the next `submit --key` would run the job again."""
    state = record.state
    if record.is_pruned or not state.attempts or state.never_queued or record.job.key is None:
        return False
    service = record.job.service
    if service and not root.disk.modified(root.paths.service(service).template.private):
        return False
    claim = keys.last_claim(root, record.job.key)
    return claim is not None and claim.job == record.id


def _remove(root: Root, record: Record) -> bool:
    # The event settles a race with resubmit, and the rename takes the job away whole.
    if not (record.is_pruned or record.append(Pruned())):
        return False
    root.disk.remove(root.paths.escalated / record.id)
    root.disk.make_directory(root.paths.trash)
    root.disk.rename(record.paths.directory, root.paths.trash / record.id)
    root.disk.remove_tree(root.paths.trash / record.id)
    return True
