"""Finds the job that a user means."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from dunscaith.errors import BadInputError, DunscaithError, NewerFormatError, readable
from dunscaith.records.job import ResolvedJob
from dunscaith.records.record import Record
from dunscaith.records.root import JOB_ID, Root
from dunscaith.records.summary import read_summary


def find_job(root: Root, reference: str) -> Record:
    """Find a job by its id, else the newest by name, else by Slurm's id, else by an id's start."""
    by_id = root.exists and JOB_ID.fullmatch(reference.upper())
    if by_id and _is_open(record := root.record(reference.upper())):
        return record
    ids = root.job_ids()
    for matches in (
        _named(reference),
        *([_scheduled_as(reference)] if reference.isdecimal() else []),
    ):
        if found := next(_opened(root, ids, matches), None):
            _refuse_older_member(root, ids, reference, found)
            return found
    starting = [
        root.record(each) for each in ids if reference and each.startswith(reference.upper())
    ]
    starting = [each for each in starting if root.disk.modified(each.paths.job)]
    if len(starting) == 1 and _is_open(starting[0]):
        return starting[0]
    if len(starting) > 1:
        raise BadInputError(
            f'{len(starting)} jobs have an id that starts "{reference}"; give more of it'
        )
    if (first := next(_opened(root, ids, _named(f"{reference}-0")), None)) and first.job.service:
        raise BadInputError(
            f"{reference} is a service; name one of its replicas, such as {reference}-0"
        )
    raise BadInputError(
        f'no job "{reference}" in {root.paths.directory}; `dunscaith list` shows them'
    )


def replacements(root: Root, ids: Sequence[str]) -> dict[str, str]:
    """Map each of these jobs that was submitted afresh to the newest job that does its work."""
    jobs, found = {each.id: each.job for each in read_jobs(root, ids)[0]}, dict[str, str]()
    later = [each for each in root.job_ids() if each > min(jobs, default=each)]
    for other in _opened(root, later, _named(*(job.name for job in jobs.values()))):
        for job_id, job in jobs.items():
            if job_id < other.id and _is_same_work(job, other.job):
                found.setdefault(job_id, other.id)
    return found


def failures_replaced_by(root: Root, new: Record) -> list[str]:
    """List the failed jobs that nobody has dealt with, and whose work a new job does.

    A job with another `env` may be the next seed of a loop, so it replaces none.
    """
    job = new.job
    summaries = {each: read_summary(f"{root.paths.jobs}/{each}") for each in root.failed()}
    named = (each for each, found in summaries.items() if not found or found.name == job.name)
    alike = (each for each in read_jobs(root, named)[0] if _is_same_work(each.job, job))
    return [each.id for each in alike if _own_env(each) == _own_env(new)]


def refuse_sweep(record: Record) -> None:
    if record.job.sweep:
        raise BadInputError(
            f"{record.id} is a sweep; `dunscaith results {record.id}` names its members"
        )


def read_jobs(root: Root, ids: Iterable[str]) -> tuple[list[Record], dict[str, DunscaithError]]:
    """Read these jobs. Return the records that have been opened, and the errors by job id."""
    records, damaged = [], {}
    for job_id in ids:
        record = root.record(job_id)
        try:
            if _is_open(record):
                records.append(record)
        except Exception as error:
            damaged[job_id] = readable(error)
    return records, damaged


def _refuse_older_member(root: Root, ids: list[str], reference: str, found: Record) -> None:
    """Raise if a newer sweep is still to open a member of this name, which has no record yet."""
    member = found.job.member
    if not (member and found.job.name == reference):
        return
    newer = [each for each in ids if each > found.id]
    names = [each.job.name for each in read_jobs(root, [member.sweep])[0]]
    for other in _opened(root, newer, _named(*names)):
        if other.job.sweep and not other.state.finished and member.index < other.job.sweep.size:
            raise BadInputError(
                f"{reference} of sweep {other.id} has not had its turn, and has no id yet; name "
                f"that sweep, or {found.id} for the older job"
            )


def _is_open(record: Record) -> bool:
    return bool(record.refresh().attempts and record.job)


def _own_env(record: Record) -> dict[str, str]:
    values = record.read_revised(record.paths.environment, record.job)
    return {name: values[name] for name in record.job.env_names}


def _is_same_work(one: ResolvedJob, other: ResolvedJob) -> bool:
    runs_alike = (one.command, one.work_dir) == (other.command, other.work_dir)
    saves_alike = bool(one.checkpoint) and one.checkpoint == other.checkpoint
    return one.name == other.name and (runs_alike or saves_alike)


def _named(*names: str) -> Callable[[Record], bool]:
    def is_named(record: Record) -> bool:
        summary = read_summary(str(record.paths.directory))
        try:
            return (summary or record.job).name in names
        except NewerFormatError as error:
            return error.job_name in names

    return is_named


def _scheduled_as(number: str) -> Callable[[Record], bool]:
    """Match the job that has had this id in the scheduler. A pack's id is its sweep's."""

    def has_had(record: Record) -> bool:
        is_known = any(handle.id == number for handle in record.refresh().handles)
        return is_known and not record.job.is_packed

    return has_had


def _opened(root: Root, ids: list[str], matches: Callable[[Record], bool]) -> Iterator[Record]:
    for record in map(root.record, ids):
        try:
            found = matches(record)
        except (DunscaithError, OSError):
            continue
        # Outside the `try`, so that a damaged match is an error and not a reason to take an older
        # job.
        if found and _is_open(record):
            yield record
