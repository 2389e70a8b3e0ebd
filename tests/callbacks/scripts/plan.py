"""What a test wants of a script: its options, and what befalls it at which moment."""

import json
import os
import signal
from pathlib import Path

PLAN = json.loads(os.environ["PLAN"])
RANK = int(os.environ.get("RANK", 0))


def reach(moment):
    """Notes the moment. Only the last rank is signalled, and a kill takes each that gets there."""
    if RANK == 0:
        with open("journal", "a") as journal:
            print(moment, file=journal)
    event = PLAN["at"].get(moment)
    if event == "file":
        Path(os.environ["DISPATCH_STOP_FILE"]).touch()
    elif event == "SIGKILL" or (event and int(os.environ.get("WORLD_SIZE", 1)) == RANK + 1):
        os.kill(os.getpid(), signal.Signals[event])


def note_handlers():
    caught = [each.name for each in (signal.SIGTERM, signal.SIGUSR1) if signal.getsignal(each)]
    reach(" ".join(["handlers", *caught]))
