"""Tells the hooks about the job, and adds `resumeArgs` once the job has saved."""

import re
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

from dunscaith.engine.observing.checkpoint import last_change
from dunscaith.policy.training import FAULTS
from dunscaith.records import history
from dunscaith.records.events import Claimed
from dunscaith.records.record import Record
from dunscaith.records.training import last_success, ledger_of, savers
from dunscaith.spec.words import Cause

if TYPE_CHECKING:
    from dunscaith.node.protocol import Json

# A word of the command that may name a script or a module, and how many of those are passed on.
PROGRAM, MOST_PROGRAMS = re.compile(r"(?:.*/)?(?:\w+\.)*?(\w[\w-]{0,63})(?:\.py)?"), 10


def hooks_config(
    record: Record, claim: Claimed, command: Sequence[str], archive: Path, secret: str
) -> "Json":
    """Return what `node.hooks` needs. Its settings are those of `hooks.settings`."""
    job, policy = record.job, record.job.policy
    record.disk.make_directory(ledger := ledger_of(record), 0o700)
    # This also tells an earlier attempt's ranks that it is too late for a rescue.
    record.disk.make_directory(ledger / f"rescues-{claim.attempt}", 0o700)
    every, has_faults = job.resilience.save_every, any(map(policy.retries, FAULTS))
    # The hooks must not answer for a script's later lines, for other roles, or for requireDone.
    ends_job = not (job.hides_trainer or job.resilience.require_done)
    programs = (match[1] for match in map(PROGRAM.fullmatch, command) if match and ends_job)
    settings = {
        "socket": f"dunscaith-{sha256(f'hooks {secret}'.encode()).hexdigest()[:16]}",
        "ledger": str(ledger),
        "started_over": str(record.paths.attempt(claim.attempt).started_over),
        "attempt": claim.attempt,
        "began": claim.at.timestamp(),
        "edition": f"{record.state.first_attempt} {job.revision}",
        "reruns": policy.reruns,
        "outlasts_limit": policy.retries(Cause.TIME_LIMIT),
        "programs": list(programs)[:MOST_PROGRAMS],
        "resume_args": list(job.resilience.resume_args),
        "rescue": job.resilience.rescue,
        "save_every": (None if has_faults else 0) if every is None else every.total_seconds(),
        "history": str(ledger / history.NAME),
    }
    is_for_hooks = job.resilience.resume_args and job.hides_trainer
    programs_to_resume = savers(record) if is_for_hooks else None
    return {"archive": str(archive), "settings": settings, "savers": programs_to_resume or []}


def with_resume_args(record: Record, command: Sequence[str]) -> list[str]:
    """Add `resumeArgs` to the command, if the job has saved and the command takes arguments."""
    added = record.job.resilience.resume_args
    is_due = added and not record.job.hides_trainer and _has_saved(record)
    return [*command, *added] if is_due else list(command)


def _has_saved(record: Record) -> bool:
    """Go by the hooks, or for a program that they cannot see by the files under `checkpoint`."""
    job, since = record.job, record.state.attempts[last_success(record) :]
    if savers(record) is not None:
        return True
    starts = [each.claim.at for each in since if each.claim and each.end]
    saved = last_change(job.local_checkpoint, job.log_places) if job.local_checkpoint else None
    return bool(starts and saved and saved > starts[0])
