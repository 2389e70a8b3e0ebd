"""What tells a command that was stopped from one that finished, besides its shims' word."""

from signal import SIGTERM, Signals

from dunscaith.adapter import Phase, Run
from dunscaith.engine.context import Context
from dunscaith.errors import SchedulerError
from dunscaith.policy.evidence import Evidence, Outcome
from dunscaith.records.events import Claimed
from dunscaith.records.job import ResolvedJob
from dunscaith.spec.words import Cause


def foreknown(job: ResolvedJob, claim: Claimed | None) -> Evidence:
    """The part of the evidence that is settled before the attempt runs."""
    return Evidence(
        nodes=claim.nodes if claim else (),
        supervisor_node=claim.supervisor_node if claim else "",
        task_count=job.task_count,
        require_done=job.resilience.require_done,
        stop_signal=Signals.__members__.get(job.resilience.stop_signal or "", SIGTERM),
        covered=job.policy.covered,
    )


def is_overtaken(context: Context, found: Evidence, run: Run | None) -> bool:
    """Whether a worker may have left on the scheduler's own signal, before its shim had that.

    The scheduler changes a job's state before it sends any signal, so its times settle this.
    """
    tasks = found.tasks
    exits = [task.exited_at for task in tasks if task.exited_at]
    if not exits or any(t.signalled_at or t.outcome is not Outcome.EXITED_ZERO for t in tasks):
        return False
    ending = [s for s in found.signs if s.cause not in (Cause.OUT_OF_MEMORY, Cause.LAUNCH_FAILED)]
    over = run is not None and run.phase in (Phase.ENDING, Phase.ENDED)
    # A supervisor's death ends the job too, and leaves no sign.
    unwatched = not (found.supervisor or found.note) and (over or not found.in_queue)
    if not (ending or unwatched or (run and run.phase is Phase.ENDING and context.is_witness)):
        return False
    times = [*(sign.at for sign in ending), run.end if run and over else None]
    if min(filter(None, times), default=max(exits)) > max(exits):
        return False
    try:
        return context.scheduler.survey().signals_every_process
    except SchedulerError:
        if not context.is_witness:
            raise
        return True
