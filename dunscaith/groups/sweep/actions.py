"""The owner's word to a sweep. A pass over it must follow each, to carry it out."""

from collections.abc import Collection
from dataclasses import replace

from dunscaith.control import actions
from dunscaith.engine.format import append
from dunscaith.engine.host import Host
from dunscaith.errors import BadInputError, DunscaithError
from dunscaith.groups.sweep.change import change_members
from dunscaith.groups.sweep.members import settle_slots, take_turn
from dunscaith.groups.sweep.tend import queued_members
from dunscaith.policy.evidence import Actor
from dunscaith.query.sweep import UNFINISHED, recorded_members
from dunscaith.records.events import HoldAsked, MembersResubmitted, ReleaseAsked, Turn
from dunscaith.records.record import Record
from dunscaith.records.secrets import secret_names, store
from dunscaith.records.sweep import Sweep
from dunscaith.spec.words import State
from dunscaith.submitting.create import check_reopening, reopen
from dunscaith.submitting.enqueue import refuse_if_paused
from dunscaith.submitting.revise import Change


def cancel(host: Host, sweep: Sweep) -> str | None:
    """While the root cannot be written no pass can reach the members, so each is stopped here."""
    try:
        return actions.cancel(host, sweep.record)
    finally:
        if not host.root.record(sweep.id).refresh().finished:
            for member in queued_members(host.root, sweep.record):
                actions.cancel(host, member)


def hold(host: Host, sweep: Sweep) -> None:
    actions.hold(host, sweep.record)
    for member in settle_slots(sweep):
        while not (member.state.finished or _is_held(member) or member.append(HoldAsked())):
            pass


def release(host: Host, sweep: Sweep) -> None:
    """Also the members that a rule holds."""
    actions.release(host, sweep.record)
    for member in settle_slots(sweep):
        while (held := member.state.hold) and held.actor is not Actor.ADMINISTRATOR:
            member.append(ReleaseAsked())


def update(host: Host, sweep: Sweep, change: Change, now: bool) -> list[str]:
    if sweep.record.state.finished:
        raise DunscaithError(
            f"sweep {sweep.id} is {sweep.record.state.state}; change it with resubmit"
        )
    return change_members(host, sweep, range(sweep.terms.size), change, now)


def resubmit(host: Host, sweep: Sweep, change: Change, only_failed: bool) -> list[str]:
    """With `only_failed`, those that have finished and not succeeded, even while others run."""
    refuse_if_paused(host.root)
    if not only_failed:
        check_reopening(host.root, sweep.record, change.secrets)
    passed_over = (*UNFINISHED, *([State.SUCCEEDED] if only_failed else []))
    members = [m for m in recorded_members(sweep, sweep.refresh()) if m.state not in passed_over]
    if not members:
        raise DunscaithError(f"no member of sweep {sweep.id} has failed")
    turns = [Turn(each.number, each.count_of_attempts) for each in members]
    _check_sweep(host, sweep, change)
    warnings = change_members(host, sweep, {each.member for each in turns}, change)
    _add_turns(host, sweep, turns, change)
    return warnings


def resubmit_member(
    host: Host, sweep: Sweep, member: Record, index: int, change: Change
) -> list[str]:
    """It is reopened at once, and then waits for a slot."""
    refuse_if_paused(host.root)
    if new := sorted(change.secrets.keys() - secret_names(sweep.record.next_job)):
        raise BadInputError(
            f"members share their secrets; give {', '.join(new)} to sweep {sweep.id}"
        )
    if not member.state.finished:
        check_reopening(host.root, member, {})
    _check_sweep(host, sweep, change)
    warnings = actions.alter(host, member, replace(change, secrets={}))
    if change.secrets and not sweep.record.state.finished:
        store(sweep.record, sweep.record.next_job, sweep.record.state.first_attempt, change.secrets)
    _add_turns(host, sweep, [turn := Turn(index, len(member.state.attempts))], change)
    take_turn(sweep, turn)
    return warnings


def _is_held(member: Record) -> bool:
    return member.state.hold is not None and member.state.hold.actor is not Actor.RULE


def _check_sweep(host: Host, sweep: Sweep, change: Change) -> None:
    host.scheduler(sweep.record).confirm()
    if sweep.record.state.finished:
        check_reopening(host.root, sweep.record, change.secrets)


def _add_turns(host: Host, sweep: Sweep, turns: Collection[Turn], change: Change) -> None:
    """A pass that comes between the two events finds nothing to do, and ends the sweep again."""
    record = sweep.record
    while True:
        if record.refresh().finished:
            reopen(host.root, record, change.secrets, only_after=len(record.state.attempts))
        if not record.state.finished and append(
            host, record, MembersResubmitted(turns=tuple(turns))
        ):
            return
