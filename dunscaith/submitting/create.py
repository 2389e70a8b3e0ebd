"""Opens and reopens a job's record, and decides which job holds a key."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from time import monotonic

from dunscaith.engine.context import IN_FLIGHT_TIMEOUT
from dunscaith.errors import BadInputError, DunscaithError
from dunscaith.records import keys
from dunscaith.records.events import Opened, Reopened
from dunscaith.records.job import ResolvedJob
from dunscaith.records.lookup import failures_replaced_by
from dunscaith.records.record import Record
from dunscaith.records.root import Root
from dunscaith.records.secrets import kept_secrets, renew, secret_files
from dunscaith.submitting.checkpoints import check_job, reserve
from dunscaith.submitting.snapshot import Progress, Snapshot


def check_key(key: str | None, again: bool) -> None:
    if key is not None and not (key and key.isprintable()):
        raise BadInputError("--key takes printable text, and must not be empty")
    if again and key is None:
        raise BadInputError("--again needs --key")


def key_holder(
    root: Root, key: str, again: bool = False, dry_run: bool = False
) -> tuple[keys.KeyClaim | None, Record | None]:
    """Return a key's last claim, and the job that holds the key, or None if a new job may.

    With `again`, a finished job gives its key up. With `dry_run`, nothing is written.
    """
    claim = keys.last_claim(root, key)
    if claim is None:
        return None, None
    record = root.record(claim.job)
    if record.paths.job.name not in record.listing(record.paths.directory):
        return claim, None
    # The claimant may have died before its event. Any process may append that, and only one can.
    if record.refresh().version + 1 == claim.event:
        (record.suppose if dry_run else record.append)(Opened() if claim.event == 1 else Reopened())
    state = record.state
    if state.attempts:
        record.check_format()
    is_key_free = not state.attempts or state.never_queued or (again and state.finished)
    return claim, None if is_key_free else record


def open_job(
    root: Root,
    job: ResolvedJob,
    private: Mapping[Path, Mapping[str, str]],
    *,
    again: bool = False,
    snapshot: Snapshot | None = None,
    progress: Progress = lambda done, total: None,
    files: Mapping[Path, bytes] = {},
) -> Record:
    """Create a job's record and return it. If another job holds its key, return that job's."""
    record, key = root.record(job.id), job.key
    root.mark(record.id, 1)
    record.create(job, private)
    write_files(record, files)
    for earlier in map(root.record, job.earlier_ids):
        earlier.make_directory(earlier.paths.dependents)
        root.disk.touch(earlier.paths.dependents / job.id)
    if job.containers and job.containers.outputs:
        root.disk.make_directory(record.paths.outputs)
    if snapshot:
        _take_snapshot(root, record, snapshot, progress)
    try:
        reserve(root, record, is_new=True)
    except BaseException:
        _discard(root, record)
        raise
    while key is not None:
        claim, other = key_holder(root, key, again)
        if other:
            _discard(root, record)
            return other
        if keys.claim(root, key, claim, record.id, 1):
            break
    if not record.append(Opened()) and not record.opens(1):
        root.disk.remove_tree(record.paths.private)
        root.disk.remove(root.paths.marker(record.id, 1))
        check_job(root, record, is_new=True)
        raise DunscaithError(
            "opening the job took so long that another process voided it; submit it again"
        )
    with suppress(OSError, DunscaithError):
        for job_id in () if job.member else failures_replaced_by(root, record):
            root.dismiss(job_id)
    return record


def write_files(record: Record, files: Mapping[Path, bytes]) -> None:
    for path, data in files.items():
        record.disk.write(path, data, 0o600 if path.parent == record.paths.private else 0o644)


def _take_snapshot(root: Root, record: Record, snapshot: Snapshot, progress: Progress) -> None:
    marked_at = monotonic()

    def on_progress(done: int, total: int) -> None:
        nonlocal marked_at
        # A pass voids an opening whose marker has grown old.
        if monotonic() - marked_at > IN_FLIGHT_TIMEOUT.total_seconds() / 4:
            root.mark(record.id, 1)
            marked_at = monotonic()
        progress(done, total)

    try:
        snapshot.copy(record.paths.snapshot, on_progress)
    except BaseException:
        _discard(root, record)
        raise


def _discard(root: Root, record: Record) -> None:
    """Remove a job that has claimed no key, so that no other process can have opened it."""
    root.disk.remove_tree(record.paths.directory)
    root.disk.remove(root.paths.marker(record.id, 1))


def check_reopening(root: Root, record: Record, secrets: Mapping[str, str]) -> None:
    """Raise unless a job has finished, has all its secrets, and can have its key and checkpoint."""
    state = record.state
    if not state.finished:
        raise DunscaithError(f"job {record.id} is {state.state}; only a finished job reopens")
    if record.is_pruned:
        raise DunscaithError(f"job {record.id} is being pruned; submit its file again")
    secret_files(record.next_job, record.paths, 0, {**kept_secrets(record), **secrets})
    if record.job.key is not None and not record.job.member:
        _claim_to_replace(root, record, record.job.key)
    check_job(root, record)


def _claim_to_replace(root: Root, record: Record, key: str) -> keys.KeyClaim | None:
    """Return the key's last claim. Raise if another unfinished job holds the key."""
    claim, other = key_holder(root, key, again=True)
    if other and other.id != record.id:
        raise DunscaithError(f"job {other.id} has the same key and is unfinished")
    return claim


def reopen(
    root: Root, record: Record, secrets: Mapping[str, str], only_after: int | None = None
) -> None:
    """Reopen a finished job, with the given secrets in place of its kept ones.

    With `only_after`, do nothing if the job has more attempts than that, since another process has
    then reopened it.
    """
    # No other job can take a member's key.
    key = None if record.job.member else record.job.key
    while True:
        state = record.refresh()
        if only_after is not None and len(state.attempts) > only_after:
            return
        check_reopening(root, record, secrets)
        renew(record, secrets)
        number = state.version + 1
        root.mark(record.id, number)
        reserve(root, record)
        if key is not None and not keys.claim(
            root, key, _claim_to_replace(root, record, key), record.id, number
        ):
            continue
        if record.append(Reopened()) or record.opens(number):
            return
