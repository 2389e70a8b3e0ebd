"""Find out, in a pass, whether a successor is replacing a lost supervisor or has done so.

In a job with spare nodes, some shims are heirs: if they lose the supervisor, they start a successor
in the same allocation. `supervisor.takeover` is that side. Every other process has to hold back.
"""

from contextlib import suppress
from datetime import timedelta

from dunscaith.adapter import SENTINELS_STEP, SUCCESSORS_STEP, Phase, Run
from dunscaith.engine.context import Context
from dunscaith.errors import SchedulerError
from dunscaith.policy.evidence import Ending, Evidence, Sign
from dunscaith.records.events import Author
from dunscaith.records.job import ResolvedJob
from dunscaith.records.state import JobState
from dunscaith.spec.words import Action, Cause

SUCCESSOR = "successor"
# The role of a pack's process on a node other than its first, which is a step too.
PACK_NODE = "pack-node"
# A successor starts and records its decision within this time of the end of its heir's lease.
LONGEST_TAKEOVER = timedelta(seconds=30)
# A supervisor that is alive has claimed its restart, or given up, well within this time.
LATEST_RESTART = timedelta(minutes=15)


def takeover_wait(job: ResolvedJob) -> timedelta:
    """Return how long all other processes leave a lost supervisor's attempt to its heirs."""
    return job.resilience.node_timeout + LONGEST_TAKEOVER


def restarter(state: JobState, attempt: int) -> Author | None:
    """Return the process that decided to restart after an attempt. No other may claim that."""
    end = state.attempts[attempt - 1].end if attempt <= len(state.attempts) else None
    return end.by if end and end.decision.action is Action.RESTART else None


def has_left(context: Context, author: Author) -> bool:
    """Tell whether an event's writer is a successor on this host that has exited.

    Unlike the first supervisor's, a successor's exit does not end the scheduler's job.
    """
    return author.role == SUCCESSOR and context.host.has_died(author)


def has_successor_left(context: Context) -> bool:
    """Tell whether a successor has claimed the running attempt, and has exited since.

    One that dies before its tasks start, or after they end, has no shim to miss it. Other hosts
    can then tell only by the end of its step.
    """
    claim = context.state.attempt.claim
    if claim is None or claim.by.role != SUCCESSOR or claim.by == context.record.author:
        return False
    if has_left(context, claim.by):
        return True
    if context.steps is None:
        context.steps = {}
        with suppress(SchedulerError):
            context.steps = context.scheduler.steps(claim.handle)
    nodes = context.steps.get(SUCCESSORS_STEP, ())
    # A site's srun may rename steps, and then the sentinels' is not found either.
    return SENTINELS_STEP in context.steps and claim.supervisor_node not in nodes


def is_left_to_heirs(context: Context, evidence: Evidence) -> bool:
    """Tell whether the caller must wait for a successor. Heirs exist only once srun has started."""
    has_heirs = context.job.policy.takes_over and {*evidence.nodes} != {evidence.supervisor_node}
    if not (evidence.supervisor_lost and has_heirs) or context.is_heir or context.caller.has_waited:
        return False
    paths = context.record.paths.attempt(context.state.attempt.number)
    return paths.step_log.name in context.record.listing(paths.directory)


def lost_before_claim(context: Context, run: Run) -> str | None:
    """Return the node whose supervisor was to claim the attempt, if the scheduler took it out."""
    state, attempt = context.state, context.state.attempt
    if (run.phase, run.restarts) != (Phase.RUNNING, attempt.restarts) or not run.nodes:
        return None
    if attempt.via is Action.RESTART:
        claim, decider = state.attempts[-2].claim, restarter(state, attempt.number - 1)
        node = claim.supervisor_node if claim and claim.by == decider else None
    else:
        spares = state.submission.intent.spare_nodes if state.submission else 0
        has_shrunk = len(run.nodes) < context.job.nodes + spares
        is_asked = spares and has_shrunk and context.caller.own != run.handle
        node = context.scheduler.batch_host(run.handle) if is_asked else None
    return None if node in run.nodes else node


def is_restart_abandoned(context: Context) -> bool:
    """Tell whether the process that decided on a restart has died, or is too late to claim it."""
    attempt = context.state.attempt
    decider = restarter(context.state, attempt.number - 1)
    if decider is None or decider == context.record.author:
        return False
    claim, limit = context.state.attempts[-2].claim, LATEST_RESTART
    if claim and claim.by != decider:  # a successor, whose node the record does not name yet
        limit = attempt.delay + 2 * takeover_wait(context.job)
    return has_left(context, decider) or context.now() - attempt.opened_at > limit


def ended_by_first_node(context: Context, run: Run | None) -> tuple[Sign, ...]:
    """Return a node-lost sign if the first node came back after a takeover, and ended the job.

    Its batch script exits then, and the scheduler ends the successor's step with it.
    """
    if not ((first := _first_node(context)) and run and run.phase is Phase.ENDED):
        return ()
    if any(sign.cause not in (Cause.OUT_OF_MEMORY, Cause.LAUNCH_FAILED) for sign in run.signs):
        return ()
    detail = f"the job ended with its batch script on {first}, which had been given up"
    return (Sign(cause=Cause.NODE_LOST, detail=detail, node=first),)


def is_same_loss(context: Context, ending: Ending, evidence: Evidence) -> bool:
    """Tell whether the job has ended for the first node's loss, which a takeover has counted."""
    first, run = _first_node(context), context.run
    if first is None or ending.cause is not Cause.NODE_LOST or evidence.findings.lost:
        return False
    if run and (run.phase, run.restarts) == (Phase.RUNNING, context.state.attempt.restarts):
        return False
    return any(s.cause is Cause.NODE_LOST and (s.node or first) == first for s in evidence.signs)


def _first_node(context: Context) -> str | None:
    """Return the batch script's node, if a successor has claimed the current attempt."""
    claim = context.state.attempt.claim
    if claim is None or claim.by.role != SUCCESSOR:
        return None
    claims = filter(None, (each.claim for each in context.state.attempts))
    here = (claim.handle, claim.token, claim.restarts)
    return next(c.supervisor_node for c in claims if (c.handle, c.token, c.restarts) == here)
