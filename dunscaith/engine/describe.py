"""Describe a job for `status`, the API and notifiers. These models' JSON is a public contract."""

from contextlib import suppress
from datetime import datetime

from pydantic import JsonValue

from dunscaith.adapter import Phase, Run
from dunscaith.engine.observing.dependencies import awaited
from dunscaith.errors import RecordError
from dunscaith.policy.decide import CHAINED
from dunscaith.policy.evidence import Actor
from dunscaith.policy.fact import Fact
from dunscaith.policy.training import Slow
from dunscaith.policy.usage import Usage
from dunscaith.records.job import ResolvedJob
from dunscaith.records.record import Record
from dunscaith.records.state import Attempt, JobState
from dunscaith.spec.duration import Duration, span
from dunscaith.spec.size import format_size
from dunscaith.spec.words import Action, Cause, State

NO_CAUSE = "none"


class FirstFailure(Fact):
    node: str
    rank: int
    pod: str = ""
    is_script: bool = False
    log: str
    last_lines: tuple[str, ...] = ()


class RanWith(Fact):
    """The job as one attempt has it. Of its variables there are only the names."""

    command: tuple[str, ...]
    nodes: int
    gpus_per_node: int
    workers_per_node: int
    memory: str | None
    time_limit: Duration
    options: dict[str, JsonValue]
    env: tuple[str, ...]
    # What its owner has changed since the attempt before.
    changes: tuple[str, ...]


class AttemptStatus(Fact):
    SHOWN = ("number", "scheduler_id", "nodes", "cause", "exit_code", "action")

    number: int
    scheduler_id: str | None
    nodes: tuple[str, ...]
    cause: str = NO_CAUSE
    detail: str = ""
    exit_code: int | None = None
    failure: FirstFailure | None = None
    action: Action | None = None
    rule: int | None = None
    # Why the action is not the rule's, or why there is none.
    note: str = ""
    # Set if it did not save when it was asked to stop.
    warning: str = ""
    submitted: datetime | None
    started: datetime | None
    ended: datetime | None
    # From its last step to the job's next, or without steps from its end to the next start.
    downtime_seconds: float | None
    # The steps that it has taken in its last training, and how many of all must be taken again.
    first_step: int | None = None
    last_step: int | None = None
    steps_lost: int | None = None
    usage: Usage | None = None
    directory: str
    ran_with: RanWith | None = None
    # With `preload`: warm or cold, and why it was cold.
    start: str | None = None
    cold_reason: str = ""


class Budget(Fact):
    rule: int
    on: tuple[Cause, ...]
    action: Action
    budget: int
    left: int


class OutputsStatus(Fact):
    directory: str
    url: str | None
    # Whether the bucket has what the last attempt left.
    uploaded: bool
    error: str | None


class Awaited(Fact):
    id: str
    name: str
    state: State
    any_finish: bool


class JobStatus(Fact):
    SHOWN = ("id", "name", "state", "cause", "reason", "step", "counts", "warning")

    id: str
    name: str
    description: str = ""
    state: State
    cause: str
    # Why it is not running, in plain words.
    reason: str = ""
    next: str
    attempts: tuple[AttemptStatus, ...]
    budgets: tuple[Budget, ...]
    created: datetime
    # When the record last changed.
    updated: datetime | None
    key: str | None
    checkpoint: str | None
    expires: datetime | None = None
    outputs: OutputsStatus | None = None
    # For a pending job, if the scheduler has an estimate.
    estimated_start: datetime | None = None
    # For a running job.
    seconds_left: float | None = None
    seconds_since_output: float | None = None
    last_line: str | None = None
    seconds_since_checkpoint: float | None = None
    # For a job whose steps the hooks have seen. The last two are set while it trains.
    step: int | None = None
    total_steps: int | None = None
    saved_step: int | None = None
    seconds_per_step: float | None = None
    phase: str | None = None
    estimated_finish: datetime | None = None
    # Where the hooks have stood aside, and why.
    hooks: tuple[str, ...] = ()
    # A rank that has steadily been slower than the others.
    slow_rank: Slow | None = None
    # What it has used since it was last submitted, and the `--set` flags that would be enough.
    usage: Usage | None = None
    fit: str | None = None
    # Set while some of its GPUs have long been idle.
    idle: str = ""
    # Each faulty node that the job does without, and why.
    left_out: tuple[str, ...] = ()
    # For a job that has failed or escalated: a command that would mend it.
    remedy: str | None = None
    # The job's own directory under its `logDir`.
    log_dir: str | None = None
    # Why this may not be the scheduler's present view.
    warning: str = ""
    waits_for: tuple[Awaited, ...] = ()
    # For a sweep's member.
    sweep: str | None = None
    index: int | None = None
    params: dict[str, str] | None = None
    result: dict[str, JsonValue] | None = None
    result_error: str = ""
    # What has been changed for the next attempt.
    changes: tuple[str, ...] = ()


