"""Extend a pass from a job to its sweep, and to the jobs before and after it.

If the job is a replica whose time to live has run out, also take its service down.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial

from dunscaith.engine.backoff import BRIEF_TIMEOUT
from dunscaith.engine.context import Caller
from dunscaith.engine.host import Host
from dunscaith.engine.observing.dependencies import awaited
from dunscaith.engine.queueing.follow_up import stop_following_jobs
from dunscaith.engine.reconcile import Result, apply, reconcile
from dunscaith.engine.repeat_passes import retry_transient
from dunscaith.errors import DunscaithError, RecordError, SchedulerError, readable
from dunscaith.groups.service.sync import take_down_if_expired
from dunscaith.groups.sweep.sync import queued_members, sync_sweep
from dunscaith.policy.custody import Duty, Site
from dunscaith.records.lookup import read_jobs
from dunscaith.records.record import Record
from dunscaith.records.root import JOB_ID

# Where the site has no room for a follow-up job, a supervisor waits this long through an outage.
HAND_OVER_TIMEOUT = timedelta(minutes=10)


def reconcile_related(
    host: Host, record: Record, caller: Caller = Caller(), beside: Iterable[Record] = ()
) -> Result:
    """Make a pass over a job, over all that it waits for, and over all that waits for it.

    The unfinished jobs in `beside` share this pass and its one look at the queue.
    """
    return next(
        each
        for each in reconcile_all_related(host, record, caller, beside)
        if each.record is record
    )


def first_passes(host: Host, record: Record, caller: Caller) -> Result:
    """Make the first passes over a waiting job, and repeat them while they fail transiently."""
    results = retry_transient(host, partial(reconcile_all_related, host, record), caller)
    own = next(each for each in results if each.record is record)
    if not own.error and own.failed_transiently and not own.outrun:
        own.error = SchedulerError("the scheduler does not answer, so no follow-up job is queued")
    return own


def reconcile_all_related(
    host: Host, record: Record, caller: Caller, beside: Iterable[Record] = ()
) -> list[Result]:
    """Do as `reconcile_related` does, and return the result of every pass."""
    unread = [*(each for each in beside if not each.state.finished), record]
    records = {each.id: each for each in unread}
    while unread:
        with suppress(DunscaithError, OSError):  # the pass says what is wrong
            (each := unread.pop()).refresh()
            others = [other for other in _earlier(each) if other.id not in records]
            records |= {other.id: other for other in others}
            unread += others
    results = reconcile(host, _with_members(host, reversed(records.values())), caller)
    results += reconcile_unblocked(host, results, caller)
    take_down_if_expired(host, record)
    return results


def _earlier(record: Record) -> list[Record]:
    """Return the jobs that this one still waits for, and the sweep that its members wait for."""
    others = [other for _, other in awaited(record)]
    if record.job.after_each and not record.state.finished:
        sweep = record.sibling(record.job.after_each)
        others += [] if sweep.refresh().is_closed else [sweep]
    return others


def hand_over(host: Host, record: Record, caller: Caller = Caller()) -> list[Result]:
    """After a job's own pass, make passes over its sweep, its dependents and any stalled jobs.

    The job gets another pass too, which may queue a follow-up job that had no room before. With
    none of that to do, the scheduler is not called.
    """
    job, root, state = record.job, host.root, record.state
    take_down_if_expired(host, record)
    site = Site(limit=host.submit_limits.get(job.id))
    has_no_room = caller.on_compute and (job.same_job or site.is_full)
    is_unfollowed = has_no_room and not (state.is_closed or state.is_followed)

    def make_passes(caller: Caller) -> list[Result]:
        is_awaited = is_unfollowed or job.is_deferred or root.dependents(job.id) or root.stalled()
        if not is_awaited and root.disk.modified(record.paths.job):  # or the root may be away
            return []
        related = [record, *([root.record(job.member.sweep)] if job.member else [])]
        results = reconcile(host, _with_members(host, related), caller)
        return results + reconcile_unblocked(host, results, caller)

    is_last = has_no_room and caller.own is not None
    return retry_transient(
        host, make_passes, caller, HAND_OVER_TIMEOUT if is_last else BRIEF_TIMEOUT
    )


def reconcile_unblocked(
    host: Host, results: Sequence[Result], caller: Caller = Caller()
) -> list[Result]:
    """Go on from these passes to the jobs that they may have unblocked, and to stalled jobs.

    A sweep or dependent is stalled if it needs a retry, with no cron and no Slurm job to wait for,
    as when a submit limit left no room. Return the results of the further passes.
    """
    further = _spread(host, results, caller)
    passes = (*results, *further)
    # A job that was cancelled in these passes may have held the place that a stalled one needs.
    seen = set() if any(each.cancelled for each in passes) else {each.record.id for each in passes}
    with suppress(OSError):
        if stalled := [host.root.record(each) for each in host.root.stalled() if each not in seen]:
            caller = _caller_for_more_passes(caller, results)
            retried = reconcile(host, _with_members(host, stalled), caller)
            further += retried + _spread(host, retried, caller)
    return further


def _spread(host: Host, results: Sequence[Result], caller: Caller) -> list[Result]:
    """Make passes over sweeps, members and dependents, until no more of them are affected."""
    everything, fresh, over = list(results), list(results), set[str]()
    while fresh:
        for result in [each for each in fresh if each.context and each.context.job.sweep]:
            members, is_over = sync_sweep(result, everything)
            everything += members
            fresh += members
            if is_over:
                over.add(result.record.id)
        seen = {each.record.id for each in everything}
        following = {each for result in fresh for each in _affected_ids(host, result, seen)}
        records = _with_members(host, map(host.root.record, sorted(following)))
        fresh = (
            reconcile(host, records, _caller_for_more_passes(caller, results)) if records else []
        )
        everything += fresh
    waiters = [each for each in everything if _waits(each)]
    # Their follow-up jobs are cancelled last, so that one is left to do all this if we die first.
    for result in () if any(map(_has_failed_or_lacks_follow_up, waiters)) else waiters:
        if result.record.id in over or _is_under_way(result.record):
            apply(result, stop_following_jobs)
    return everything[len(results) :]


def _has_failed_or_lacks_follow_up(result: Result) -> bool:
    """Tell whether a pass has failed, or has left its job with no follow-up job queued yet."""
    state = result.record.state
    is_unfollowed = result.needs_retry and state.follow_ups and not state.is_followed
    return bool(result.error or result.failed_transiently or is_unfollowed)


def _caller_for_more_passes(caller: Caller, results: Sequence[Result]) -> Caller:
    """Return the caller for further passes. With work left, it may not cancel its own job."""
    is_needed = not caller.leaving and any(each.needs_retry for each in results)
    return replace(caller, own=None) if is_needed else caller


def _waits(result: Result) -> bool:
    """Tell whether the job is a sweep or a dependent, and so may have a waiting follow-up job."""
    return result.context is not None and bool(result.context.job.after or result.context.job.sweep)


def _is_under_way(record: Record) -> bool:
    """Tell whether a dependent's wait is over."""
    return not record.job.sweep and bool(record.state.finished or record.state.last_handle)


