"""Names the cause of an attempt's end from the evidence."""

import signal
from collections.abc import Iterable
from datetime import datetime, timedelta

from dunscaith.policy.evidence import (
    Actor,
    Ending,
    Evidence,
    Failure,
    Findings,
    Note,
    Outcome,
    Sign,
)
from dunscaith.policy.nodes import at_fault, hung_nodes
from dunscaith.spec.words import Cause

NOTED = ", by the supervisor's note while the record could not be written"
WARNED = "its time limit was near, so it got a signal to save and stop"
PAUSED = "a node was silent for nodeTimeout, and then answered again"
# How far the times of two tasks' reports may be off against each other.
CLOCK_ERROR = timedelta(seconds=0.2)
# The causes that come with a stop signal, so that the workers can save.
STOPS = frozenset({Cause.PREEMPTED, Cause.TIME_LIMIT, Cause.REQUEUED, Cause.CANCELLED})


def classify(evidence: Evidence) -> Ending:
    """Name the cause of an attempt's end.

    The first reading that fits wins. Readings that infer a cause from missing evidence come last.
    """
    readings = (
        success,
        _cancelled,
        _started_over,
        _noted,
        _requeued_itself,
        _preempted,
        _node_lost,
        _time_limit,
        _interrupted,
        _idle,
        _unfinished,
        _out_of_memory,
        _launch_failed,
        _non_zero_exit,
        _requeued,
        _unreported,
        _stopped,
        _lease_expired,
    )
    for reading in readings:
        if ending := reading(evidence):
            return _with_failed_save(ending, evidence)
    return _unknown(evidence)


def in_brief(attempt: int, ending: Ending, evidence: Evidence) -> Note:
    """Condense an ending into a Note, from which `classify` would reach the same ending."""
    note = Note(
        attempt=attempt,
        succeeded=ending.cause is None,
        cause=ending.cause,
        clean=_all_exited_zero(evidence) and ending.cause is not None,
        node=next(iter(ending.bad_nodes), ""),
    )
    if (first := ending.failure) is None:
        return note
    failure = {"node": first.node, "rank": first.rank, "code": first.exit_code}
    at = first.at.replace(microsecond=0)
    return note.model_copy(update={**failure, "gpu": first.gpu_out_of_memory, "at": at})


def success(evidence: Evidence) -> Ending | None:
    """Return a success if every task exited 0, and nothing suggests that it was cut short.

    After a stop signal, or with requireDone, a success also needs the done file.
    """
    note, finisher = evidence.note, evidence.findings.finisher
    if evidence.started_over:
        return None
    if note and (note.succeeded or note.clean) and evidence.done_file:
        return Ending(cause=None, detail=f"the command finished{NOTED}")
    if note and note.succeeded and not evidence.stop_file:
        return Ending(cause=None, detail=f"the command finished{NOTED}")
    if finisher and not _failed_before_any_signal(evidence):
        return Ending(cause=None, detail=f"role {finisher} created its done file and exited 0")
    if not _all_exited_zero(evidence):
        return None
    signalled = evidence.overtaken or any(task.signalled_at for task in evidence.tasks)
    if not (signalled or evidence.stop_file or evidence.require_done):
        return Ending(cause=None, detail="every task exited 0")
    if evidence.done_file:
        return Ending(cause=None, detail="every task exited 0 and the done file was created")
    return None


def _cancelled(evidence: Evidence) -> Ending | None:
    signs = [sign for sign in evidence.signs if sign.cause is Cause.CANCELLED]
    if not signs:
        return None
    sign = next((sign for sign in signs if sign.actor), signs[0])
    if sign.actor is not Actor.USER and any(other.explains_cancel for other in evidence.signs):
        return None
    return Ending(
        cause=Cause.CANCELLED, detail=sign.detail, actor=sign.actor, inferred=sign.actor is None
    )


def _started_over(evidence: Evidence) -> Ending | None:
    if not evidence.started_over:
        return None
    detail = "it was ended, since it did not go on from an earlier attempt's save"
    return Ending(cause=Cause.NON_ZERO_EXIT, detail=detail)


def _noted(evidence: Evidence) -> Ending | None:
    """Take the cause from the supervisor's note, whose reports never reached the record."""
    if (note := evidence.note) is None or note.cause is None:
        return None
    if note.rank is None or note.code is None or note.at is None:
        where = f" on {note.node}" if note.node else ""
        detail = f"the attempt ended{where}{NOTED}"
        return Ending(cause=note.cause, detail=detail, bad_nodes=tuple(filter(None, [note.node])))
    failure = Failure(
        node=note.node,
        rank=note.rank,
        exit_code=note.code,
        at=note.at,
        log="",
        gpu_out_of_memory=note.gpu,
    )
    kind = "GPU" if note.gpu else "host"
    memory = f"{kind} memory: " if note.cause is Cause.OUT_OF_MEMORY else ""
    return Ending(cause=note.cause, detail=memory + _describe(failure) + NOTED, failure=failure)


