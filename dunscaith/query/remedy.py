"""Builds the `dunscaith resubmit` command that `policy.remedy` suggests for a failed job."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from math import ceil

from dunscaith.engine.context import Context
from dunscaith.engine.observing.checkpoint import is_unchanged
from dunscaith.engine.request import first_request
from dunscaith.errors import DunscaithError
from dunscaith.policy.remedy import Remedy, Time, remedy
from dunscaith.records.usage import read_usage
from dunscaith.spec.duration import format_duration
from dunscaith.spec.size import format_size
from dunscaith.spec.words import Cause, State

MINUTE = timedelta(minutes=1)


def remedy_command(context: Context) -> str | None:
    """Return the command that may get a failed or escalated job through, if one is known."""
    job, state = context.job, context.state
    if state.state not in (State.FAILED, State.ESCALATED) or job.service or not state.attempt.end:
        return None
    ending = state.attempt.end.ending
    chosen = remedy(ending, _time(context) if ending.cause is Cause.TIME_LIMIT else None)
    if chosen is None:
        return None
    changes = list(_changes(context, chosen))
    if chosen.more_memory and not changes:
        return None
    flags = (argument for change in changes for argument in ("--set", change))
    return shlex.join(["dunscaith", "resubmit", job.id, *flags])


def _time(context: Context) -> Time:
    """Gather the facts that the remedy for a time limit depends on."""
    job, attempt, longest = context.job, context.state.attempt, None
    with suppress(DunscaithError, OSError):
        longest = context.scheduler.longest_time(first_request(job, context.host.root.paths))
    if job.local_checkpoint and attempt.claim:
        resumes = not is_unchanged(job.local_checkpoint, attempt.claim.at, job.log_places)
    else:
        resumes = job.policy.position(Cause.TIME_LIMIT) is not None
    had = job.time_limit or MINUTE * ceil(attempt.lifetime(context.now()) / MINUTE)
    return Time(had, longest, resumes)


def _changes(context: Context, chosen: Remedy) -> Iterator[str]:
    """Yield the `--set` assignments that carry out a remedy."""
    job, adapter = context.job, context.host.adapter(context.job.adapter)
    if chosen.time_limit:
        yield f"timeLimit={format_duration(chosen.time_limit)}"
    if not chosen.more_memory or job.roles:
        return
    attempt, cpus = context.state.attempt, 0
    had = attempt.memory or job.memory
    usage = read_usage(context.record.disk, context.record.paths.attempt(attempt.number))
    if not had and usage and usage.memory_bytes and adapter.ask_for_memory(job.options, 1) is None:
        had, cpus = usage.memory_bytes >> 20, usage.cpus_per_node or 0  # it asks by the CPU
    wanted = had and 2 * had
    if change := adapter.ask_for_memory(job.options, wanted, cpus):
        yield f"extensions.{adapter.namespace.name}.{change}"
    if wanted and (growth := job.resilience.grow_memory) and growth.max <= wanted:
        yield f"extensions.resilience.growMemory.max={format_size(2 * wanted)}"
