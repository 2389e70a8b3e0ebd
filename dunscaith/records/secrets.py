"""Stores a job's secrets, and removes them once the job cannot need them."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path

from dunscaith.errors import BadInputError
from dunscaith.records.job import ResolvedJob
from dunscaith.records.paths import JobPaths, revised
from dunscaith.records.record import Record
from dunscaith.spec.words import State

ACCESS_KEY, SECRET_KEY = "outputsS3.accessKey", "outputsS3.secretKey"


def secret_files(
    job: ResolvedJob, paths: JobPaths, first_attempt: int, values: Mapping[str, str]
) -> dict[Path, dict[str, str]]:
    """Return the content of each secrets file for one opening of a job.

    The bucket's keys have their own file, since the job is not given them. A sweep runs nothing, so
    it may lack some secrets: the members that it reopens can have their own.
    """
    made = dict.fromkeys(job.server.key_names, os.urandom(24).hex()) if job.server else {}
    values = {**made, **values}
    names = {
        paths.secrets(first_attempt): job.secret_names,
        paths.upload_keys(first_attempt): (ACCESS_KEY, SECRET_KEY) if job.upload else (),
    }
    if not job.sweep:
        require_secrets(job, values)
    return {
        path: {name: values[name] for name in each if name in values}
        for path, each in names.items()
        if each
    }


def require_secrets(job: ResolvedJob, names: Collection[str]) -> None:
    if missing := sorted(secret_names(job).difference(names)):
        raise BadInputError(
            f"the secrets of job {job.id} were removed when it ended; give {', '.join(missing)} "
            "again, with --secret or --secrets-file"
        )


def server_key(record: Record) -> str | None:
    server, path = record.job.server, record.paths.secrets(record.state.first_attempt)
    if server is None or record.disk.modified(path) is None:
        return None
    return record.read_private(path)[server.key_names[0]]


def secret_names(job: ResolvedJob) -> set[str]:
    return {*job.secret_names, *((ACCESS_KEY, SECRET_KEY) if job.upload else ())}


def kept_secrets(record: Record) -> dict[str, str]:
    """Read the secrets of the job's last opening, unless they have been removed."""
    paths, first, kept = record.paths, record.state.first_attempt, dict[str, str]()
    for path in (paths.secrets(first), paths.upload_keys(first)):
        if secret_names(record.next_job) and record.disk.modified(path):
            kept |= record.read_private(path)
    return kept


def renew(record: Record, given: Mapping[str, str]) -> None:
    """Write the secrets for the job's next opening, with those given over the old."""
    store(record, record.next_job, len(record.state.attempts) + 1, given)


def store(record: Record, job: ResolvedJob, first_attempt: int, given: Mapping[str, str]) -> None:
    files = secret_files(job, record.paths, first_attempt, {**kept_secrets(record), **given})
    for path, values in files.items():
        record.write_private(path, values)


def own_secrets(member: Record) -> dict[str, str]:
    """Read the secrets that were given to this member alone, which outrank its sweep's."""
    return dict(item for path in _own_files(member) for item in member.read_private(path).items())


def keep_own(member: Record, first_attempt: int, given: Mapping[str, str]) -> None:
    """Write a member's own secrets for this opening, with those given over the old."""
    if values := {**own_secrets(member), **given}:
        member.write_private(_own_file(member, first_attempt), values)


def drop_own(member: Record, names: Collection[str]) -> None:
    """Remove these secrets from a member's own, so that the sweep's values apply again."""
    for path in _own_files(member) if names else ():
        values = member.read_private(path)
        member.write_private(path, {name: values[name] for name in values if name not in names})


def _own_file(member: Record, first_attempt: int) -> Path:
    return revised(member.paths.secrets(first_attempt), "own")


def _own_files(member: Record) -> list[Path]:
    """Find a member's own secrets files, for its last opening and for its next."""
    openings = (member.state.first_attempt, len(member.state.attempts) + 1)
    paths = (_own_file(member, each) for each in openings if secret_names(member.next_job))
    return list(filter(member.disk.modified, paths))


def remove_spent(record: Record, uploading: bool, abandoned: bool = False) -> None:
    """Remove the secrets that the job cannot need. A failed job keeps its own until abandoned."""
    paths, state = record.paths, record.state
    if state.finished and record.job.resilience.preload:  # a killed supervisor leaves these files
        record.disk.remove_tree(paths.preload)
    if not secret_names(record.next_job):
        return
    over = state.outcome in (State.SUCCEEDED, State.CANCELLED) or (abandoned and state.finished)
    for first in range(1, state.first_attempt + 1):
        if first < state.first_attempt or over:
            record.disk.remove(paths.secrets(first))
            if record.job.member:
                record.disk.remove(_own_file(record, first))
        if first < state.first_attempt or (over and not uploading):
            record.disk.remove(paths.upload_keys(first))
