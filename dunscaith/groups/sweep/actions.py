"""Records the owner's actions on a sweep. A pass over the sweep must follow, to carry each out."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from dunscaith.actions import job as job_actions
from dunscaith.engine.host import Host
from dunscaith.engine.reconcile import reconcile
from dunscaith.engine.record_format import append, raise_format
from dunscaith.errors import DunscaithError
from dunscaith.groups.related import reconcile_unblocked
from dunscaith.groups.sweep.change import (
    change_members,
    changed_terms,
    next_revision,
    split_limits,
    write_revision,
)
from dunscaith.groups.sweep.members import (
    abandon_members,
    cancel_dropped,
    fence_slots,
    open_turn,
    reopen_waiting,
)
from dunscaith.groups.sweep.sync import queued_members
from dunscaith.policy.evidence import Actor
from dunscaith.query.sweep import UNFINISHED, recorded_members
from dunscaith.records.events import HoldAsked, MembersAdded, MembersResubmitted, ReleaseAsked, Turn
from dunscaith.records.job import ResolvedJob
from dunscaith.records.lookup import read_jobs
from dunscaith.records.record import Record
from dunscaith.records.secrets import keep_own, kept_secrets, own_secrets, require_secrets, store
from dunscaith.records.sweep import Blueprint, Sweep
from dunscaith.spec.reading.layers import GRID, Override
from dunscaith.spec.words import State
from dunscaith.submitting.checkpoints import check_members, reserving
from dunscaith.submitting.create import check_reopening, reopen
from dunscaith.submitting.enqueue import refuse_if_paused
from dunscaith.submitting.new_members import plan_new_members
from dunscaith.submitting.revise import Change


def cancel(host: Host, sweep: Sweep) -> str | None:
    """Cancel a sweep, and return a warning if its record could not be written.

    In that case no pass would learn of the cancel, so each queued member is cancelled here.
    """
    try:
        return job_actions.cancel(host, sweep.record)
    finally:
        if not host.root.record(sweep.id).refresh().finished:
            for member in () if sweep.terms.packed else queued_members(host.root, sweep.record):
                job_actions.cancel(host, member)
        elif sweep.record.state.outcome is State.FAILED:  # no cancel was recorded for a pass
            reconcile_unblocked(host, reconcile(host, abandon_members(sweep)))


def hold(host: Host, sweep: Sweep) -> None:
    """Hold a sweep, so that no member gets a slot, and hold the members that have one."""
    job_actions.hold(host, sweep.record)
    for member in fence_slots(sweep):
        while not (
            member.state.finished or _has_lasting_hold(member) or member.append(HoldAsked())
        ):
            pass


def release(host: Host, sweep: Sweep) -> None:
    """Release a sweep and its members, including those that a rule holds."""
    job_actions.release(host, sweep.record)
    for member in fence_slots(sweep):
        while (held := member.state.hold) and held.actor is not Actor.ADMINISTRATOR:
            member.append(ReleaseAsked())


def update(host: Host, sweep: Sweep, change: Change, now: bool) -> list[str]:
    """Change an unfinished sweep and all of its members, and return the warnings."""
    if sweep.record.state.finished:
        raise DunscaithError(
            f"sweep {sweep.id} is {sweep.record.state.state}; change it with resubmit"
        )
    return change_members(host, sweep, range(sweep.terms.size), change, now)


def resubmit(host: Host, sweep: Sweep, change: Change, only_failed: bool) -> list[str]:
    """Give each member of a finished sweep another turn, and return the warnings.

    With `only_failed`, take the members that have finished without success, even while others run.
    A change with axes adds the points that the sweep lacks, and reruns none but the failed ones.
    """
    refuse_if_paused(host.root)
    axes = [each for each in change.overrides if each.path[:-1] == GRID]
    change = replace(change, overrides=[each for each in change.overrides if each not in axes])
    if not (only_failed or axes):
        check_reopening(host.root, sweep.record, {})
    cancel_dropped(sweep)
    skipped = (*UNFINISHED, *([State.SUCCEEDED] if only_failed else []))
    recorded = recorded_members(sweep, sweep.refresh()) if only_failed or not axes else []
    turns = [Turn(m.number, m.count_of_attempts) for m in recorded if m.state not in skipped]
    if not (turns or axes):
        raise DunscaithError(f"no member of sweep {sweep.id} has failed")
    kept = _check_turns(host, sweep, turns, change) if turns else {}
    warnings = _add_members(host, sweep, axes, change) if axes else []
    if turns:
        warnings += change_members(host, sweep, {each.member for each in turns}, change)
        _add_turns(host, sweep, turns, {**kept, **change.secrets})
        reopen_waiting(sweep, sweep.refresh())
    return list(dict.fromkeys(warnings))


def _add_members(host: Host, sweep: Sweep, axes: Sequence[Override], change: Change) -> list[str]:
    """Add and run the points that the sweep lacks, in one event. Return the warnings.

    If another command changes the sweep first, the points are worked out again.
    """
    limits, change = split_limits(change)
    while True:
        old, size = sweep.record.next_job, sweep.terms.size
        terms = changed_terms(sweep, limits)
        added, template, warnings = plan_new_members(host, sweep, axes, change)
        if not added:
            return warnings
        turns = [Turn(index, 0) for index in range(size, size + len(added))]
        kept = _check_turns(host, sweep, turns, change, added)
        job = next_revision(sweep, terms.model_copy(update={"size": size + len(added)}), change)
        write_revision(sweep, job.revision, [*map(sweep.blueprint, range(size)), *added], template)
        event = MembersAdded(job=job, turns=tuple(turns))
        while _reopened(host, sweep, {**kept, **change.secrets}).revision == old.revision:
            if not raise_format(host, sweep.record, event):
                continue
            if change.secrets:
                store(sweep.record, job, sweep.record.state.first_attempt, change.secrets)
            with reserving(sweep, turns, added):
                if sweep.record.append(event):
                    return [f"members added: {len(added)}", *warnings, *_left_behind(host, sweep)]


def _left_behind(host: Host, sweep: Sweep) -> list[str]:
    """Warn of each sweep that comes after each member, since it gains none by itself."""
    return [
        f"sweep {each.id} ({each.job.name}) comes after each member; to follow the new ones, "
        "resubmit it with the same --sweep"
        for each in read_jobs(host.root, host.root.dependents(sweep.id))[0]
        if each.job.after_each == sweep.id
    ]


def resubmit_member(
    host: Host, sweep: Sweep, member: Record, index: int, change: Change
) -> list[str]:
    """Reopen a member, which then waits for a slot. The change's secrets go to no other member."""
    refuse_if_paused(host.root)
    if not member.state.finished:
        check_reopening(host.root, member, {})
    kept = _check_turns(host, sweep, [turn := Turn(index, len(member.state.attempts))], change)
    warnings = job_actions.apply_change(host, member, change)
    keep_own(member, turn.attempts + 1, change.secrets)
    _add_turns(host, sweep, [turn], kept)
    open_turn(sweep, turn)
    return warnings


