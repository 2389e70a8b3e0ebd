"""Gather an ended attempt's circumstances, and have `policy.decide` choose the action."""

from datetime import datetime, timedelta

from dunscaith.adapter import Phase
from dunscaith.engine.context import Context
from dunscaith.engine.grace import earliest_warning
from dunscaith.engine.observing.bad_nodes import (
    bad_in_allocation,
    find_bad_nodes,
    unusable_nodes,
)
from dunscaith.engine.observing.checkpoint import is_unchanged
from dunscaith.engine.observing.faults import with_blame_checked
from dunscaith.engine.observing.takeover import is_same_loss
from dunscaith.engine.observing.tasks_alive import alive_for
from dunscaith.engine.queueing.exclusion import node_to_leave
from dunscaith.engine.submit_limit import reason_to_requeue
from dunscaith.policy.decide import History, Situation, decide, in_same_job
from dunscaith.policy.evidence import Actor, Ending, Evidence
from dunscaith.policy.grace import is_asked_for
from dunscaith.policy.rules import Policy
from dunscaith.policy.training import has_advanced
from dunscaith.records.events import Ended
from dunscaith.records.fold import NEW_RESOURCES
from dunscaith.records.training import read_counts
from dunscaith.spec.words import Action, Cause

# A restart needs this long before the time limit, or before the stop signal if a rule asks for one.
SHORTEST_RESTART = timedelta(seconds=10)


def conclude(context: Context, ending: Ending, evidence: Evidence) -> Ended:
    """Return the event that records the attempt's ending, with the decision on what follows."""
    state, run, ending = context.state, context.run, with_blame_checked(context, ending)
    history = History(
        spent=state.spent,
        lifetimes=[attempt.lifetime(context.now()) for attempt in state.since_opening],
        memory=state.attempt.memory or context.job.memory,
        stuck=_is_stuck(context, ending),
    )
    decision = decide(
        ending, _policy(context, ending), history, _situation(context, ending, evidence)
    )
    has_run = context.run is not None and context.run.phase is not Phase.PENDING
    if decision.action is Action.RESUBMIT and has_run and not evidence.restarted:
        reason = reason_to_requeue(context)
        decision = in_same_job(decision, reason) if reason else decision
    return Ended(
        attempt=state.attempt.number,
        ending=ending,
        decision=decision,
        ended_at=_ended_at(context, evidence),
        tasks_dead=alive_for(context, state.attempt) == timedelta(),
        run_alive=bool(context.view.error or (run and run.phase in (Phase.RUNNING, Phase.ENDING))),
    )


def _policy(context: Context, ending: Ending) -> Policy:
    """Return the rules that decide: normally those of the latest update.

    After a lost node, an attempt that ran with no lease keeps its own rules. Nothing says when its
    tasks are dead, so an update must not start another attempt beside them.
    """
    own = context.job.policy
    is_unsafe = ending.cause is Cause.NODE_LOST and not own.leased
    return own if is_unsafe else context.record.next_job.policy


def _is_stuck(context: Context, ending: Ending) -> bool:
    """Tell whether the last `attemptsWithoutProgress` attempts have all saved nothing new.

    Steps decide where the hooks have seen a save. Otherwise a change under `checkpoint` counts too.
    """
    job, (*earlier, last) = context.job, context.state.since_opening
    limit, directory = job.resilience.attempts_without_progress, job.local_checkpoint
    if not (limit and last.claim) or ending.cause in (None, Cause.LAUNCH_FAILED):
        return False
    ran = (
        each for each in earlier if each.end and each.end.ending.cause is not Cause.LAUNCH_FAILED
    )
    claims = [each.claim for each in (*ran, last) if each.claim]
    if len(claims) < limit:
        return False
    counts = [read_counts(context.record, claim.attempt) for claim in claims]
    if has_advanced(counts[:-limit], counts[-limit:]):
        return False
    sees_saves = any(training.saved for each in counts for training in each.trainings)
    return sees_saves or not directory or is_unchanged(directory, claims[-limit].at, job.log_places)


