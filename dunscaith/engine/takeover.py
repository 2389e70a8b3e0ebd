"""What a pass has to know of a supervisor's successor, which `runtime.takeover` starts."""

from datetime import timedelta

from dunscaith.adapter import Phase
from dunscaith.engine.context import Context
from dunscaith.policy.evidence import Ending, Evidence
from dunscaith.records.events import Author
from dunscaith.records.job import ResolvedJob
from dunscaith.records.state import JobState
from dunscaith.spec.words import Action, Cause

SUCCESSOR = "successor"
# From the end of its heirs' lease, for a successor to start and to record its decision.
LONGEST_TAKEOVER = timedelta(seconds=30)
# A supervisor that is alive has claimed its restart, or given up, well within this time.
LATEST_RESTART = timedelta(minutes=15)


def takeover_wait(job: ResolvedJob) -> timedelta:
    """How long all others leave a lost supervisor's attempt to its heirs."""
    return job.resilience.node_timeout + LONGEST_TAKEOVER


def restarter(state: JobState, attempt: int) -> Author | None:
    """Whoever has decided on the restart that follows an attempt. Nobody else may claim it."""
    end = state.attempts[attempt - 1].end if attempt <= len(state.attempts) else None
    return end.by if end and end.decision.action is Action.RESTART else None


def has_left(context: Context, author: Author) -> bool:
    """Whether this is a successor that is known to have exited, which the scheduler cannot tell."""
    return author.role == SUCCESSOR and context.host.has_died(author)


def is_left_to_heirs(context: Context, evidence: Evidence) -> bool:
    is_lost = evidence.supervisor_lost and context.job.policy.takes_over
    return is_lost and not (context.is_heir or context.caller.has_waited)


def is_restart_abandoned(context: Context) -> bool:
    """For a restart that has not been claimed, in an allocation that runs on."""
    attempt = context.state.attempt
    decider = restarter(context.state, attempt.number - 1)
    if decider is None or decider == context.record.author:
        return False
    return has_left(context, decider) or context.now() - attempt.opened_at > LATEST_RESTART


def is_same_loss(context: Context, ending: Ending, evidence: Evidence) -> bool:
    """Whether the scheduler has ended the job for the first node, after that was taken over."""
    claim, run = context.state.attempt.claim, context.run
    if claim is None or claim.by.role != SUCCESSOR or ending.cause is not Cause.NODE_LOST:
        return False
    runs_on = run is not None and (run.phase, run.restarts) == (Phase.RUNNING, claim.restarts)
    is_named = any(sign.cause is Cause.NODE_LOST and not sign.node for sign in evidence.signs)
    return is_named and not (runs_on or evidence.findings.lost)
