"""Refuses a job whose checkpoint another unfinished job names, unless one comes after the other.

Whoever opens a job makes its marker first and then looks at the other markers, so of two that race
at least one sees the other. That one settles it by voiding the other's opening, or else gives way.
"""

import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress

from dunscaith.errors import BadInputError, RecordError
from dunscaith.records.checkpoints import named_checkpoints, real_places
from dunscaith.records.events import Turn, Voided
from dunscaith.records.job import ResolvedJob
from dunscaith.records.lookup import read_jobs
from dunscaith.records.record import Record
from dunscaith.records.root import Root
from dunscaith.records.sweep import Sweep

# Seconds for which the newer of two racing jobs lets the older one be opened.
PRECEDENCE = 3.0
GLANCE = 0.05


def in_use(root: Root, jobs: Sequence[ResolvedJob]) -> list[str]:
    """Return the obstacle to a job, or to the members of a sweep, that has no record yet."""
    try:
        check_checkpoints(root, jobs[0], [job.checkpoint for job in jobs])
    except BadInputError as error:
        return [str(error)]
    return []


def check_job(root: Root, record: Record, is_new: bool = False, settle: bool = False) -> None:
    """Raise if this job cannot be opened. A sweep answers for its members when it gets turns."""
    job = record.job_at(0)
    if not job.member and (is_new or not job.sweep):
        check_checkpoints(root, job, named_checkpoints(record), settle)


def reserve(root: Root, record: Record, is_new: bool = False) -> None:
    """Check a job whose marker has been made, and void any opening that races with it."""
    check_job(root, record, is_new, settle=True)


def check_members(sweep: Sweep, turns: Collection[Turn]) -> None:
    check_checkpoints(sweep.root, _as_it_waits(sweep), _of_turns(sweep, turns))


@contextmanager
def reserving(sweep: Sweep, turns: Collection[Turn]) -> Iterator[None]:
    """Do as `reserve` for the sweep's next event, which is to give it these turns."""
    root, number = sweep.root, sweep.record.state.version + 1
    if not any(checkpoints := _of_turns(sweep, turns)):
        yield
        return
    root.mark(sweep.id, number)
    try:
        check_checkpoints(root, _as_it_waits(sweep), checkpoints, settle=True)
        yield
    finally:
        if sweep.record.state.version >= number:
            root.disk.discard(root.paths.marker(sweep.id, number))


def check_checkpoints(
    root: Root, job: ResolvedJob, checkpoints: Sequence[str | None], settle: bool = False
) -> None:
    """Raise if a job that is unfinished names one of these, which are a job's or a sweep's.

    Nothing is written without `settle`.
    """
    places = Counter(real_places(checkpoints))
    if shared := next((place for place, count in places.items() if count > 1), None):
        raise BadInputError(f"two members would share the checkpoint {shared}; give each its own")
    markers = root.markers() if places else {}
    earlier = _ancestors(root, job) if markers else set()
    for job_id, numbers in markers.items():
        if job_id == job.id or job_id in earlier:
            continue
        # A record that cannot be read does not run, or else has yet to make this check itself.
        with suppress(RecordError, FileNotFoundError):
            other = root.record(job_id)
            if not _may_clash(job, places, earlier, other):
                continue
            other.refresh()
            while settle and other.state.version + 1 in numbers:
                _settle_race(job, other)
            if place := _clash(root, job, places, earlier, other):
                raise BadInputError(
                    f"job {other.id} ({other.job.name}) is unfinished and has the same checkpoint, "
                    f"{place}; cancel it, submit with --after or --after-any {other.id}, or name "
                    "another checkpoint"
                )


def _as_it_waits(sweep: Sweep) -> ResolvedJob:
    """Return the sweep's job, less the jobs that it came after if it is past waiting for them."""
    record = sweep.record
    will_wait = record.is_waiting or record.state.finished
    return record.job if will_wait else record.job.model_copy(update={"after": ()})


def _of_turns(sweep: Sweep, turns: Collection[Turn]) -> list[str | None]:
    checkpoints = named_checkpoints(sweep.record)
    return [checkpoints[turn.member] for turn in turns]


def _may_clash(job: ResolvedJob, places: Counter[str], earlier: set[str], other: Record) -> bool:
    """Rule out most jobs without reading their events."""
    theirs = other.job_at(0)
    if theirs.member and (theirs.member.sweep == job.id or theirs.member.sweep in earlier):
        return False
    # Of two with one key, the second is given the first in its place.
    if job.key is not None and theirs.key == job.key:
        return False
    return any(place in places for place in real_places(named_checkpoints(other)))


def _settle_race(job: ResolvedJob, other: Record) -> None:
    """See that the other job's next event is written: its opening, or one that voids that."""
    version = other.state.version
    for _ in range(int(PRECEDENCE / GLANCE) if other.id < job.id else 0):
        time.sleep(GLANCE)
        if other.refresh().version > version:
            return
    other.append(Voided())


def _clash(
    root: Root, job: ResolvedJob, places: Counter[str], earlier: set[str], other: Record
) -> str | None:
    """Return a checkpoint that the other job could write at the same time."""
    if other.state.is_closed:
        return None
    whole = root.record(other.job.member.sweep) if other.job.member else other
    later = _ancestors(root, whole.job) if whole.refresh().attempts and whole.is_waiting else set()
    if job.id in later:
        return None
    if other.job.sweep:
        return _clash_in_sweep(Sweep(root, other), places, earlier)
    if job.sweep and later:  # it may wait for the very member that has its checkpoint
        awaited = (each.job for each in read_jobs(root, later)[0])
        members_too = (each for each in awaited if each.member and each.member.sweep == job.id)
        places = places - Counter(real_places(each.checkpoint for each in members_too))
    return next((place for place in real_places([other.job.checkpoint]) if place in places), None)


def _clash_in_sweep(sweep: Sweep, places: Counter[str], earlier: set[str]) -> str | None:
    """Do the same for the members that have a slot or wait for one, with a job or without."""
    slots = sweep.refresh()
    turns = [*slots.taken, *sweep.turns(slots.next)]
    named = [each for each in zip(turns, _of_turns(sweep, turns), strict=True) if each[1]]
    for (turn, _), place in zip(named, real_places(each[1] for each in named), strict=True):
        if place in places:
            member = sweep.member(turn.member)
            if member is None or len(member.state.attempts) == turn.attempts:
                return place
            if not (member.state.finished or member.id in earlier):
                return place
    return None


def _ancestors(root: Root, job: ResolvedJob) -> set[str]:
    """Find the jobs that this one comes after, and those that they in turn still wait for."""
    found, unread = set[str](), [need.job for need in job.after]
    while unread:
        found.update(unread)
        waiting = (each for each in read_jobs(root, unread)[0] if each.is_waiting)
        unread = [*{need.job for each in waiting for need in each.job.after} - found]
    return found
