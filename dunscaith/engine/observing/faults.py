"""Weigh an attempt's error against the root's list of faulty nodes, and add it to that list."""

from dunscaith.engine.context import Context
from dunscaith.node.errors import LONG_TAIL, Errors
from dunscaith.policy.evidence import Blame, Ending, Symptom
from dunscaith.policy.faults import Fault, believed
from dunscaith.records.faults import add_fault, read_faults
from dunscaith.spec.words import Cause


def with_blame_checked(context: Context, ending: Ending) -> Ending:
    """Say whether an error is the node's fault, and take the blame off the node if it is not."""
    if ending.cause is not Cause.NON_ZERO_EXIT or (fault := _fault(context, ending)) is None:
        return ending
    blamed = ending.bad_nodes
    if fault.symptom.kind is Blame.HARDWARE:
        verdict = "which is the node's fault"
    elif blamed and _is_believed(context, fault):
        verdict = "so the node is suspected"
    else:
        verdict, blamed = "which other nodes gave too, so none is blamed", ()
    return ending.model_copy(update={"detail": f"{ending.detail}, {verdict}", "bad_nodes": blamed})


def list_fault(context: Context, ending: Ending) -> bool:
    """Add an ending's fault to the list, and return whether it had one.

    An error that has followed the job is added too, since that clears the nodes before it.
    """
    fault = _fault(context, ending)
    if fault is None or (not ending.bad_nodes and _is_believed(context, fault)):
        return False
    add_fault(context.host.root, context.job.cluster, fault)
    return True


def _is_believed(context: Context, fault: Fault) -> bool:
    return fault in believed([fault, *read_faults(context.host.root, context.job.cluster)])


def _fault(context: Context, ending: Ending) -> Fault | None:
    """Return the current attempt's fault, if its command or its health check points at a node."""
    attempt, failure = context.state.attempt, ending.failure
    if ending.cause is Cause.NON_ZERO_EXIT and failure:
        node, symptom, log = failure.node, failure.symptom, failure.log
    elif ending.cause is Cause.LAUNCH_FAILED and len(ending.bad_nodes) == 1:
        symptom, log = _read_health_check(context, node := ending.bad_nodes[0])
    else:
        return None
    if not (symptom and attempt.handle) or symptom.kind is Blame.LINK:
        return None
    return Fault(
        node=node,
        symptom=symptom,
        at=context.now(),
        job=context.job.id,
        attempt=attempt.number,
        scheduler_id=attempt.handle.id,
        log=str(context.record.paths.attempt(attempt.number).logs / log),
    )


def _read_health_check(context: Context, node: str) -> tuple[Symptom | None, str]:
    """Return what a node's failed health check has printed of a fault, and the name of its log."""
    disk, logs = (
        context.record.disk,
        context.record.paths.attempt(context.state.attempt.number).logs,
    )
    own = (name for name in disk.names(logs) if f"@{node}.task-" in f"@{name}")
    for name in sorted(own):
        if found := Errors(disk.tail(logs / name, LONG_TAIL), has_root_cause=False).symptom():
            return Symptom.model_validate(found), name
    return None, ""
