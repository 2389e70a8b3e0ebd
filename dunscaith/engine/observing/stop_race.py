"""Tell a command that finished from one that the scheduler stopped before its shim knew.

Without cgroups, Slurm signals every process itself. A worker can then save and exit with 0 before
its shim has had the signal, and that must not pass for a success.
"""

from datetime import datetime
from signal import SIGTERM, Signals

from dunscaith.adapter import Phase, Run
from dunscaith.engine.context import Context
from dunscaith.engine.host import Host
from dunscaith.errors import SchedulerError
from dunscaith.policy.evidence import Evidence, Outcome
from dunscaith.records.events import Claimed
from dunscaith.records.job import ResolvedJob
from dunscaith.records.record import Record
from dunscaith.records.site import Topic, recall, remember_signals
from dunscaith.spec.words import Cause


def base_evidence(job: ResolvedJob, claim: Claimed | None) -> Evidence:
    """Return the part of the evidence that is known before the attempt runs."""
    return Evidence(
        nodes=claim.nodes if claim else (),
        supervisor_node=claim.supervisor_node if claim else "",
        task_count=job.task_count,
        require_done=job.resilience.require_done,
        stop_signal=Signals.__members__.get(job.resilience.stop_signal or "", SIGTERM),
        covered=job.policy.covered,
        is_batch=job.is_batch,
    )


def signals_every_process(host: Host, record: Record) -> bool:
    """Say whether the scheduler's signals reach the workers without passing their shim.

    Each submit stores the answer. The scheduler is asked only if that is missing or a month old.
    """
    if finding := recall(host.root, record.job.cluster, Topic.SIGNALS):
        return bool(finding.trouble)
    answer = host.scheduler(record).survey().signals_every_process
    remember_signals(host.root, record.job.cluster, answer)
    return answer


def is_overtaken(context: Context, found: Evidence, run: Run | None) -> bool:
    """Tell whether a worker may have exited on the scheduler's signal, before its shim had that.

    The scheduler changes a job's state before it sends any signal, so its times settle this.
    """
    exits = _doubtful_exits(found)
    if not exits:
        return False
    if context.view.error:  # it may have sent its signal and then gone out of reach
        finding = recall(context.host.root, context.job.cluster, Topic.SIGNALS)
        return finding is None or bool(finding.trouble)
    ending = [s for s in found.signs if s.cause not in (Cause.OUT_OF_MEMORY, Cause.LAUNCH_FAILED)]
    over = run is not None and run.phase in (Phase.ENDING, Phase.ENDED)
    # Only the queue shows when a preemption's grace began, so the accounts' times prove nothing.
    if found.in_queue or found.note:
        # A supervisor's death ends the job too, and leaves no sign.
        unwatched = over and not (found.supervisor or found.note)
        if not (ending or unwatched or (run and run.phase is Phase.ENDING and context.is_witness)):
            return False
        times = [*(sign.at for sign in ending), run.end if run and over else None]
        if min(filter(None, times), default=max(exits)) > max(exits):
            return False
    try:
        return signals_every_process(context.host, context.record)
    except SchedulerError:
        if not context.is_witness:
            raise
        return True


def _doubtful_exits(found: Evidence) -> list[datetime]:
    """Return the times of the exits that a SIGTERM which no shim had seen could account for."""
    failures = [task.failure for task in found.tasks if task.failure]
    if first := min(failures, key=lambda each: (each.follows_peer, each.at), default=None):
        return [first.at] if first.exit_code == 128 + SIGTERM else []
    if any(task.signalled_at or task.outcome is not Outcome.EXITED_ZERO for task in found.tasks):
        return []
    return [task.exited_at for task in found.tasks if task.exited_at]
