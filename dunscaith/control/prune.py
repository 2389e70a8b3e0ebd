"""Removes finished jobs from a root, in steps that are each safe to interrupt."""

from collections.abc import Collection, Iterator, Sequence
from datetime import timedelta
from enum import StrEnum

from dunscaith.errors import NewerFormatError, RecordError
from dunscaith.records import keys
from dunscaith.records.events import Pruned
from dunscaith.records.lookup import read_jobs
from dunscaith.records.record import Record
from dunscaith.records.root import Root
from dunscaith.records.snapshot import written_files


class Fate(StrEnum):
    """What `prune` did with a job: removed it, or kept it for this reason."""

    REMOVED = "removed"
    HOLDS_KEY = "holdsKey"
    NOT_UPLOADED = "notUploaded"
    AWAITED = "awaited"
    DAMAGED = "damaged"
    NEWER = "newer"


def prune(
    root: Root,
    age: timedelta,
    with_keys: bool,
    dry_run: bool,
    with_outputs: bool = False,
    only: Sequence[str] = (),
) -> Iterator[tuple[str, Fate]]:
    """Remove the jobs that finished at least `age` ago, and yield the fate of each.

    Unreadable jobs are yielded too. A sweep's members are removed only together with their sweep,
    and are not yielded.
    """
    active = root.markers()
    for job_id in only or root.job_ids():
        record = root.record(job_id)
        try:
            if job_id in active or not _is_due(root, record, age) or _has_sweep(root, record):
                continue
            members = _members(root, record)
            if any(each.id in active for each in members):
                continue
            if any(_is_awaited(root, each, active) for each in (record, *members)):
                yield job_id, Fate.AWAITED
            elif not with_keys and _holds_key(root, record):
                yield job_id, Fate.HOLDS_KEY
            elif not with_outputs and any(map(_has_only_copy, (record, *members))):
                yield job_id, Fate.NOT_UPLOADED
            elif (dry_run or _remove(root, record, members)) and record.state.attempts:
                yield job_id, Fate.REMOVED
        except NewerFormatError:
            yield job_id, Fate.NEWER
        except (RecordError, FileNotFoundError):
            if root.disk.modified(record.paths.directory):  # or another prune came first
                yield job_id, Fate.DAMAGED
    if not dry_run:
        root.disk.remove_tree(root.paths.trash)


def _has_sweep(root: Root, record: Record) -> bool:
    """Tell whether a job is a member of a sweep whose record still exists."""
    member = record.job.member if record.state.attempts else None
    return bool(member and root.disk.modified(root.paths.job(member.sweep).job))


def _members(root: Root, record: Record) -> list[Record]:
    size = record.job.sweep.size if record.state.attempts and record.job.sweep else 0
    return list(filter(None, (keys.member(root, record.id, index) for index in range(size))))


def _is_awaited(root: Root, record: Record, active: Collection[str]) -> bool:
    """Tell whether an active job still waits for this job."""
    others = read_jobs(root, (each for each in root.dependents(record.id) if each in active))[0]
    return any(each.is_waiting or each.job.after_each == record.id for each in others)


def _is_due(root: Root, record: Record, age: timedelta) -> bool:
    """Tell whether a job finished at least `age` ago, or an earlier prune began to remove it."""
    state = record.refresh()
    if not state.is_closed or state.updated_at is None:
        return False
    record.check_format()
    if state.attempts and state.is_kept(root.now()):
        return False
    return record.is_pruned or root.now() - state.updated_at >= age


def _has_only_copy(record: Record) -> bool:
    """Tell whether the job has written files into its record that were not uploaded."""
    if record.is_pruned or not record.state.attempts:
        return False
    if record.job.upload:
        has_outputs = record.state.unuploaded is not None
    else:
        has_outputs = bool(record.disk.names(record.paths.outputs))
    return has_outputs or any(written_files(record))


def _holds_key(root: Root, record: Record) -> bool:
    """Tell whether a job holds a key, so that removing it would let `submit --key` run again."""
    state = record.state
    if record.is_pruned or not state.attempts or state.never_queued or record.job.key is None:
        return False
    if record.job.member:
        return False
    service = record.job.service
    if service and not root.disk.modified(root.paths.service(service).template.private):
        return False
    claim = keys.last_claim(root, record.job.key)
    return claim is not None and claim.job == record.id


def _remove(root: Root, record: Record, members: Sequence[Record] = ()) -> bool:
    """Delete a job's record and those of its members. Return False if a resubmit came first."""
    # The event settles a race with resubmit, and the rename removes the record in one step.
    if not (record.is_pruned or record.append(Pruned())):
        return False
    for member in members:
        if _remove(root, member) and member.job.key:
            root.disk.remove_tree(root.paths.key(member.job.key))
    root.disk.remove(root.paths.escalated / record.id)
    root.dismiss(record.id)
    root.disk.make_directory(root.paths.trash)
    root.disk.rename(record.paths.directory, root.paths.trash / record.id)
    root.disk.remove_tree(root.paths.trash / record.id)
    return True
