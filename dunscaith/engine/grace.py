"""Work out how long before the time limit an attempt is told to stop: its grace."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta

from dunscaith.frozen import frozen
from dunscaith.policy.grace import default_grace, is_asked_for, is_implied
from dunscaith.policy.training import Counts, time_to_save
from dunscaith.records.events import Claimed
from dunscaith.records.job import ResolvedJob
from dunscaith.records.record import Record
from dunscaith.records.reports import read_reports
from dunscaith.records.training import read_counts
from dunscaith.spec.words import Cause

# The steps and saves of so many earlier attempts are allowed for.
MEASURED_ATTEMPTS = 3


@frozen
class Grace:
    # None for an attempt that gets no warning.
    length: timedelta | None = None
    # An earlier attempt was still saving at its limit.
    was_cut_short: bool = False
    # The last attempt to reach its limit left at the warning, and had saved nothing.
    was_wasted: bool = False
    # The time limit, if the grace is not the job's own and so may be lengthened.
    limit: timedelta | None = None

    def allowing_for(self, counts: Counts) -> timedelta | None:
        """Return the length, or more if this attempt's steps and saves take longer."""
        if self.length is None or self.limit is None:
            return self.length
        return max(self.length, default_grace(self.limit, measured=time_to_save([counts])))


def usual_grace(job: ResolvedJob) -> timedelta | None:
    """Return the grace of a first attempt that gets its whole time limit, if it has one."""
    needs_none = job.server is not None or job.stays_up or job.script_warning is not None
    if is_asked_for(job.policy) or (is_implied(job.policy) and not needs_none):
        return job.resilience.grace or default_grace(job.time_limit)
    return None


def earliest_warning(job: ResolvedJob) -> timedelta | None:
    """Return how long before the limit the first signal is due: dunscaith's, or a script's own."""
    own = job.script_warning.lead if job.script_warning else None
    return max(filter(None, (usual_grace(job), own)), default=None)


def attempt_grace(record: Record, claim: Claimed) -> Grace:
    """Return an attempt's grace, lengthened if an earlier attempt was still saving at its limit."""
    job = record.job
    if job.resilience.grace or usual_grace(job) is None:
        return Grace(job.resilience.grace)
    # A restart has the limit of the allocation that it shares with the attempts before it.
    claims = (each.claim for each in record.state.attempts if each.claim)
    here = (each for each in claims if (each.token, each.restarts) == (claim.token, claim.restarts))
    began = claim.at if job.is_packed else min((each.at for each in here), default=claim.at)
    limit = claim.deadline - began if claim.deadline and claim.deadline > began else job.time_limit
    too_short, wasted = timedelta(), False
    with suppress(OSError):
        for at, (outlasted, unsaved) in enumerate(_earlier_warnings(record)):
            wasted |= at == 0 and unsaved and not outlasted
            if too_short := outlasted:
                break
    earlier = range(max(claim.attempt - MEASURED_ATTEMPTS, 1), claim.attempt)
    measured = time_to_save(read_counts(record, number) for number in earlier)
    return Grace(default_grace(limit, too_short, measured), bool(too_short), wasted, limit)


def _earlier_warnings(record: Record) -> Iterator[tuple[timedelta, bool]]:
    """Yield a pair for each attempt that ran out of time, the latest first.

    The first item is the grace that its save outlasted, or zero. The second says whether it was
    warned and saved nothing.
    """
    for attempt in reversed(record.state.attempts):
        if attempt.end and attempt.end.ending.cause is Cause.TIME_LIMIT:
            reports = read_reports(record, attempt.number)
            findings = reports.supervisor or reports.interim
            grace = findings.grace if findings else timedelta()
            in_time = reports.supervisor is not None and not reports.supervisor.terminated
            mark = record.disk.modified(record.paths.attempt(attempt.number).unsaved)
            yield timedelta() if in_time else grace, bool(grace and mark)
