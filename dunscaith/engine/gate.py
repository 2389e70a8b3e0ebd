"""Keeps a job outside the queue while it waits for other jobs, or for a slot in its sweep."""

from collections.abc import Iterator
from datetime import timedelta

from dunscaith.engine.context import Context
from dunscaith.policy.after import Verdict, judge
from dunscaith.records.chain import last_link
from dunscaith.records.events import Cancelled, Cleared, Handle, Turn
from dunscaith.records.job import Need
from dunscaith.records.record import Record
from dunscaith.records.sweep import Slots, sweep_of
from dunscaith.spec.words import State

# After this long, the id of a job that has ended may be another's.
LONGEST_ENDING = timedelta(hours=1)


def pass_gate(context: Context) -> Cleared | Cancelled | None:
    record, member = context.record, context.job.member
    if member and (sweep := sweep_of(context.host.root, record)):
        slots = sweep.refresh()
        if sweep.record.state.finished:
            return Cancelled(reason=f"its sweep is {sweep.record.state.state}")
        turn = Turn(member.index, context.state.first_attempt - 1)
        return Cleared() if turn in slots.taken else None
    verdicts = list(_verdicts(record))
    for _, other, verdict in verdicts:
        if verdict is Verdict.NEVER:
            return Cancelled(reason=f"it was to come after {_fate(other)}")
    return Cleared() if all(verdict is Verdict.MET for _, _, verdict in verdicts) else None


def awaited(record: Record) -> list[tuple[Need, Record]]:
    """The jobs that it still waits for."""
    verdicts = _verdicts(record) if record.is_waiting else ()
    return [(need, other) for need, other, verdict in verdicts if verdict is Verdict.NOT_YET]


def still_saving(context: Context) -> Handle | None:
    """The run of a job that it comes after, whose end was recorded before its tasks were dead."""
    for _, other, _ in _verdicts(context.record):
        last = other.state.attempts[-1] if other.state.attempts else None
        if last and last.end and last.end.run_alive and not last.end.tasks_dead:
            is_recent = context.now() - last.end.at < LONGEST_ENDING
            if is_recent and context.job.shares_cluster(other.job):
                return last.handle
    return None


def members_ending(context: Context) -> timedelta:
    """How long the members of a cancelled sweep that it comes after may still be saving."""
    waits = [timedelta()]
    for _, other, _ in _verdicts(context.record):
        number = _slots_after_cancel(other).number
        if number and (cancelled := other.disk.modified(other.paths.slots / str(number))):
            waits.append(cancelled + timedelta(seconds=other.job.kill_wait) - context.now())
    return max(waits)


def _slots_after_cancel(other: Record) -> Slots:
    """A sweep is cancelled first, and then its members."""
    is_cancelled = other.state.outcome is State.CANCELLED and other.job.sweep
    return (last_link(other.disk, other.paths.slots, Slots) if is_cancelled else None) or Slots()


def _verdicts(record: Record) -> Iterator[tuple[Need, Record, Verdict]]:
    for need in record.job.after:
        other = record.sibling(need.job)
        if other.refresh().attempts:
            verdict = judge(other.state.state, need.any_finish)
            is_early = verdict is Verdict.MET and _slots_after_cancel(other).taken
            yield need, other, Verdict.NOT_YET if is_early else verdict
        else:  # it has been pruned, and counts as it did when this job last ran
            yield need, other, Verdict.MET if record.state.cleared else Verdict.NEVER


def _fate(other: Record) -> str:
    if not other.state.attempts:
        return f"job {other.id}, whose record has been deleted"
    cause = other.state.cause
    fate = "failed" if other.state.state is State.FAILED else "was cancelled"
    why = f" ({cause})" if cause and other.state.state is State.FAILED else ""
    return f"job {other.id} ({other.job.name}), which {fate}{why}"