def describe(record: Record, state: JobState, now: datetime, run: Run | None = None) -> JobStatus:
    """Describe the job as of `state`, which may be earlier than the record's own."""
    job, spent, member = record.next_job, state.spent, record.job.member
    is_waiting = record.is_waiting and state is record.state
    waits_for = _waits_for(record) if is_waiting else ()
    attempts = tuple(
        _attempt(record, attempt, _next_start(state, attempt, now)) for attempt in state.attempts
    )
    return JobStatus(
        id=job.id,
        name=job.name,
        description=job.description,
        state=state.state,
        cause=state.cause or NO_CAUSE,
        reason=_waiting(job, waits_for) if is_waiting else _reason(job, state, run),
        next="it is submitted when its wait is over"
        if is_waiting and not state.hold
        else _next(job, state, now),
        attempts=attempts,
        budgets=tuple(
            Budget(
                rule=i, on=r.on, action=r.action, budget=r.budget, left=max(r.budget - spent[i], 0)
            )
            for i, r in enumerate(job.rules)
            if r.budget is not None
        ),
        created=job.created,
        updated=state.updated_at,
        key=job.key,
        checkpoint=job.checkpoint,
        expires=job.expiry(state.opened_at),
        outputs=_outputs(record, state),
        log_dir=None if job.sweep else job.log_home,
        waits_for=waits_for,
        changes=tuple(each.summary for each in state.updates),
        **(member.model_dump(exclude={"revision"}) if member else {}),
    )


def describe_idle(idle: int, gpus: float, seconds: float) -> str:
    which = "its GPU has" if gpus == 1 else f"all {idle} GPUs have"
    if idle < gpus:
        which = f"{idle} of {gpus:g} GPUs {'has' if idle == 1 else 'have'}"
    return f"{which} been idle for {span(seconds)}"


def _waits_for(record: Record) -> tuple[Awaited, ...]:
    with suppress(RecordError):  # which a pass reports
        return tuple(
            Awaited(id=job.id, name=job.job.name, state=job.state.state, any_finish=need.any_finish)
            for need, job in awaited(record)
        )
    return ()


def _waiting(job: ResolvedJob, others: tuple[Awaited, ...]) -> str:
    if job.member:
        return f"it waits for a slot in sweep {job.member.sweep}"
    terms = (
        f"job {each.id} ({each.name}{', escalated' if each.state is State.ESCALATED else ''}) to "
        + ("finish" if each.any_finish else "succeed")
        for each in others
    )
    return f"it waits for {' and for '.join(terms) or '`dunscaith reconcile`'}"


def _ran_with(job: ResolvedJob, attempt: Attempt) -> RanWith:
    memory = attempt.memory or job.memory
    return RanWith(
        command=job.command,
        nodes=job.nodes,
        gpus_per_node=job.gpus_per_node,
        workers_per_node=job.workers_per_node,
        memory=format_size(memory) if memory else None,
        time_limit=job.time_limit,
        options=job.options,
        env=(*job.env_names, *job.secret_names),
        changes=tuple(each.summary for each in attempt.updates),
    )


def _outputs(record: Record, state: JobState) -> OutputsStatus | None:
    job = record.job
    if not (job.containers and job.containers.outputs):
        return None
    return OutputsStatus(
        directory=str(record.paths.outputs),
        url=job.upload.url if job.upload else None,
        uploaded=state.upload.done and state.unuploaded is None,
        error=state.upload_error,
    )


def _next_start(state: JobState, attempt: Attempt, now: datetime) -> datetime | None:
    """Return when the command next started after this attempt, or now if it has yet to."""
    later = (each.claim.at for each in state.attempts[attempt.number :] if each.claim)
    return next(later, None if state.finished else now)


