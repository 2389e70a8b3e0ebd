"""Decide when a job that waits outside the queue may be submitted.

It waits for the jobs named by `--after`, or for a slot in its sweep. The scheduler's own
dependencies cannot do this, because a job that is resubmitted gets a new id.
"""

from collections.abc import Iterator
from datetime import timedelta
from functools import lru_cache

from dunscaith.adapter import Phase, Run
from dunscaith.engine.context import Context
from dunscaith.engine.queue_view import ask_scheduler
from dunscaith.policy.after import Verdict, judge
from dunscaith.records.checkpoints import named_checkpoints, real_places
from dunscaith.records.events import Cancelled, Cleared, Handle, Turn
from dunscaith.records.job import Need
from dunscaith.records.lookup import read_jobs
from dunscaith.records.numbered import read_last
from dunscaith.records.record import Record
from dunscaith.records.root import Root
from dunscaith.records.sweep import Slots, Sweep, sweep_of
from dunscaith.spec.words import State

# After this long, the id of a job that has ended may be another's.
LONGEST_ENDING = timedelta(hours=1)


def end_of_wait(context: Context) -> Cleared | Cancelled | None:
    """Return `Cleared` if the job may be submitted, `Cancelled` if it never may, or else None."""
    record = context.record
    if member := context.job.member:
        return slot_verdict(_sweep(context.host.root, member.sweep), record)
    verdicts = list(_verdicts(record))
    for _, other, verdict in verdicts:
        if verdict is Verdict.NEVER:
            return Cancelled(reason=f"it was to come after {_fate(other)}")
    if any(verdict is not Verdict.MET for _, _, verdict in verdicts):
        return None
    # The caller's own run is left to `run_still_saving`, since it may be the last that can submit.
    if any(run.handle != context.caller.own for run in _cleaning_up(context, record)):
        context.retry("an earlier job is still cleaning up its nodes")
        return None
    return Cleared()


def slot_verdict(sweep: Sweep, member: Record) -> Cleared | Cancelled | None:
    """Return `Cleared` if a resubmitted member has a slot, `Cancelled` if it will get none."""
    slots, state = sweep.refresh(), sweep.record.state
    if state.finished:
        return Cancelled(reason=f"its sweep is {state.state}")
    turn = member.job.member and Turn(member.job.member.index, member.state.first_attempt - 1)
    if turn in slots.taken:
        return Cleared()
    if turn in sweep.waiting_turns(slots):
        return None
    if sweep.earlier and not slots.is_given_up(sweep.terms):
        return Cancelled(reason=f"its counterpart in sweep {sweep.earlier.id} did not succeed")
    return Cancelled(reason="its sweep starts no more members")


def awaited(record: Record) -> list[tuple[Need, Record]]:
    """Return the jobs that this one still waits for."""
    verdicts = _verdicts(record) if record.is_waiting else ()
    return [(need, other) for need, other, verdict in verdicts if verdict is Verdict.NOT_YET]


def run_still_saving(context: Context) -> Handle | None:
    """Return the Slurm job of a finished earlier job that is still saving or cleaning up.

    The caller submits its own job with a dependency on it.
    """
    record = context.record
    if context.job.member and (sweep := sweep_of(context.host.root, record)):
        record = sweep.record
    if len(context.state.since_opening) == 1 and (runs := _cleaning_up(context, record)):
        return runs[0].handle
    for _, other, _ in _verdicts(record):
        last = other.state.attempts[-1] if other.state.attempts else None
        if last and last.end and last.end.run_alive and not last.end.tasks_dead:
            is_recent = context.now() - last.end.at < LONGEST_ENDING
            if is_recent and context.job.shares_cluster(other.job):
                return last.handle
    return None


def time_members_may_save(context: Context) -> timedelta:
    """If this job comes after a cancelled sweep, return how long its members may still save."""
    waits = [timedelta()]
    for _, other, _ in _verdicts(context.record):
        number = _slots_after_cancel(other).number
        if number and (cancelled := other.disk.modified(other.paths.slots / str(number))):
            waits.append(cancelled + timedelta(seconds=other.job.kill_wait) - context.now())
    return max(waits)