def _requeued_itself(evidence: Evidence) -> Ending | None:
    """Recognise a command that requeued its own job when it was preempted or timed out.

    This applies only if a rule covers `requeued` and none covers the cause of the stop.
    """
    stop = _preempted(evidence) or _time_limit(evidence)
    if stop is None or stop.cause in evidence.covered or Cause.REQUEUED not in evidence.covered:
        return None
    if _node_lost(evidence):
        return None
    # The scheduler requeues a job by itself after a preemption, but not after a time limit.
    unexplained = evidence.restarted and stop.cause is Cause.TIME_LIMIT
    return _requeued(evidence) or (_unknown(evidence) if unexplained else None)


def _preempted(evidence: Evidence) -> Ending | None:
    sign = _sign(evidence, Cause.PREEMPTED)
    if sign is None or _failed_by_itself(evidence):
        return None
    return Ending(cause=Cause.PREEMPTED, detail=sign.detail)


def _node_lost(evidence: Evidence) -> Ending | None:
    if evidence.supervisor_lost:
        node = evidence.supervisor_node
        return _lost([node], f"{node}, which ran the supervisor, stopped answering")
    if lost := evidence.findings.lost:
        return _lost(lost, f"{', '.join(lost)} stopped answering")
    if sign := _sign(evidence, Cause.NODE_LOST):
        silent = _silent_nodes(evidence)
        # When no node reported, silence singles out only the node of a one-node job.
        suspects = silent if evidence.tasks or len(silent) == 1 else []
        nodes = [sign.node] if sign.node else suspects
        suffix = f"; {', '.join(suspects)} never reported" if suspects else ""
        return _lost(nodes, sign.detail + suffix)
    if any(task.expired and not task.orphaned for task in evidence.tasks):
        return _lost([], PAUSED)
    return None


def _time_limit(evidence: Evidence) -> Ending | None:
    if _failed_by_itself(evidence):
        return None
    if sign := _sign(evidence, Cause.TIME_LIMIT):
        return Ending(cause=Cause.TIME_LIMIT, detail=sign.detail)
    if evidence.findings.timed_out:
        return Ending(cause=Cause.TIME_LIMIT, detail="the member reached its time limit")
    if evidence.findings.warned_at:
        return Ending(cause=Cause.TIME_LIMIT, detail=f"{WARNED}; {_answer_to_stop(evidence)}")
    return None


def _answer_to_stop(evidence: Evidence) -> str:
    """Say what a command did when it got the stop signal."""
    if evidence.saved_step is not None:
        return f"it saved step {evidence.saved_step} and exited"
    codes = {task.failure.exit_code for task in evidence.tasks if task.failure}
    for number in (evidence.stop_signal, signal.SIGTERM):
        if 128 + number in codes:
            return f"that signal, {signal.Signals(number).name}, killed it"
    return "it exited with code 0" if _all_exited_zero(evidence) else "it did not exit cleanly"


def _interrupted(evidence: Evidence) -> Ending | None:
    if evidence.findings.interrupted_at is None or _failed_by_itself(evidence):
        return None
    detail = "its owner asked for the next attempt at once"
    return Ending(cause=Cause.REQUEUED, detail=detail, actor=Actor.OWNER)


def _idle(evidence: Evidence) -> Ending | None:
    if evidence.findings.idle_at is None or _failed_by_itself(evidence):
        return None
    detail = "idle: it was stopped, since none of its GPUs had worked for idleAfter"
    return Ending(cause=Cause.NON_ZERO_EXIT, detail=detail)


def _out_of_memory(evidence: Evidence) -> Ending | None:
    failure = _first_failure(evidence)
    if failure and failure.gpu_out_of_memory:
        detail = f"GPU memory: {_describe(failure)} after logging an out-of-memory error"
        return Ending(cause=Cause.OUT_OF_MEMORY, detail=detail, failure=failure)
    sign = _sign(evidence, Cause.OUT_OF_MEMORY)
    if sign or any(task.out_of_memory for task in evidence.tasks):
        killed = sign.detail if sign else "the kernel killed a process for memory"
        detail = f"host memory: {killed}" + (f"; {_describe(failure)}" if failure else "")
        return Ending(cause=Cause.OUT_OF_MEMORY, detail=detail, failure=failure)
    return None