def _has_lasting_hold(member: Record) -> bool:
    """Tell whether a member has a hold other than a rule's, which may have a deadline."""
    return member.state.hold is not None and member.state.hold.actor is not Actor.RULE


def _check_turns(
    host: Host,
    sweep: Sweep,
    turns: Collection[Turn],
    change: Change,
    added: Sequence[Blueprint] = (),
) -> dict[str, str]:
    """Raise unless each of these members can run again. Return the sweep's kept secrets.

    A cancel may be removing secrets at this moment, so each member's own are written again for its
    next opening.
    """
    host.scheduler(sweep.record).confirm()
    if sweep.record.state.finished:
        check_reopening(host.root, sweep.record, {})
    kept = kept_secrets(sweep.record)
    shared = {*kept, *change.secrets}
    for turn in turns:
        member = sweep.member(turn.member) if turn.attempts else None
        own = kept_secrets(member) | own_secrets(member) if member else {}
        require_secrets((member or sweep.record).next_job, {*shared, *own})
        if member and (only_own := {name: own[name] for name in own.keys() - shared}):
            keep_own(member, turn.attempts + 1, only_own)
    check_members(sweep, turns, added)
    return kept


def _add_turns(
    host: Host, sweep: Sweep, turns: Collection[Turn], secrets: Mapping[str, str]
) -> None:
    """Reopen the sweep if it has finished, and record the new turns."""
    while True:
        _reopened(host, sweep, secrets)
        with reserving(sweep, turns):
            if append(host, sweep.record, MembersResubmitted(turns=tuple(turns))):
                return


def _reopened(host: Host, sweep: Sweep, secrets: Mapping[str, str]) -> ResolvedJob:
    """Reopen the sweep if it has finished, and return its job.

    A pass that comes before the next event finds nothing to do and ends the sweep again, so the
    caller repeats this until its turns are recorded.
    """
    record = sweep.record
    record.refresh()
    while record.state.finished:
        reopen(host.root, record, secrets, only_after=len(record.state.attempts))
    # Another process may have reopened the sweep without these secrets.
    if secrets.keys() - kept_secrets(record).keys():
        store(record, record.next_job, record.state.first_attempt, secrets)
    return record.next_job
