"""Carries a pass on from a job to its sweep or service, and to the jobs that come after it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial

from dunscaith.engine.context import Caller
from dunscaith.engine.host import Host
from dunscaith.engine.observing.dependencies import awaited
from dunscaith.engine.queueing.waiting_follow_up import dismiss
from dunscaith.engine.reconcile import Result, persist, reconcile, take
from dunscaith.engine.retry import BRIEFLY
from dunscaith.errors import DunscaithError, RecordError, SchedulerError, readable
from dunscaith.groups.service.sync import take_down_if_expired
from dunscaith.groups.sweep.sync import queued_members, sync_sweep
from dunscaith.records.lookup import read_jobs
from dunscaith.records.record import Record
from dunscaith.records.root import JOB_ID

# For the root or the scheduler to come back, where the site has no room for a follow-up job.
LONGEST_HAND_OVER = timedelta(minutes=10)


def attend(
    host: Host, record: Record, caller: Caller = Caller(), beside: Iterable[Record] = ()
) -> Result:
    """Make a pass over a job, over all that it waits for, and over all that waits for it."""
    return next(each for each in attend_all(host, record, caller, beside) if each.record is record)


def set_going(host: Host, record: Record, caller: Caller) -> Result:
    """Attend to a job, and try again while a passing trouble leaves nothing queued for it."""
    results = persist(host, partial(attend_all, host, record), caller)
    own = next(each for each in results if each.record is record)
    if not own.error and own.is_worth_repeating and not own.outrun:
        own.error = SchedulerError("the scheduler does not answer, so no follow-up job is queued")
    return own


def attend_all(
    host: Host, record: Record, caller: Caller, beside: Iterable[Record] = ()
) -> list[Result]:
    """Do as `attend` does, and return the result of every pass."""
    unread = [*(each for each in beside if not each.state.finished), record]
    records = {each.id: each for each in unread}
    while unread:
        with suppress(DunscaithError, OSError):  # the pass says what is wrong
            (each := unread.pop()).refresh()
            others = [other for _, other in awaited(each) if other.id not in records]
            records |= {other.id: other for other in others}
            unread += others
    results = reconcile(host, _with_members(host, reversed(records.values())), caller)
    results += carry_on(host, results, caller)
    take_down_if_expired(host, record)
    return results


def hand_over(host: Host, record: Record, caller: Caller = Caller()) -> list[Result]:
    """Start what waits for a job that has just had a pass. Ask nothing if nothing waits."""
    job, root, state = record.job, host.root, record.state
    take_down_if_expired(host, record)
    bar = host.bars.get(job.id)
    has_no_room = caller.on_compute and (job.same_job or (bar is not None and bar.is_count))
    is_unfollowed = has_no_room and not (state.is_closed or state.is_followed)

    def make_passes(caller: Caller) -> list[Result]:
        is_awaited = is_unfollowed or job.is_deferred or root.dependents(job.id) or root.stalled()
        if not is_awaited and root.disk.modified(record.paths.job):  # or the root may be away
            return []
        related = [record, *([root.record(job.member.sweep)] if job.member else [])]
        results = reconcile(host, _with_members(host, related), caller)
        return results + carry_on(host, results, caller)

    is_last = has_no_room and caller.own is not None
    return persist(host, make_passes, caller, LONGEST_HAND_OVER if is_last else BRIEFLY)


def carry_on(host: Host, results: Sequence[Result], caller: Caller = Caller()) -> list[Result]:
    """Follows a pass. Returns the results of the further passes that it made."""
    further = _spread(host, results, caller)
    passes = (*results, *further)
    # A job that was cancelled in these passes may have held the place that a stalled one needs.
    seen = set() if any(each.cancelled for each in passes) else {each.record.id for each in passes}
    with suppress(OSError):
        if stalled := [host.root.record(each) for each in host.root.stalled() if each not in seen]:
            caller = _onward(caller, results)
            retried = reconcile(host, _with_members(host, stalled), caller)
            further += retried + _spread(host, retried, caller)
    return further


def _spread(host: Host, results: Sequence[Result], caller: Caller) -> list[Result]:
    everything, fresh, over = list(results), list(results), set[str]()
    while fresh:
        for result in [each for each in fresh if each.context and each.context.job.sweep]:
            members, is_over = sync_sweep(result, everything)
            everything += members
            fresh += members
            over |= {result.record.id} if is_over else set()
        seen = {each.record.id for each in everything}
        following = {each for result in fresh for each in _following(host, result, seen)}
        records = _with_members(host, map(host.root.record, sorted(following)))
        fresh = reconcile(host, records, _onward(caller, results)) if records else []
        everything += fresh
    waiters = [each for each in everything if _waits(each)]
    # Only now, so that a follow-up is left to do all this if this process dies.
    for result in () if any(map(_is_troubled, waiters)) else waiters:
        if result.record.id in over or _is_under_way(result.record):
            take(result, dismiss)
    return everything[len(results) :]


def _is_troubled(result: Result) -> bool:
    """Tell whether a pass has failed, or found another's try at a follow-up job still open."""
    state = result.record.state
    is_unfollowed = result.unsettled and state.follow_ups and not state.is_followed
    return bool(result.error or result.is_worth_repeating or is_unfollowed)


