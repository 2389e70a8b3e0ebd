"""Builds the status of a sweep and its members. The JSON of these models is a public contract."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pydantic import JsonValue

from dunscaith.engine.describe import NO_CAUSE, JobStatus
from dunscaith.engine.host import Host
from dunscaith.errors import RecordError
from dunscaith.policy.evidence import Actor
from dunscaith.policy.fact import Fact
from dunscaith.policy.usage import total
from dunscaith.query.failures import FailureGroup, group_failures, read_failure
from dunscaith.query.packs import PackStatus, queued_packs
from dunscaith.query.status import present
from dunscaith.query.usage import fit, idle_now
from dunscaith.records.events import SweepEnded
from dunscaith.records.job import SweepTerms
from dunscaith.records.lookup import read_jobs
from dunscaith.records.record import Record
from dunscaith.records.result import JobResult, read_result
from dunscaith.records.state import JobState
from dunscaith.records.summary import DAMAGED, Summary, read_summary, summarise
from dunscaith.records.sweep import Slots, Sweep
from dunscaith.records.usage import read_usage
from dunscaith.spec.words import Cause, State

UNFINISHED = (State.PENDING, State.RUNNING, State.HELD)
FAILED = (State.FAILED, State.ESCALATED)


class Standing(NamedTuple):
    """The state of one member of a sweep. `id` is None until the member has had a slot."""

    number: int
    id: str | None
    state: str
    cause: str = NO_CAUSE
    # The number of attempts so far, and the attempts that the member's result can come from.
    count_of_attempts: int = 0
    attempts: range = range(0)
    # The number of its events, if its record shows that it has finished.
    version: int = 0


class MemberStatus(Fact):
    id: str | None
    index: int
    params: dict[str, str]
    state: str
    cause: str
    result: dict[str, JsonValue] | None
    result_error: str


class SweepStatus(JobStatus):
    """The status of a sweep, which has no attempts or budgets of its own."""

    max_running: int
    max_failed: int | None
    after_each: str | None
    packed: bool
    packs: tuple[PackStatus, ...]
    counts: dict[str, int]
    failures: tuple[FailureGroup, ...]
    jobs: tuple[MemberStatus, ...]


def sweep_in_full(host: Host, record: Record) -> SweepStatus:
    sweep = Sweep(host.root, record)
    status, members = present_sweep(host, sweep)
    jobs = tuple(_in_full(sweep, each) for each in members)
    failures = (
        read_failure(host.root.record(each.id), each.version, each.number, each.cause)
        for each in members
        if each.id and each.state in FAILED
    )
    have_run = {
        each.index: each.params for each in jobs if each.state in (*FAILED, State.SUCCEEDED)
    }
    return SweepStatus(
        **dict(status) | _usage(sweep, members),
        max_running=sweep.terms.max_running,
        max_failed=sweep.terms.max_failed,
        after_each=sweep.terms.after_each,
        packed=sweep.terms.packed,
        packs=tuple(queued_packs(host, record)),
        counts=count(members),
        failures=group_failures(failures, have_run),
        jobs=jobs,
    )


def present_sweep(host: Host, sweep: Sweep) -> tuple[JobStatus, list[Standing]]:
    """Return the status of a sweep and its members, with one query of the queue.

    As with `present`, the sweep's record must not be written to afterwards.
    """
    slots = sweep.refresh()
    members = recorded_members(sweep, slots)
    live = {m.id: m.number for m in members if m.id and m.attempts and m.state in UNFINISHED}
    records = read_jobs(host.root, live)[0]
    status, *others = present(host, [sweep.record, *records])
    for each in others:
        at = live[each.id]
        members[at] = members[at]._replace(state=each.state, cause=each.cause)
    warning = next(filter(None, (each.warning for each in (status, *others))), "")
    update = {"attempts": (), "budgets": (), "changes": (), "outputs": None, "warning": warning}
    update["idle"] = _idle_members(records)
    return status.model_copy(update=update | _progress(sweep, status, members, slots)), members


def recorded_members(sweep: Sweep, slots: Slots) -> list[Standing]:
    """Return each member's state from the records alone, without asking the scheduler."""
    return [*map(Roster(sweep, slots).standing, range(sweep.terms.size))]


class Roster:
    """Reads the members of a sweep one by one, as of these slots."""

    def __init__(self, sweep: Sweep, slots: Slots) -> None:
        state = sweep.record.state
        self._sweep, self._taken, self._asked = sweep, slots.taken, set(state.turns)
        self._coming = {*slots.taken, *sweep.coming_turns(slots)}
        self._waiting = State.HELD if state.hold else State.PENDING
        # No member past this one has had its first turn.
        self._begun = sweep.terms.size if state.turns else slots.next

    def standing(self, index: int) -> Standing:
        job_id = self._sweep.member_id(index) if index < self._begun else None
        try:
            summary = _summary(self._sweep, job_id) if job_id else None
        except RecordError:
            return Standing(index, job_id, DAMAGED)
        had = summary.attempts if summary else 0
        turn, opening = (index, had), (index, summary.first_attempt - 1 if summary else 0)
        # A resubmitted member is reopened at once, and then waits for its slot.
        if summary and summary.state in UNFINISHED and opening in self._asked:
            is_waiting = summary.state == State.PENDING and opening not in self._taken
            turn = opening if is_waiting or opening not in self._coming else turn
        if summary and turn not in self._asked:
            attempts, cause = range(summary.first_attempt, had + 1), summary.cause or NO_CAUSE
            version = 0 if summary.state in UNFINISHED else summary.version
            return Standing(index, job_id, summary.state, cause, had, attempts, version)
        member = Standing(index, job_id if summary else None, self._waiting, count_of_attempts=had)
        if turn not in self._coming:  # its turn was dropped, however an earlier turn ended
            return member._replace(state=State.CANCELLED, cause=Cause.CANCELLED)
        return member


