"""An ending and the job's circumstances to the event that records the decision."""

from datetime import datetime, timedelta

from dunscaith.adapter import Phase
from dunscaith.engine.evidence import is_orphaned
from dunscaith.engine.turn import Turn
from dunscaith.policy.decide import History, Situation, decide
from dunscaith.policy.evidence import Actor, Ending, Evidence
from dunscaith.records.events import Ended
from dunscaith.records.state import JobState
from dunscaith.spec.words import Cause

# A restart needs at least this long before the warning, or before the limit if there is none.
SHORTEST_RESTART = timedelta(seconds=10)


def conclude(turn: Turn, ending: Ending, evidence: Evidence) -> Ended:
    state, run = turn.state, turn.run
    history = History(
        spent=state.spent,
        lifetimes=[attempt.lifetime(turn.now()) for attempt in state.since_opening],
        memory=state.attempt.memory or turn.job.memory,
    )
    return Ended(
        attempt=state.attempt.number,
        ending=ending,
        decision=decide(ending, turn.job.policy, history, _situation(turn, ending, evidence)),
        ended_at=_ended_at(turn, evidence),
        tasks_dead=_tasks_dead(turn, evidence),
        run_alive=bool(turn.sight.error or (run and run.phase in (Phase.RUNNING, Phase.ENDING))),
    )


def spoiled_nodes(state: JobState) -> set[str]:
    """The nodes that have been lost or found unhealthy since the current allocation began."""
    here = (state.attempt.token, state.attempt.restarts)
    ends = [each.end for each in state.attempts if (each.token, each.restarts) == here]
    return {node for end in ends if end for node in end.ending.bad_nodes}


def _situation(turn: Turn, ending: Ending, evidence: Evidence) -> Situation:
    run, hold = turn.run, turn.state.hold
    holder = run.holder if run else None
    if holder is not Actor.ADMINISTRATOR and hold:
        holder = hold.actor
    # A job that the scheduler holds after a failed launch will not run again by itself.
    stuck = run is not None and run.holder is Actor.SCHEDULER
    return Situation(
        restart_obstacle=_restart_obstacle(turn, ending, evidence),
        requeue_obstacle=_requeue_obstacle(turn, ending, evidence),
        already_requeued=evidence.restarted and not stuck,
        holder=None if holder is Actor.SCHEDULER else holder,
        debug_seconds=_debug_seconds(turn, evidence),
    )


def _debug_seconds(turn: Turn, evidence: Evidence) -> int:
    if turn.job.debug is None or _is_allocation_gone(turn, evidence):
        return 0
    ends = (turn.run and turn.run.end, turn.job.expiry(turn.state.opened_at))
    left = min([turn.job.debug, *(end - turn.now() for end in ends if end)])
    return max(int(left.total_seconds()), 1)


def _is_allocation_gone(turn: Turn, evidence: Evidence) -> bool:
    run = turn.run
    if not turn.is_witness or run is None or run.phase is not Phase.RUNNING or run.signs:
        return True
    return evidence.supervisor is not None and evidence.supervisor.terminated


def _restart_obstacle(turn: Turn, ending: Ending, evidence: Evidence) -> str | None:
    run = turn.run
    if run is None or _is_allocation_gone(turn, evidence):
        return "the allocation is gone"
    lead = turn.job.resilience.lead or timedelta()
    if run.end and run.end - lead - turn.now() < SHORTEST_RESTART:
        return "the allocation's time is almost up"
    bad = spoiled_nodes(turn.state) | set(ending.bad_nodes)
    if sum(node not in bad for node in run.nodes) < turn.job.nodes:
        return "too few good nodes are left in the allocation"
    return None


def _requeue_obstacle(turn: Turn, ending: Ending, evidence: Evidence) -> str | None:
    if turn.run is None:
        return "the scheduler has forgotten the job"
    if turn.run.holder or evidence.restarted:
        return "the scheduler holds the job"
    if turn.host.root.pause_file():
        return "submissions are paused"
    if ending.bad_nodes and ending.cause is not Cause.NODE_LOST:
        return "only a new job can leave the bad node out"
    return None


def _ended_at(turn: Turn, evidence: Evidence) -> datetime | None:
    if evidence.supervisor:
        return evidence.supervisor.at
    attempt, run = turn.state.attempt, turn.run
    if not (run and run.phase is Phase.ENDED and run.restarts == attempt.restarts):
        run = turn.sight.past_run(attempt.handle, attempt.token, attempt.restarts)
    return (run.end if run else None) or attempt.missing_since


def _tasks_dead(turn: Turn, evidence: Evidence) -> bool:
    if not turn.state.attempt.claim or len(evidence.tasks) == evidence.task_count:
        return True
    if evidence.supervisor and evidence.supervisor.tasks_dead:
        return True
    # A supervisor that is alive gives a shim up when that shim's lease ends, and kills the rest.
    return turn.job.policy.leased and evidence.supervisor_lost and is_orphaned(turn)
