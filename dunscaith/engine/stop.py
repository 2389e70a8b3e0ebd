"""What tells a command that was stopped from one that finished, besides its shims' word."""

from collections.abc import Sequence
from signal import SIGTERM, Signals

from dunscaith.adapter import Phase, Run
from dunscaith.engine.context import Context
from dunscaith.errors import SchedulerError
from dunscaith.policy.evidence import Evidence, Outcome, Sign, TaskReport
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


def is_overtaken(
    context: Context, tasks: Sequence[TaskReport], signs: Sequence[Sign], run: Run | None
) -> bool:
    """Whether a worker may have left on the scheduler's own signal, before its shim had that.

    The scheduler changes a job's state before it sends any signal, so its times settle this.
    """
    exits = [task.exited_at for task in tasks if task.exited_at]
    if not exits or any(t.signalled_at or t.outcome is not Outcome.EXITED_ZERO for t in tasks):
        return False
    ending = [
        sign for sign in signs if sign.cause not in (Cause.OUT_OF_MEMORY, Cause.LAUNCH_FAILED)
    ]
    phase = run.phase if run else None
    if not (ending or (phase is Phase.ENDING and context.is_witness)):
        return False
    times = [sign.at for sign in ending]
    times += [run.end] if run and phase in (Phase.ENDING, Phase.ENDED) else []
    if min(filter(None, times), default=max(exits)) > max(exits):
        return False
    try:
        return context.scheduler.survey().signals_every_process
    except SchedulerError:
        return True