def count(members: Iterable[Standing]) -> dict[str, int]:
    """Count the members in each state."""
    counts = Counter(each.state for each in members)
    return {str(state): counts[state] for state in (*State, DAMAGED) if counts[state]}


def is_by_administrator(state: JobState) -> bool:
    """Tell whether a job was ended by an administrator, or cancelled by someone who may be one."""
    if not (state.finished and (end := state.attempt.end)):
        return False
    is_anonymous = end.ending.cause is Cause.CANCELLED and end.ending.inferred
    return is_anonymous or end.ending.actor is Actor.ADMINISTRATOR


def conclude(sweep: Sweep, members: Sequence[Standing], slots: Slots) -> SweepEnded:
    """Decide how a sweep ends, once none of its members is left to run."""
    ids = (each.id for each in members if each.id and each.cause in (Cause.CANCELLED, Cause.HELD))
    for record in read_jobs(sweep.root, ids)[0]:
        if is_by_administrator(record.state) and (end := record.state.attempt.end):
            reason = f"no member was started after {record.job.name} ended: {end.ending.detail}"
            return SweepEnded(state=State.ESCALATED, cause=end.ending.cause, reason=reason)
    return verdict(members, sweep.terms, slots)


def verdict(members: Sequence[Standing], terms: SweepTerms, slots: Slots) -> SweepEnded:
    """Decide from its members' states whether a sweep has succeeded or failed."""
    others = [each for each in members if each.state != State.SUCCEEDED]
    if not others:
        return SweepEnded(state=State.SUCCEEDED, reason="every member succeeded")
    reason = f"{len(others)} of {len(members)} members did not succeed"
    if slots.is_given_up(terms):
        reason += f"; none was started once more than maxFailed, {terms.max_failed}, had failed"
    elif terms.after_each and any(each.state == State.CANCELLED for each in others):
        reason += f"; none runs whose counterpart in sweep {terms.after_each} did not succeed"
    causes = sorted((m.cause for m in others if m.cause != NO_CAUSE), key=Cause.CANCELLED.__eq__)
    return SweepEnded(state=State.FAILED, cause=Cause(causes[0]) if causes else None, reason=reason)


def _summary(sweep: Sweep, job_id: str) -> Summary | None:
    if summary := read_summary(f"{sweep.root.paths.jobs}/{job_id}"):
        return summary
    record = sweep.root.record(job_id)
    return summarise(record.job, record.state) if record.refresh().attempts else None


def _progress(
    sweep: Sweep, status: JobStatus, members: Sequence[Standing], slots: Slots
) -> dict[str, object]:
    """Return the fields of a sweep's status that depend on its members."""
    states, record = {each.state for each in members}, sweep.record
    if status.state in (State.FAILED, State.CANCELLED):
        then = f"nothing, unless you run `dunscaith resubmit {sweep.id} --failed`"
        if sweep.terms.after_each and State.CANCELLED in states:
            then += ", after resubmitting any counterpart that did not succeed"
        return {"next": then}
    if status.state is State.ESCALATED:
        return {"next": f"it needs you: run `dunscaith resubmit {sweep.id} --failed`, or cancel it"}
    if status.state.finished or record.is_waiting:
        return {}
    if State.RUNNING not in states and record.state.hold:
        return {"next": f"it waits for `dunscaith release {sweep.id}`"}
    has_begun = bool(states - {State.PENDING, State.HELD})
    if pause := sweep.root.pause_file():
        then = f"no member is started while {pause} exists"
    elif record.state.hold or slots.is_given_up(sweep.terms):
        then = "the members that have started run on, and no other starts"
    elif sweep.id in sweep.root.stalled():
        then = "`dunscaith reconcile` submits its members, once the site has room for them"
    elif earlier := sweep.terms.after_each:
        then = (
            f"each member runs once its counterpart in sweep {earlier} has succeeded, at most "
            f"{sweep.terms.max_running} at a time"
        )
    else:
        where = " in packs" if sweep.terms.packed else ""
        then = f"its members run{where}, at most {sweep.terms.max_running} at a time"
    return {"state": State.RUNNING if has_begun else State.PENDING, "reason": "", "next": then}


def _usage(sweep: Sweep, members: Sequence[Standing]) -> dict[str, object]:
    """Return the fields of a sweep's status that tell what its members have used."""
    disk, runs = sweep.root.disk, []
    for each in members:
        numbers = range(1, each.count_of_attempts + 1)
        paths = sweep.root.paths.job(each.id or "")
        runs.append([read_usage(disk, paths.attempt(n)) for n in numbers])
    is_whole = all(each.state == State.SUCCEEDED for each in members)
    return {
        "usage": total([usage for run in runs for usage in run if usage]),
        "fit": fit(sweep.record.next_job, runs) if is_whole else None,
    }


def _idle_members(records: Iterable[Record]) -> str:
    idle = [(each.job.name, text) for each in records if (text := idle_now(each))]
    more = f"; so have those of {len(idle) - 1} more members" if idle[1:] else ""
    return f"{idle[0][0]}: {idle[0][1]}{more}" if idle else ""


def _in_full(sweep: Sweep, member: Standing) -> MemberStatus:
    result = JobResult()
    if member.id:
        paths, has_file = sweep.root.paths.job(member.id), sweep.record.next_job.launch.result_file
        result = read_result(sweep.root.disk, paths, member.attempts, bool(has_file))
    return MemberStatus(
        id=member.id,
        index=member.number,
        params=sweep.params(member.number),
        state=member.state,
        cause=member.cause,
        result=result.values,
        result_error=result.error,
    )