def _situation(context: Context, ending: Ending, evidence: Evidence) -> Situation:
    run, hold = context.run, context.state.hold
    holder = run.holder if run else None
    if holder is not Actor.ADMINISTRATOR and hold:
        holder = hold.actor
    # A job that the scheduler holds after a failed launch will not run again by itself.
    stuck = run is not None and run.holder is Actor.SCHEDULER
    changed = NEW_RESOURCES if any(each.reallocates for each in context.state.updates) else None
    faulty = _faulty_node(context, ending)
    # A script is requeued all the same, to keep its id, and then given the node to exclude.
    moves = None if context.job.is_batch or not ending.faulty_nodes else faulty
    return Situation(
        restart_obstacle=changed or _restart_obstacle(context, ending, evidence) or faulty,
        requeue_obstacle=changed or _requeue_obstacle(context, ending, evidence) or moves,
        interrupted=context.state.attempt.interrupted,
        already_requeued=evidence.restarted and not stuck,
        holder=None if holder is Actor.SCHEDULER else holder,
        is_counted=is_same_loss(context, ending, evidence),
        debug_seconds=_debug_seconds(context, evidence),
        stays_up=context.job.stays_up,
        keeps_id=context.job.is_batch and not context.job.is_packed,
        chained=evidence.chained,
        started_over=evidence.started_over,
        shared_memory=bool((claim := context.state.attempt.claim) and claim.shares_memory),
    )


def _faulty_node(context: Context, ending: Ending) -> str | None:
    """Return why to leave the allocation, if it has no spare for a faulty node and others exist."""
    run, job = context.run, context.job
    if run is None or ending.cause is None or job.policy.position(ending.cause) is None:
        return None
    bad = find_bad_nodes(context, ending)
    good = {*run.nodes} - {*bad.faulty} - bad_in_allocation(context.state) - {*ending.bad_nodes}
    if len(good) >= (len(run.nodes) if job.is_batch else job.nodes):
        return None
    node = node_to_leave(context, bad, len(good))
    return node and f"{node} is left out for its fault"


def _debug_seconds(context: Context, evidence: Evidence) -> int:
    """Return how long `debug` keeps the nodes after this attempt, or 0."""
    if context.job.debug is None or _is_allocation_gone(context, evidence):
        return 0
    ends = (context.run and context.run.end, context.job.expiry(context.state.opened_at))
    left = min([context.job.debug, *(end - context.now() for end in ends if end)])
    return max(int(left.total_seconds()), 1)


def _is_allocation_gone(context: Context, evidence: Evidence) -> bool:
    """Tell whether the allocation is ending, or the caller is in no position to use it."""
    run = context.run
    supervises = context.is_witness or (context.is_heir and evidence.supervisor_lost)
    if not supervises or run is None or run.phase is not Phase.RUNNING or run.signs:
        return True
    return evidence.supervisor is not None and evidence.supervisor.terminated


def _restart_obstacle(context: Context, ending: Ending, evidence: Evidence) -> str | None:
    """Return why the next attempt cannot start in this allocation, if it cannot."""
    run = context.run
    if run is None or _is_allocation_gone(context, evidence):
        return "the allocation is gone"
    is_warned = is_asked_for(context.job.policy) or context.job.script_warning
    grace = (earliest_warning(context.job) if is_warned else None) or timedelta()
    if run.end and run.end - grace - context.now() < SHORTEST_RESTART:
        return "the allocation's time is almost up"
    bad = bad_in_allocation(context.state) | unusable_nodes(ending)
    if sum(node not in bad for node in run.nodes) < context.job.nodes:
        return "too few good nodes are left in the allocation"
    return None


def _requeue_obstacle(context: Context, ending: Ending, evidence: Evidence) -> str | None:
    """Return why the job cannot be requeued, if it cannot."""
    if context.run is None:
        return "the scheduler has forgotten the job"
    if context.run.holder or evidence.restarted:
        return "the scheduler holds the job"
    if context.host.root.pause_file():
        return "submissions are paused"
    if unusable_nodes(ending) and ending.cause is not Cause.NODE_LOST:
        return "only a new job can leave the bad node out"
    return None


def _ended_at(context: Context, evidence: Evidence) -> datetime | None:
    if evidence.supervisor:
        return evidence.supervisor.at
    if evidence.note and evidence.note.at:
        return evidence.note.at
    attempt, run = context.state.attempt, context.run
    if not (run and run.phase is Phase.ENDED and run.restarts == attempt.restarts):
        run = context.view.past_run(attempt.handle, attempt.token, attempt.restarts)
    return (run.end if run else None) or attempt.missing_since
