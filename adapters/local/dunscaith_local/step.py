"""The local srun, which starts an attempt's tasks and waits for them.

Usage: step.py TASKS-PER-NODE NODE,NODE... COMMAND...
"""

import os
import signal
import subprocess
import sys


def main(tasks_per_node: str, nodes: str, *command: str) -> int:
    # The tasks get the job's signals themselves, and must be waited for while they save.
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    tasks: list[subprocess.Popen[bytes]] = []
    for node_rank, node in enumerate(nodes.split(",")):
        for local in range(int(tasks_per_node)):
            place = {"TASK": len(tasks), "LOCAL_TASK": local, "NODE_RANK": node_rank, "NODE": node}
            env = {f"DUNSCAITH_LOCAL_{name}": str(value) for name, value in place.items()}
            env["DUNSCAITH_LOCAL_ADDRESS"] = "localhost"
            tasks.append(subprocess.Popen(command, env=os.environ | env))
    codes = [task.wait() for task in tasks]
    return any(codes)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
