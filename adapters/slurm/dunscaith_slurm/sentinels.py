"""The lines of a batch script that leave a sentinel on every node of a job with spares.

Such a job is submitted with --no-kill, so Slurm keeps its allocation when the first node is lost.
The script therefore starts the sentinels before anything that could stall, Python included. Each is
a shell that reads a heartbeat from srun's input, and runs dunscaith only when that falls silent.
"""

import shlex

from dunscaith_slurm.variables import NARROWING, TASK_SHAPE

# All in seconds.
HEARTBEAT_INTERVAL = 2
SILENCE = 6
# Before each start of Python. When a job ends as usual, Slurm's signal comes within this time.
DELAY = 3
# Before srun is tried again. It fails for as long as Slurm counts on a node that is dead.
RETRY_INTERVAL = 20
MOST_TRIES = 60

# Slurm may signal this shell alone, and kills its child as soon as it has exited.
_WAIT = (
    "trap 'kill $! 2>/dev/null; wait; exit' TERM; trap '' HUP INT USR1 USR2; while :; do "
    f'while read -rt {SILENCE}; do :; done; sleep {DELAY} & wait; "$@" <&0 & wait; done'
)


def lines(srun: str, sentinel: str) -> list[str]:
    """Return the batch script's lines that start the sentinels. Both arguments are shell text."""
    # The counts are exact, since a range of nodes crashes the controller of Slurm 22.05.
    return [
        "# Slurm keeps the other nodes if this one is lost, so each gets a process that can act.",
        f"for _ in {{1..{MOST_TRIES}}}; do",
        f"  unset {' '.join(dict.fromkeys((*TASK_SHAPE, *NARROWING)))}",
        f"  while kill -0 $$ && echo; do sleep {HEARTBEAT_INTERVAL}; done |",
        f"    {srun} \\",
        '    --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" -- \\',
        f"    bash -c {shlex.quote(_WAIT)} sentinel {sentinel}",
        f"  sleep {RETRY_INTERVAL} && kill -0 $$ || break",
        '  SLURM_JOB_NUM_NODES=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%D | tail -n 1)',
        "done </dev/null &>/dev/null &",
        "",
    ]
