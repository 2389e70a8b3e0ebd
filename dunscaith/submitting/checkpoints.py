"""Refuses a job whose checkpoint another unfinished job names, unless one comes after the other.

A process that opens a job makes its marker first and then reads the other markers, so of two that
race at least one sees the other. That process voids the other's opening, or else refuses its own
job.
"""

import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from dunscaith.errors import BadInputError, RecordError
from dunscaith.records.checkpoints import named_checkpoints, real_places
from dunscaith.records.events import Turn, Voided
from dunscaith.records.job import ResolvedJob
from dunscaith.records.lookup import read_jobs
from dunscaith.records.record import Record
from dunscaith.records.root import Root
from dunscaith.records.sweep import Blueprint, Sweep

# Seconds for which the newer of two racing jobs waits for the older to be opened.
OLDER_JOB_TIMEOUT = 3.0
POLL_INTERVAL = 0.05


class Use(NamedTuple):
    """The checkpoint of a job or a member, and with `--after-each` that member's counterpart."""

    checkpoint: str | None
    counterpart: int | None = None


def checkpoint_obstacles(root: Root, job: ResolvedJob, uses: Sequence[Use]) -> list[str]:
    """Return the conflict, if any, for a job or a sweep that has no record yet."""
    try:
        check_checkpoints(root, job, uses)
    except BadInputError as error:
        return [str(error)]
    return []


def check_job(
    root: Root, record: Record, is_new: bool = False, resolve_races: bool = False
) -> None:
    """Raise if a job's checkpoint is in use.

    Members are checked through their sweep: all when it is new, and later those that get a turn.
    """
    job = record.job_at(0)
    if not job.member and (is_new or not job.sweep):
        uses = _uses(Sweep(root, record)) if job.sweep else [Use(job.checkpoint)]
        check_checkpoints(root, job, uses, resolve_races)


def reserve(root: Root, record: Record, is_new: bool = False) -> None:
    """Check a job whose marker has been made, and void any opening that races with it."""
    check_job(root, record, is_new, resolve_races=True)


def check_members(sweep: Sweep, turns: Collection[Turn], added: Sequence[Blueprint] = ()) -> None:
    """Raise if the checkpoint of a member that is to get one of these turns is in use.

    `added` are the members that the sweep is about to gain.
    """
    if added:
        _distinct_places(_uses(sweep, added))
    check_checkpoints(sweep.root, _with_pending_needs(sweep), _uses_of(sweep, turns, added))


@contextmanager
def reserving(
    sweep: Sweep, turns: Collection[Turn], added: Sequence[Blueprint] = ()
) -> Iterator[None]:
    """Reserve these turns' checkpoints, while the caller appends the event that adds the turns."""
    root, number = sweep.root, sweep.record.state.version + 1
    uses = _uses_of(sweep, turns, added)
    if not any(each.checkpoint for each in uses):
        yield
        return
    root.mark(sweep.id, number)
    try:
        check_checkpoints(root, _with_pending_needs(sweep), uses, resolve_races=True)
        yield
    finally:
        if sweep.record.state.version >= number:
            root.disk.discard(root.paths.marker(sweep.id, number))


def check_checkpoints(
    root: Root, job: ResolvedJob, uses: Sequence[Use], resolve_races: bool = False
) -> None:
    """Raise if another unfinished job names one of the checkpoints of this job or sweep.

    Nothing is written unless `resolve_races` is set.
    """
    all_places = _distinct_places(uses)
    markers = root.markers() if all_places else {}
    earlier = _ancestors(root, job) if markers else set()
    others_may_have = {
        sweep: all_places - handed_on
        for sweep, handed_on in _handed_on(root, job.after_each, uses).items()
    }
    for job_id, numbers in markers.items():
        if job_id == job.id or job_id in earlier:
            continue
        # A job whose record cannot be read either does not run, or has yet to make this check.
        with suppress(RecordError, FileNotFoundError):
            other = root.record(job_id)
            member = other.job_at(0).member
            places = others_may_have.get(member.sweep if member else job_id, all_places)
            if not _may_clash(job, places, earlier, other, numbers):
                continue
            other.refresh()
            while resolve_races and other.state.version + 1 in numbers:
                _resolve_race(job, other)
            if place := _clash(root, job, places, earlier, other):
                raise BadInputError(
                    f"job {other.id} ({other.job.name}) is unfinished and has the same checkpoint, "
                    f"{place}; cancel it, submit with --after or --after-any {other.id}, or name "
                    "another checkpoint"
                )


def _with_pending_needs(sweep: Sweep) -> ResolvedJob:
    """Return the sweep's job, without its `after` if the sweep is past waiting for those jobs."""
    record = sweep.record
    will_wait = record.is_waiting or record.state.finished
    return record.job if will_wait else record.job.model_copy(update={"after": ()})


def _distinct_places(uses: Sequence[Use]) -> Counter[str]:
    """Return the real paths of the members' checkpoints. Raise if two are the same."""
    places = Counter(real_places(each.checkpoint for each in uses))
    if shared := next((place for place, count in places.items() if count > 1), None):
        raise BadInputError(f"two members would share the checkpoint {shared}; give each its own")
    return places


