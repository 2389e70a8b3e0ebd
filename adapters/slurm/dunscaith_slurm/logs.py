"""Reads what slurmstepd and srun print, which is evidence even where no accounts are kept."""

import re

from dunscaith.policy.evidence import Sign
from dunscaith.spec.words import Cause
from dunscaith_slurm.states import STATE_SIGNS

SEPARATOR = "=== Slurm job {id}, restart {restarts}"

_SEPARATOR = re.compile(SEPARATOR.format(id="[0-9]+", restarts="([0-9]+)") + "\n")
# Only the notice to the job counts. The one to a step gives no cause at the start of a grace.
_NOTICE = re.compile(r"\*\*\* JOB [0-9]+ ON \S+ CANCELLED AT \S+(?: DUE TO ([^*,]*))?.* \*\*\*")
_STATES = {
    "PREEMPTION": "PREEMPTED",
    "TIME LIMIT": "TIMEOUT",
    "NODE FAILURE": "NODE_FAIL",
    "JOB REQUEUE": "REQUEUED",
    "": "CANCELLED",
}
_OUT_OF_MEMORY = re.compile(
    r"Out Of Memory|oom[-_]kill event|[Ee]xceeded (job |step )?memory limit"
)
_UNREACHABLE = re.compile(
    r"failed on node ([\w.-]+): (?:Communication|Socket timed out|Unable to contact)"
    r"|Node failure on ([\w.-]+)"
)


def read_batch_log(text: str, restarts: int) -> tuple[tuple[Sign, ...], str]:
    before, *parts = _SEPARATOR.split(text)
    by_run = {"0": before} | dict(zip(parts[::2], parts[1::2], strict=True))
    part = by_run.get(str(restarts), "")
    due_to = [match.upper().strip() for match in _NOTICE.findall(part)]
    return tuple(STATE_SIGNS[_STATES[each]] for each in due_to if each in _STATES), _rest(part)


def read_step_log(text: str) -> tuple[tuple[Sign, ...], str]:
    signs = [
        Sign(cause=Cause.NODE_LOST, detail=f"srun could not reach {node}", node=node)
        for node in map("".join, _UNREACHABLE.findall(text))
    ]
    if _OUT_OF_MEMORY.search(text):
        signs.append(Sign(cause=Cause.OUT_OF_MEMORY, detail="Slurm killed a process for memory"))
    return tuple(signs), _rest(text)


def _rest(text: str) -> str:
    lines = [line for line in text.splitlines() if line.strip() and "***" not in line]
    return "; ".join(lines[-3:])[-400:]
