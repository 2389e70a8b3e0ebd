"""What `dunscaith exec` runs on a node: one more command, set up as the task's was."""

from __future__ import annotations

import os
import signal
import sys

from dunscaith.node.command import Command
from dunscaith.node.failure import NotStartedError
from dunscaith.node.protocol import Place

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Config


def enter(config: Config, node: str, node_rank: str, *words: str) -> int:
    """Becomes the command, or returns the exit code that a shell would."""
    if os.isatty(0):
        config["entrance"] = config["terminalEntrance"]
    elif container := config["container"]:  # which may be removed before the visit ends
        config["entrance"] = container["visitors"]
    # What setup prints must not get into the command's output, nor its traps undo the task's setup.
    config["setup"] = ["{ trap() { :; }", *config["setup"], "} >&2"] if config["setup"] else []
    # The login node's launcher was given none of the job's variables.
    os.environ.update({**config["inherited"], **os.environ})
    rank = int(node_rank)
    command = Command(config, Place(config, node, rank, rank * config["tasksPerNode"], 0))
    try:
        command.enter_work_dir()
        command.read_secrets()
    except (NotStartedError, OSError) as error:
        sys.exit(f"the pod cannot be entered: {error}")
    terminal = {"TERM": os.environ["TERM"]} if "TERM" in os.environ else {}
    argv, environment = command.dress(list(words), terminal, os.devnull)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], argv, environment)
    except OSError as error:
        print(f"{argv[0]} cannot be run: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