@lru_cache(maxsize=16)
def _sweep(root: Root, sweep_id: str) -> Sweep:
    """Keep a sweep's record between its members, of which one pass can meet thousands."""
    return Sweep(root, root.record(sweep_id))


def _cleaning_up(context: Context, record: Record) -> list[Run]:
    """Find the runs that have yet to end their cleanUpNode, of the jobs that this one follows."""
    others = [other for _, other, _ in _verdicts(record)]
    sweep, member = Sweep(context.host.root, record), context.job.member
    if member and record.job.sweep and sweep.earlier:
        others += filter(None, [sweep.earlier.member(sweep.counterpart(member.index))])
    earlier = {
        other.id: other
        for other in others
        if other.state.finished and other.job.launch.clean_up_node
        if context.job.shares_cluster(other.job)
    }
    views = ask_scheduler(context.host, [*earlier.values()])
    if error := next((view.error for view in views.values() if view.error), None):
        raise error
    runs = []
    queued = views if any(each.job.sweep for each in earlier.values()) else earlier
    for other in read_jobs(context.host.root, queued)[0]:
        if other.id in earlier or (other.job.member and other.job.member.sweep in earlier):
            claimed = {each.token for each in other.state.attempts if each.claim}
            own = (run for run in views[other.id].runs if run.token in claimed)
            # In a pack that goes on, the clean-up comes before the attempt's end.
            runs += [run for run in own if run.phase is Phase.ENDING or not other.job.is_packed]
    return [run for run in runs if run.phase in (Phase.RUNNING, Phase.ENDING)]


def _slots_after_cancel(other: Record) -> Slots:
    """Return the slots of a cancelled sweep, whose members may still hold them. Otherwise none."""
    is_cancelled = other.state.outcome is State.CANCELLED and other.job.sweep
    return (read_last(other.disk, other.paths.slots, Slots) if is_cancelled else None) or Slots()


def _verdicts(record: Record) -> Iterator[tuple[Need, Record, Verdict]]:
    """Yield each job that this one comes after, with whether it lets this one start."""
    for need, other in _needs(record):
        if other.state.attempts:
            verdict = judge(other.state.state, need.any_finish)
            is_early = verdict is Verdict.MET and _slots_after_cancel(other).taken
            yield need, other, Verdict.NOT_YET if is_early else verdict
        else:  # it has been pruned, and counts as it did when this job last ran
            yield need, other, Verdict.MET if record.state.cleared else Verdict.NEVER


def _needs(record: Record) -> Iterator[tuple[Need, Record]]:
    """Yield the jobs that this one comes after, and any before them that has its checkpoint.

    The second kind matters when a job in the middle of a chain is cancelled while it waits.
    """
    seen, skipped = {need.job for need in record.job.after}, list[Record]()
    for need in record.job.after:
        (other := record.sibling(need.job)).refresh()
        yield need, other
        skipped += [other] if other.state.finished and _has_not_started(other) else []
    places = {*real_places(named_checkpoints(record))} if skipped else set()
    for between in skipped if places else ():
        for job_id in {need.job for need in between.job.after} - seen:
            seen.add(job_id)
            if (other := record.sibling(job_id)).refresh().attempts:
                if places.intersection(real_places(named_checkpoints(other))):
                    yield Need(job=job_id, any_finish=True), other
                skipped += [other] if _has_not_started(other) else []


def _has_not_started(record: Record) -> bool:
    return bool(record.job.after) and record.state.cleared != record.state.first_attempt


def _fate(other: Record) -> str:
    """Say how an earlier job ended, for the message of a job that will never start."""
    if not other.state.attempts:
        return f"job {other.id}, whose record has been deleted"
    cause = other.state.cause
    fate = "failed" if other.state.state is State.FAILED else "was cancelled"
    why = f" ({cause})" if cause and other.state.state is State.FAILED else ""
    return f"job {other.id} ({other.job.name}), which {fate}{why}"