def _attempt(record: Record, attempt: Attempt, next_start: datetime | None) -> AttemptStatus:
    claim, end, ended = attempt.claim, attempt.end, attempt.ended_at
    downtime = (next_start - ended).total_seconds() if claim and ended and next_start else None
    status = AttemptStatus(
        number=attempt.number,
        scheduler_id=attempt.handle.id if attempt.handle else None,
        nodes=claim.nodes if claim else (),
        submitted=attempt.submitted_at,
        started=claim.at if claim else None,
        ended=ended,
        downtime_seconds=None if downtime is None else round(max(downtime, 0), 1),
        directory=str(record.paths.attempt(attempt.number).directory),
        ran_with=_ran_with(record.job_at(attempt.number), attempt),
    )
    if end is None:
        return status
    failure, logs = end.ending.failure, record.paths.attempt(attempt.number).logs
    succeeded = end.decision.state is State.SUCCEEDED
    update = {
        "cause": end.ending.cause or NO_CAUSE,
        "detail": end.ending.detail,
        "exit_code": failure.exit_code if failure else (0 if succeeded else None),
        "failure": failure
        and FirstFailure(
            node=failure.node,
            rank=failure.rank,
            pod=failure.pod,
            is_script=failure.is_script,
            log=str(logs / failure.log),
        ),
        "action": end.decision.action,
        "rule": end.decision.rule,
        "note": end.decision.note,
    }
    return status.model_copy(update=update)


def _reason(job: ResolvedJob, state: JobState, run: Run | None) -> str:
    """Say why the job is not running, or why it has finished."""
    attempt, submission = state.attempt, state.submission
    if state.finished:
        return state.note or (attempt.end.decision.note if attempt.end else "")
    if attempt.missing_since and attempt.claim and run and run.phase is Phase.RUNNING:
        return "its supervisor does not answer"
    if attempt.missing_since:
        return "its job is over, and the cause is still being looked for"
    if attempt.claim:
        return "the scheduler is ending its job" if run and run.phase is Phase.ENDING else ""
    if hold := state.hold:
        holders = {
            Actor.RULE: "a recovery rule holds it",
            Actor.OWNER: "you hold it",
            Actor.ADMINISTRATOR: "an administrator holds it",
        }
        return holders.get(hold.actor, "it was held outside dunscaith")
    if run and run.phase is Phase.RUNNING:
        return "it has its nodes and is starting"
    if attempt.handle:
        return (run.reason if run else "") or attempt.no_capacity or ""
    if job.is_packed:
        return attempt.no_capacity or "it waits for room in a pack of its sweep"
    if submission and submission.rebuff:
        return f"it is not queued yet: {submission.rebuff.message}"
    return "it is not queued yet" + (f": {attempt.no_capacity}" if attempt.no_capacity else "")


def _next(job: ResolvedJob, state: JobState, now: datetime) -> str:
    """Say what happens to the job next, or what its owner has to do."""
    number, hold, end = state.attempt.number, state.hold, state.attempt.end
    if state.is_kept(now):
        return (
            f"its nodes are kept until {state.kept_until:%F %TZ} for `dunscaith shell {job.id}`; "
            "cancel gives them up"
        )
    if state.attempt.missing_since and not state.finished:
        return f"the cause is named shortly; `dunscaith wait {job.id}` sees to that"
    again = f"scale {job.service} COUNT" if job.service else f"resubmit {job.id}"
    match state.state:
        case State.SUCCEEDED:
            return ""
        case State.FAILED | State.CANCELLED if end and end.decision.note == CHAINED:
            return "nothing; look in the scheduler's queue for the job that the script submitted"
        case State.FAILED | State.CANCELLED:
            return f"nothing, unless you run `dunscaith {again}`"
        case State.ESCALATED:
            return f"it needs you: run `dunscaith {again}`, or cancel it"
        case State.RUNNING:
            return f"attempt {number} keeps running" + ("; the next will be held" if hold else "")
        case State.PENDING:
            return f"attempt {number} starts when it has its nodes"
        case State.HELD:
            if hold and hold.actor is Actor.ADMINISTRATOR:
                return "it waits for an administrator to release it"
            limit = job.hold_limit(hold.rule) if hold else None
            until = f"; it escalates at {hold.since + limit:%F %TZ}" if hold and limit else ""
            return f"it waits for `dunscaith release {job.id}`{until}"