def _onward(caller: Caller, results: Sequence[Result]) -> Caller:
    """The caller's own job must not be ended to make room for another while it has work left."""
    is_needed = not caller.leaving and any(each.unsettled for each in results)
    return replace(caller, own=None) if is_needed else caller


def _waits(result: Result) -> bool:
    return result.context is not None and bool(result.context.job.after or result.context.job.sweep)


def _is_under_way(record: Record) -> bool:
    return not record.job.sweep and bool(record.state.finished or record.state.last_handle)


def _following(host: Host, result: Result, seen: set[str]) -> Iterator[str]:
    """The jobs that may need a pass because of this one."""
    if result.context is None:
        return
    job, state = result.context.job, result.context.state
    if job.member and job.member.sweep not in seen:
        yield job.member.sweep
    if state.finished or state.last_handle:
        has_moved = state.finished or bool(result.events)
        try:
            waiting = _unfinished(host, result.record)
        except OSError as error:
            result.error = result.error or readable(error)
        else:
            yield from (each for each in waiting if has_moved or each not in seen)


def _unfinished(host: Host, job: Record) -> set[str]:
    """Find its dependents that still wait. Whoever cancelled one may have died before the next."""
    found, read, unread = set[str](), set[str](), [job]
    while unread:
        earlier = unread.pop()
        ids = set(filter(JOB_ID.fullmatch, earlier.listing(earlier.paths.dependents))) - read
        read.update(ids)
        records, errors = read_jobs(host.root, sorted(ids))
        # A pass reports those that only an outage has kept from being read.
        found |= {each for each, error in errors.items() if not isinstance(error, RecordError)}
        for record in records:
            if record.state.finished:
                unread.append(record)
            elif record.is_waiting or not _runs_itself(record):
                found.add(record.id)
    return found


def _runs_itself(record: Record) -> bool:
    """Tell whether a dependent has been queued, with any follow-up job that is to carry it on."""
    job, state = record.job, record.state
    if job.sweep:
        return any(each.handle for each in state.waiting_follow_ups)
    has_had_follow_up = any(each.handle for each in state.follow_ups)
    return bool(state.last_handle) and (has_had_follow_up or not job.policy.wants_follow_up)


def _with_members(host: Host, records: Iterable[Record]) -> list[Record]:
    """So that one look at the queue serves a sweep and all that it has there."""
    chosen = {record.id: record for record in records}
    for record in list(chosen.values()):
        with suppress(DunscaithError, OSError):  # the pass says what is wrong
            if record.job.sweep:
                chosen = {each.id: each for each in queued_members(host.root, record)} | chosen
    return list(chosen.values())