def _uses(sweep: Sweep, added: Sequence[Blueprint] = ()) -> list[Use]:
    uses = (
        Use(checkpoint, sweep.counterpart(index) if sweep.earlier else None)
        for index, checkpoint in enumerate(named_checkpoints(sweep.record))
    )
    return [*uses, *(Use(each.job.checkpoint, each.counterpart) for each in added)]


def _uses_of(sweep: Sweep, turns: Collection[Turn], added: Sequence[Blueprint] = ()) -> list[Use]:
    uses = _uses(sweep, added)
    return [uses[turn.member] for turn in turns]


def _handed_on(root: Root, sweep_id: str | None, uses: Sequence[Use]) -> dict[str, Counter[str]]:
    """Find, for each earlier sweep, the checkpoints that members share with those they wait for.

    A member waits for its counterpart, and for all that this one still waits for.
    """
    found = dict[str, Counter[str]]()
    named = [each for each in uses if each.checkpoint] if sweep_id else []
    places = real_places(each.checkpoint for each in named)
    awaited = {place: each.counterpart for place, each in zip(places, named, strict=True)}
    while sweep_id and awaited:
        slots = (sweep := Sweep(root, root.record(sweep_id))).refresh()
        if not sweep.record.state.attempts:
            break  # it has been pruned
        theirs, coming = _uses(sweep), {turn.member for turn in sweep.coming_turns(slots)}
        pairs = [(place, at, theirs[at]) for place, at in awaited.items() if at is not None]
        found[sweep_id] = Counter(
            place for place, _, use in pairs if place in real_places([use.checkpoint])
        )
        awaited = {place: use.counterpart for place, at, use in pairs if at in coming}
        sweep_id = sweep.terms.after_each
    return found


def _may_clash(
    job: ResolvedJob, places: Counter[str], earlier: set[str], other: Record, marks: Collection[int]
) -> bool:
    """Tell from `job.json` whether the other job could clash, so that few events are read."""
    theirs = other.job_at(0)
    if theirs.member and (theirs.member.sweep == job.id or theirs.member.sweep in earlier):
        return False
    # Of two submits with one key, the second returns the first job and opens none.
    if job.key is not None and theirs.key == job.key:
        return False
    # A sweep may have gained members, or be about to.
    if theirs.sweep and other.refresh().attempts and other.state.version + 1 in marks:
        return True
    return any(place in places for place in real_places(named_checkpoints(other)))


def _resolve_race(job: ResolvedJob, other: Record) -> None:
    """Wait briefly for an older job to be opened. Void the other job's opening if it is not."""
    version = other.state.version
    for _ in range(int(OLDER_JOB_TIMEOUT / POLL_INTERVAL) if other.id < job.id else 0):
        time.sleep(POLL_INTERVAL)
        if other.refresh().version > version:
            return
    other.append(Voided())


def _clash(
    root: Root, job: ResolvedJob, places: Counter[str], earlier: set[str], other: Record
) -> str | None:
    """Return a checkpoint that the other job could write at the same time."""
    if other.state.is_closed:
        return None
    job_or_sweep = root.record(other.job.member.sweep) if other.job.member else other
    its_ancestors = (
        _ancestors(root, job_or_sweep.job)
        if job_or_sweep.refresh().attempts and job_or_sweep.is_waiting
        else set()
    )
    if job.id in its_ancestors:
        return None
    if other.job.sweep:
        return _clash_in_sweep(Sweep(root, other), job.id, places, earlier)
    if other.is_waiting and job_or_sweep.state.attempts and job_or_sweep.job.after_each:
        return None  # its sweep is checked too, and knows what it waits for
    if job.sweep and its_ancestors:  # the other may wait for the member with its checkpoint
        awaited = (each.job for each in read_jobs(root, its_ancestors)[0])
        own_members = (each for each in awaited if each.member and each.member.sweep == job.id)
        places = places - Counter(real_places(each.checkpoint for each in own_members))
    return next((place for place in real_places([other.job.checkpoint]) if place in places), None)


def _clash_in_sweep(
    sweep: Sweep, job_id: str, places: Counter[str], earlier: set[str]
) -> str | None:
    """Return a checkpoint in `places` that belongs to a member with a slot or waiting for one."""
    slots = sweep.refresh()
    uses, coming = _uses(sweep), sweep.coming_turns(slots)
    handed_on = _handed_on(
        sweep.root, sweep.terms.after_each, [uses[each.member] for each in coming]
    )
    named = [turn for turn in (*slots.taken, *coming) if uses[turn.member].checkpoint]
    theirs = real_places(uses[turn.member].checkpoint for turn in named)
    for turn, place in zip(named, theirs, strict=True):
        if place in places and (turn in slots.taken or place not in handed_on.get(job_id, ())):
            member = sweep.member(turn.member)
            if member is None or len(member.state.attempts) == turn.attempts:
                return place
            if not (member.state.finished or member.id in earlier):
                return place
    return None


def _ancestors(root: Root, job: ResolvedJob) -> set[str]:
    """Find the jobs that this job comes after, and the jobs that those still wait for."""
    found, unread = set[str](), [need.job for need in job.after]
    while unread:
        found.update(unread)
        waiting = (each for each in read_jobs(root, unread)[0] if each.is_waiting)
        unread = [*{need.job for each in waiting for need in each.job.after} - found]
    return found
