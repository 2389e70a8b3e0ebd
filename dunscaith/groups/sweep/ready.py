"""Tells which of a sweep's members wait for a pack, and whether a running pack can take one.

A pack and the passes that submit packs both ask here, so that they agree.
"""

from datetime import datetime, timedelta

from dunscaith.adapter import Run
from dunscaith.engine.grace import usual_grace
from dunscaith.policy.packing import has_time
from dunscaith.records.events import PackStarted
from dunscaith.records.job import ResolvedJob
from dunscaith.records.record import Record
from dunscaith.spec.words import Cause

# A pack this new fills its places whatever its time, since no later pack would have more.
NEW_PACK = timedelta(seconds=30)


def is_ready(member: Record) -> bool:
    """Tell whether a member's next attempt needs nothing but room in a pack."""
    state = member.state
    return not (state.finished or state.attempt.claim or state.hold or member.is_waiting)


def as_it_runs(member: Record) -> ResolvedJob:
    """Return a member's job with the memory that it has grown to."""
    job, memory = member.job, member.state.attempt.memory
    return job.model_copy(update={"memory": memory}) if memory else job


def needs_own_node(member: Record) -> bool:
    """Tell whether a member that names no memory has run out of its share of a node's."""
    shared = (each.end for each in member.state.attempts if each.claim and each.claim.shares_memory)
    return member.job.memory is None and any(
        end and end.ending.host_out_of_memory for end in shared
    )


def kind_of(member: Record) -> str:
    """Return the kind of pack that can run a member's next attempt."""
    return as_it_runs(member).pack_kind + ("-alone" if needs_own_node(member) else "")


def runs_in(member: Record, run: Run) -> bool:
    attempt = member.state.attempt
    here = (attempt.token, attempt.handle, attempt.restarts) == (
        run.token,
        run.handle,
        run.restarts,
    )
    return here and attempt.claim is not None and attempt.end is None


def is_in_time(member: Record, run: Run, started: PackStarted, now: datetime) -> bool:
    """Tell whether enough of a running pack's time is left for a member."""
    if run.end is None:
        return True
    job, position = member.job, member.job.policy.position(Cause.TIME_LIMIT)
    rule = None if position is None else job.rules[position]
    is_covered = (
        rule and rule.action.has_budget and member.state.spent[position or 0] < (rule.budget or 0)
    )
    grace = (usual_grace(job) or timedelta()) if is_covered else None
    return has_time(job.time_limit, run.end - now, run.end - started.at, grace)