def _launch_failed(evidence: Evidence) -> Ending | None:
    unhealthy = tuple(task.node for task in evidence.tasks if task.outcome is Outcome.UNHEALTHY)
    for task in evidence.tasks:
        if task.outcome in (Outcome.UNHEALTHY, Outcome.NOT_STARTED):
            detail = f"on {task.node}: {task.message}"
            cause = Cause.LAUNCH_FAILED
            return Ending(cause=cause, detail=detail, bad_nodes=unhealthy, failure=task.failure)
    output = f": {evidence.launch_output}" if evidence.launch_output else ""
    where = output or f"; check that the nodes can write {evidence.launch_log}"
    # Some schedulers say this of any script that a signal killed.
    if (sign := _sign(evidence, Cause.LAUNCH_FAILED)) and not evidence.nodes:
        return Ending(cause=Cause.LAUNCH_FAILED, detail=sign.detail + ("" if sign.node else where))
    report, found = evidence.supervisor, evidence.findings
    in_time = " within stallAfter" if found.stalled else ""
    if found.unready:
        nodes = ", ".join(found.unready)
        detail = f"on {nodes}: healthCheck or the way to workDir did not finish{in_time}"
        return Ending(cause=Cause.LAUNCH_FAILED, detail=detail, bad_nodes=found.unready)
    if found.unheard and (sign or found.stalled or not (report and report.terminated)):
        why = "; a prolog hangs, or the site does not allow UDP" if found.stalled else output
        detail = f"no task was heard from on {', '.join(found.unheard)}{in_time}{why}"
        return Ending(cause=Cause.LAUNCH_FAILED, detail=detail)
    if _sign(evidence, Cause.REQUEUED) or evidence.restarted:
        return None
    if not evidence.nodes and (evidence.final_state or output):
        detail = f"the job ended before its supervisor started{where}"
        return Ending(cause=Cause.LAUNCH_FAILED, detail=detail, inferred=not output)
    return None


def _non_zero_exit(evidence: Evidence) -> Ending | None:
    if evidence.findings.stalled or evidence.findings.hang:
        return _stalled(evidence.findings)
    if evidence.findings.hung:
        return Ending(
            cause=Cause.NON_ZERO_EXIT, detail="hung: the server was not ready for hungAfter"
        )
    failure = _first_failure(evidence)
    if failure is None or evidence.overtaken:
        return None
    if _stop_time(evidence) and not _failed_before_any_signal(evidence):
        return None
    if failure.follows_peer and (_is_cut_off(evidence) or _silent_nodes(evidence)):
        return None  # these are the survivors of a node that is gone
    if failure.exit_code == 128 + signal.SIGKILL and _is_cut_off(evidence):
        return None  # a script has failed because a shim killed its step
    detail = _describe(failure) + (f": {failure.symptom.error}" if failure.symptom else "")
    if failure.follows_peer and (hung := hung_nodes(evidence.tasks)):
        detail += f", waiting for a peer; {', '.join(hung)} gave no error"
    faulty = at_fault(failure, evidence.tasks)
    return Ending(cause=Cause.NON_ZERO_EXIT, detail=detail, failure=failure, bad_nodes=faulty)


def _stalled(found: Findings) -> Ending:
    detail, hang = "stalled: no task printed for stallAfter", found.hang
    if hang and not found.stalled:
        detail = f"hung: nothing moved for {hang.seconds}s after step {hang.step}"
    if hang and hang.ranks:
        ranks = ("ranks " if hang.ranks[1:] else "rank ") + ", ".join(map(str, hang.ranks))
        detail += f"; the others waited for {ranks} on {', '.join(hang.nodes)}"
    return Ending(cause=Cause.NON_ZERO_EXIT, detail=detail)


def _requeued(evidence: Evidence) -> Ending | None:
    if sign := _sign(evidence, Cause.REQUEUED):
        return Ending(cause=Cause.REQUEUED, detail=sign.detail)
    return None


def _unreported(evidence: Evidence) -> Ending | None:
    """Infer a lost node when some nodes reported their tasks' end and others never did."""
    silent = _silent_nodes(evidence)
    if not silent or not evidence.tasks:
        return None
    if evidence.supervisor and evidence.supervisor_node in silent:
        return None  # that node is alive, so something else silenced its tasks
    if evidence.final_state and not evidence.supervisor:
        return None  # the scheduler saw the supervisor die, and killed the tasks that were left
    detail = f"{', '.join(silent)} never reported the end of its tasks"
    inferred = evidence.supervisor is None or evidence.supervisor.terminated
    return Ending(cause=Cause.NODE_LOST, detail=detail, bad_nodes=tuple(silent), inferred=inferred)


def _stopped(evidence: Evidence) -> Ending | None:
    """Infer a cancel when the tasks got a stop signal while the allocation went on."""
    report = evidence.supervisor
    if report is None or report.terminated or not evidence.in_queue or not _stop_time(evidence):
        return None
    return Ending(cause=Cause.CANCELLED, detail="someone sent the tasks a stop signal")


