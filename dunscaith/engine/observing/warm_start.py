"""Find out whether a job's restarts can be warm, and how each attempt really started."""

import re

from dunscaith.node.protocol import COLD, WARM
from dunscaith.records.job import Part, ResolvedJob
from dunscaith.records.record import Record
from dunscaith.records.state import Attempt
from dunscaith.spec.preload import NOT_PYTHON, find_interpreters
from dunscaith.spec.words import Action

UNOBSERVED = "with Python's -E, -I or -S, what the program does before its imports cannot be seen"


def why_cold(job: ResolvedJob, part: Part) -> str | None:
    """Return why `preload` can keep no interpreter waiting for this part of a job, if it cannot."""
    if not any(rule.action is Action.RESTART for rule in job.rules):
        return "no rule has the action restart"
    try:
        interpreters = filter(None, find_interpreters(part.command))
    except ValueError as error:
        reason = str(error)
    else:
        flags = (flag for each in interpreters for flag in each.flags)
        is_sealed = any(re.match(r"-\w*[EIS]", flag) for flag in flags)
        reason = NOT_PYTHON if part.launcher else UNOBSERVED if is_sealed else ""
    return f"in role {part.role}, {reason}" if reason and part.role else reason or None


def how_started(record: Record, attempt: Attempt) -> tuple[str | None, str]:
    """Return `warm` or `cold`, and the reason for a cold start.

    Return None in place of either for a job with no `preload`, or an attempt that has not started.
    """
    job, directory = record.job_at(attempt.number), record.paths.attempt(attempt.number).directory
    if not (job.resilience.preload and attempt.claim):
        return None, ""
    if reason := next(filter(None, (why_cold(job, part) for part in job.parts)), None):
        return COLD, reason
    if attempt.via is not Action.RESTART:
        return COLD, "it is the first in its allocation"
    if reason := record.disk.tail(directory / COLD, 1000).strip():
        return COLD, reason
    return WARM if record.disk.modified(directory / WARM) else None, ""
