"""Maps Slurm's job states and reasons to phases, signs and plain explanations."""

import re

from dunscaith.adapter import Phase
from dunscaith.policy.evidence import Actor, Sign
from dunscaith.spec.words import Cause

# A flag such as COMPLETING is printed in place of the state that it accompanies.
_PHASES = {
    Phase.PENDING: "PENDING REQUEUED REQUEUE_FED REQUEUE_HOLD SPECIAL_EXIT RESV_DEL_HOLD "
    "EXPEDITING",
    Phase.RUNNING: "RUNNING SUSPENDED CONFIGURING RESIZING STOPPED SIGNALING",
    Phase.ENDING: "COMPLETING STAGE_OUT",
    Phase.ENDED: "COMPLETED CANCELLED FAILED TIMEOUT NODE_FAIL PREEMPTED BOOT_FAIL DEADLINE "
    "OUT_OF_MEMORY",
}
PHASES = {state: phase for phase, states in _PHASES.items() for state in states.split()}

_PREEMPTED = Sign(cause=Cause.PREEMPTED, detail="Slurm preempted the job", explains_cancel=True)
_NODE_FAILED = Sign(cause=Cause.NODE_LOST, detail="Slurm reported a node failure")
_TIME_IS_UP = Sign(cause=Cause.TIME_LIMIT, detail="the job reached Slurm's time limit")
_NOT_LAUNCHED = Sign(
    cause=Cause.LAUNCH_FAILED, detail="Slurm could not launch the job", explains_cancel=True
)

STATE_SIGNS = {
    "PREEMPTED": _PREEMPTED,
    "NODE_FAIL": _NODE_FAILED,
    "TIMEOUT": _TIME_IS_UP,
    "DEADLINE": Sign(cause=Cause.TIME_LIMIT, detail="the job reached its Slurm deadline"),
    "OUT_OF_MEMORY": Sign(cause=Cause.OUT_OF_MEMORY, detail="Slurm killed the job for memory"),
    "BOOT_FAIL": Sign(cause=Cause.LAUNCH_FAILED, detail="a node failed to boot"),
    "CANCELLED": Sign(cause=Cause.CANCELLED, detail="someone cancelled the job in Slurm"),
    "REQUEUED": Sign(cause=Cause.REQUEUED, detail="someone requeued the job in Slurm"),
}
REASON_SIGNS = {
    "NodeDown": _NODE_FAILED,
    "TimeLimit": _TIME_IS_UP,
    "JobLaunchFailure": _NOT_LAUNCHED,
    "launch failed requeued held": _NOT_LAUNCHED,
    "launch failure limit exceeded requeued held": _NOT_LAUNCHED,
    "user env retrieval failed requeued held": _NOT_LAUNCHED,
}

_HOLDERS = {
    "JobHeldUser": Actor.USER,
    "job requeued in held state": Actor.USER,
    "job requeued in special exit state": Actor.USER,
    "JobHeldAdmin": Actor.ADMINISTRATOR,
    "JobHoldMaxRequeue": Actor.SCHEDULER,
} | {reason: Actor.SCHEDULER for reason in REASON_SIGNS if reason.endswith("held")}

# The first pattern that matches the whole reason explains it.
_BLOCKED = {
    "DependencyNeverSatisfied": "it depends on a job in a way that can never be met",
    "InvalidAccount|AccountNotAllowed": "its account is not valid in this partition",
    "InvalidQOS|QOSNotAllowed": "its QOS is not valid in this partition",
    "uid .* not in group permitted.*": "you are in no group that may use this partition",
    "PartitionTimeLimit": "it asks for more time than the partition allows",
    "PartitionNodeLimit": "it asks for more or fewer nodes than the partition allows",
    "PartitionConfig|BadConstraints": "the partition cannot give what it asks for",
    "MaxMemPerLimit": "it asks for more memory than the partition allows",
    r"QOSMin\w*": "it asks for less than its QOS requires",
    r"(QOS|Assoc)Max\w*Per(Job|Node)\w*": "it asks for more than one job of yours may have",
    "Reservation(Deleted|Invalid| .* was deleted| .* is invalid)": "its reservation is gone",
}
_WAITING = {
    "None|": "Slurm has not considered it yet",
    "Priority": "jobs with a higher priority are ahead of it",
    "Resources": "it is next in line, waiting for nodes to come free",
    "Dependency": "it waits for another job to end",
    "BeginTime": "its earliest start time has not come",
    "Cleaning|Prolog": "Slurm is preparing its nodes",
    "Licenses": "it waits for a licence",
    "Partition(Down|Inactive)": "the partition is closed",
    "ReqNodeNotAvail.*": "nodes that it needs are down or reserved, perhaps for maintenance",
    "Nodes required for job are.*": "nodes that it needs are down, drained or busy",
    "Reservation": "its reservation has not begun",
    "JobHeldAdmin": "an administrator holds it",
    "JobHeldUser|job requeued in .* state": "it is held",
    ".*requeued held|JobHoldMaxRequeue": "Slurm holds it after a failed launch",
    r"(QOS|Assoc)\w*|AccountingPolicy": "your other jobs or past usage are at a limit of the site",
}
# With one of these reasons, Slurm has not yet looked for room for the job.
UNTRIED = ("", "None", "Dependency", "BeginTime", "Cleaning", "Prolog")


def holder(reason: str) -> Actor | None:
    return _HOLDERS.get(reason)


def explain(reason: str) -> tuple[str, bool]:
    """Return a pending reason in plain words, and whether it blocks the job for ever."""
    for pattern, explanation in (_BLOCKED | _WAITING).items():
        if re.fullmatch(pattern, reason):
            return f"{explanation} ({reason or 'None'})", pattern in _BLOCKED
    return f"Slurm says {reason}", False