def _lease_expired(evidence: Evidence) -> Ending | None:
    """Report a lost node when a shim killed its task for a silent supervisor that came back."""
    return _lost([], PAUSED) if evidence.supervisor and _is_cut_off(evidence) else None


def _unfinished(evidence: Evidence) -> Ending | None:
    """Treat an exit 0 with no done file and no stop signal as the command's own time limit."""
    clean = _all_exited_zero(evidence) or (evidence.note and evidence.note.succeeded)
    if not clean or evidence.overtaken or _stop_time(evidence):
        return None
    detail = "the command exited 0 without creating $DISPATCH_DONE_FILE"
    return Ending(cause=Cause.TIME_LIMIT, detail=detail)


def _with_failed_save(ending: Ending, evidence: Evidence) -> Ending:
    """Add a crash that came after the stop signal to an ending, without changing its cause."""
    by_the_stop = (128 + signal.SIGTERM, 128 + evidence.stop_signal)
    failures = (task.failure for task in evidence.tasks if task.failure and task.signalled_at)
    own = [each for each in failures if not (each.follows_peer or each.exit_code in by_the_stop)]
    if ending.cause not in STOPS or ending.failure or not own:
        return ending
    failure = min(own, key=lambda each: each.at)
    detail = f"{ending.detail}; {_describe(failure)}"
    return ending.model_copy(update={"detail": detail, "failure": failure})


def _unknown(evidence: Evidence) -> Ending:
    if evidence.restarted:
        detail = "the scheduler restarted the job, and nothing says why"
        return Ending(cause=Cause.REQUEUED, detail=detail, inferred=True)
    fate = "has lost its tasks" if evidence.in_queue else "left the queue"
    fate = f"ended as {evidence.final_state}" if evidence.final_state else fate
    return Ending(
        cause=Cause.UNKNOWN, detail=f"the job {fate}, and nothing says why", inferred=True
    )


def _sign(evidence: Evidence, cause: Cause) -> Sign | None:
    return next((sign for sign in evidence.signs if sign.cause is cause), None)


def _lost(nodes: Iterable[str], detail: str) -> Ending:
    return Ending(cause=Cause.NODE_LOST, detail=detail, bad_nodes=tuple(nodes))


def _all_exited_zero(evidence: Evidence) -> bool:
    clean = {task.task for task in evidence.tasks if task.outcome is Outcome.EXITED_ZERO}
    done_at = next((task.exited_at for task in evidence.tasks if task.task == 0), None)
    if evidence.is_batch and 0 in clean and done_at:
        # A monitor whose lease ran out after the script's end has cut nothing short.
        expired = (task for task in evidence.tasks if task.expired)
        clean |= {t.task for t in expired if t.exited_at and t.exited_at > done_at + CLOCK_ERROR}
    return len(clean) >= evidence.task_count


def _is_cut_off(evidence: Evidence) -> bool:
    """Tell whether a shim killed its task because it had stopped hearing the supervisor."""
    return any(task.orphaned and task.outcome is Outcome.KILLED for task in evidence.tasks)


def _silent_nodes(evidence: Evidence) -> list[str]:
    reported = {task.node for task in evidence.tasks}
    return [node for node in evidence.nodes if node not in reported]


def _first_failure(evidence: Evidence) -> Failure | None:
    """Return the earliest failure, preferring a failure that a lost peer did not cause."""
    failures = [task.failure for task in evidence.tasks if task.failure]
    return min(failures, key=lambda failure: (failure.follows_peer, failure.at), default=None)


def _stop_time(evidence: Evidence) -> datetime | None:
    """Return when the first stop signal was sent to any task."""
    times = [task.signalled_at for task in evidence.tasks]
    times += [sign.at for sign in evidence.signs if sign.cause is Cause.PREEMPTED]
    found = evidence.findings
    times += [found.warned_at, found.interrupted_at, found.idle_at]
    return min(filter(None, times), default=None)


def _failed_before_any_signal(evidence: Evidence) -> bool:
    failure, stop = _first_failure(evidence), _stop_time(evidence)
    return failure is not None and not failure.follows_peer and (not stop or failure.at < stop)


def _failed_by_itself(evidence: Evidence) -> bool:
    """Tell whether a worker failed before any stop signal, and not from SIGTERM.

    A scheduler that signals every process can kill a worker before its shim gets the signal.
    """
    failure = _first_failure(evidence)
    terminated = failure is not None and failure.exit_code == 128 + signal.SIGTERM
    return _failed_before_any_signal(evidence) and not terminated


def _describe(failure: Failure) -> str:
    names = {128 + number.value: f" ({number.name})" for number in signal.Signals}
    code = f"{failure.exit_code}{names.get(failure.exit_code, '')}"
    who = f"rank {failure.rank}" + (f" ({failure.pod})" if failure.pod else "")
    return f"{'the script' if failure.is_script else who} on {failure.node} exited with code {code}"
