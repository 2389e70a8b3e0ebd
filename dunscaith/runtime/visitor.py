"""What `exec` runs on a node: python -m dunscaith.runtime.visitor ORDERS NODE RANK COMMAND..."""

import json
import os
import signal
import sys

from dunscaith.runtime.shim import NotStartedError, Task


def main(path: str, node: str, node_rank: str, *command: str) -> None:
    with open(path) as file:
        orders = json.load(file)
    if os.isatty(0):
        orders["entrance"] = orders["terminalEntrance"]
    # What setup prints must not get into the visitor's output.
    orders["setup"] = ["{ :", *orders["setup"], "} >&2"] if orders["setup"] else []
    place = {"node": node, "node_rank": node_rank, "launcher_address": "", "local_task": "0"}
    task = Task(
        orders, lambda: None, place | {"task": str(int(node_rank) * orders["tasksPerNode"])}
    )
    task.settle_in()
    terminal = {"TERM": os.environ["TERM"]} if "TERM" in os.environ else {}
    argv, environment = task.dress(list(command), terminal, os.devnull)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], argv, environment)
    except OSError as error:
        print(f"{argv[0]} cannot be run: {error.strerror}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (NotStartedError, OSError) as error:
        sys.exit(f"the pod cannot be entered: {error}")
