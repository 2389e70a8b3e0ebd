"""Reads the messages of slurmstepd and srun, which are evidence even without accounting."""

import re

from dunscaith.policy.evidence import Sign
from dunscaith.spec.words import Cause
from dunscaith_slurm.states import STATE_SIGNS

SEPARATOR = "=== Slurm job {id}, restart {restarts}"
LONGEST_NOTICE = 1000

_SEPARATOR = re.compile(SEPARATOR.format(id="([0-9]+)", restarts="([0-9]{1,9})"))
# Only the notice to the job counts. The one to a step gives no cause at the start of a grace.
_NOTICE = re.compile(r"\*\*\* JOB ([0-9]+) ON \S+ CANCELLED AT \S+(?: DUE TO ([^*,]*))?.* \*\*\*")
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
# Slurm 22.05 blames memory when a node has not yet reported to a controller that has restarted.
TRANSIENT_REFUSAL = re.compile(
    r"Unable to (create step|confirm allocation).*: "
    r"(Memory required by task|Unable to contact|Socket timed out|Zero Bytes|.*standby mode)"
)

NO_ROOM = re.compile(r"Unable to create step.*: Requested nodes are busy")


def read_batch_log(text: str, job: str, restarts: int) -> tuple[tuple[Sign, ...], str]:
    """Return the signs in one run's part of a batch log, and the last lines of its output.

    Every job that is submitted for an attempt writes to this log, duplicates even at the same time.
    """
    signs, output = [], []
    writer, restart, noticed = job, 0, False
    for line in text.splitlines():
        if separator := _SEPARATOR.search(line):
            if (writer := separator[1]) == job:
                restart, noticed = int(separator[2]), False
        elif notice := _NOTICE.search(line[-LONGEST_NOTICE:]):
            if notice[1] != job:
                continue
            # A run gets one notice. A second is a later run's, whose separator met a full disk.
            if noticed:
                restart += 1
            noticed = True
            state = _STATES.get((notice[2] or "").upper().strip())
            if state and restart == restarts:
                signs.append(STATE_SIGNS[state])
        elif (writer, restart) == (job, restarts):
            output.append(line)
    return tuple(signs), _last_lines("\n".join(output))


def read_step_log(text: str) -> tuple[tuple[Sign, ...], str]:
    signs = [
        Sign(cause=Cause.NODE_LOST, detail=f"srun could not reach {node}", node=node)
        for node in map("".join, _UNREACHABLE.findall(text))
    ]
    if _OUT_OF_MEMORY.search(text):
        signs.append(Sign(cause=Cause.OUT_OF_MEMORY, detail="Slurm killed a process for memory"))
    return tuple(signs), _last_lines(text)


def _last_lines(text: str) -> str:
    lines = [line for line in text.splitlines() if line.strip() and "***" not in line]
    return "; ".join(lines[-3:])[-400:]