def _affected_ids(host: Host, result: Result, seen: set[str]) -> Iterator[str]:
    """Yield the ids of the job's sweep and dependents, if they may need a pass because of it."""
    if result.context is None:
        return
    job, state = result.context.job, result.context.state
    if job.member and job.member.sweep not in seen:
        yield job.member.sweep
    try:
        if state.finished or state.last_handle:
            has_moved = state.finished or bool(result.events)
            waiting = _dependents_needing_pass(host, result.record)
            yield from (each for each in waiting if has_moved or each not in seen)
        elif job.sweep:
            yield from _sweeps_after_each(host, result.record)
    except OSError as error:
        result.error = result.error or readable(error)


def _sweeps_after_each(host: Host, sweep: Record) -> set[str]:
    """Find the unfinished sweeps whose members wait for those of this one."""
    ids = filter(JOB_ID.fullmatch, sweep.listing(sweep.paths.dependents))
    records, errors = read_jobs(host.root, ids)
    later = (each for each in records if each.job.after_each == sweep.id)
    return _out_of_reach(errors) | {each.id for each in later if not each.state.finished}


def _out_of_reach(errors: Mapping[str, DunscaithError]) -> set[str]:
    """Return the jobs that only an outage has kept from being read, which a pass then reports."""
    return {each for each, error in errors.items() if not isinstance(error, RecordError)}


def _dependents_needing_pass(host: Host, job: Record) -> set[str]:
    """Find the job's dependents that still need a pass.

    Look through cancelled ones too, since whoever cancelled one may have died before the next.
    """
    found, read, unread = set[str](), set[str](), [job]
    while unread:
        earlier = unread.pop()
        ids = set(filter(JOB_ID.fullmatch, earlier.listing(earlier.paths.dependents))) - read
        read.update(ids)
        records, errors = read_jobs(host.root, sorted(ids))
        found |= _out_of_reach(errors)
        for record in records:
            if record.state.finished:
                unread.append(record)
            elif record.is_waiting or not _needs_no_more_help(record):
                found.add(record.id)
    return found


def _needs_no_more_help(record: Record) -> bool:
    """Tell whether a dependent has been queued, with any follow-up job that is to carry it on."""
    job, state = record.job, record.state
    if job.sweep:
        return not job.after_each and any(each.handle for each in state.waiting_follow_ups)
    has_had_follow_up = any(each.handle for each in state.follow_ups)
    return bool(state.last_handle) and (has_had_follow_up or Duty.RECOVER not in job.duties())


def _with_members(host: Host, records: Iterable[Record]) -> list[Record]:
    """Add each sweep's queued members, so that one look at the queue serves them all."""
    chosen = {record.id: record for record in records}
    for record in list(chosen.values()):
        with suppress(DunscaithError, OSError):  # the pass says what is wrong
            if record.job.sweep:
                chosen = {each.id: each for each in queued_members(host.root, record)} | chosen
    return list(chosen.values())
