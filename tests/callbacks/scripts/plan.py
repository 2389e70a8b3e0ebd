"""What a test wants of a script: its options, and what befalls it at which moment."""

import json
import multiprocessing
import os
import signal
import subprocess
import time
from pathlib import Path

PLAN = json.loads(os.environ["PLAN"])
RANK = int(os.environ.get("RANK", 0))
# The script then has no callback, and does not resume unless its plan says so.
UNEDITED = "UNEDITED" in os.environ
# Each rank's `out` is then on a disk of its own.
OUT = f"disk-{RANK}/out" if PLAN.get("own_disks") else PLAN.get("out", "out")


def reach(moment):
    """Notes the moment. Only the last rank is signalled, and a kill takes each that gets there."""
    if RANK == 0:
        with open("journal", "a") as journal:
            print(moment, file=journal)
    event, _, rank = PLAN["at"].get(moment, "").partition(" on rank ")
    if rank:
        if int(rank) == RANK:
            befall(event)
        return
    if event == "file":
        Path(os.environ["DISPATCH_STOP_FILE"]).touch()
    elif event == "SIGTERM to all":
        pids = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
        subprocess.run(["sh", "-c", 'kill "$@"', "sh", *map(str, pids)], check=True)
        for child in multiprocessing.active_children():
            child.join(0.5)
    elif event == "crash":
        raise RuntimeError("the loss is not a number")
    elif event == "stop":
        Path(os.environ["DISPATCH_STOP_FILE"]).touch()
        if int(os.environ.get("WORLD_SIZE", 1)) == RANK + 1:
            signal.raise_signal(signal.SIGTERM)
    elif event == "SIGKILL" or (event and int(os.environ.get("WORLD_SIZE", 1)) == RANK + 1):
        os.kill(os.getpid(), signal.Signals[event])


def befall(event):
    if event == "crash":
        raise RuntimeError("the loss is not a number")
    if event in ("hang", "pause"):  # until the test ends it
        Path("hung").touch()
        while os.path.exists("hung"):
            time.sleep(0.05)
    if event != "pause":
        os.kill(os.getpid(), signal.SIGKILL)


def note_weights(model):
    """Note this rank's part of them, where FSDP or DeepSpeed has split them."""
    parts = (getattr(each, "ds_tensor", each) for each in model.parameters())
    numbers = [getattr(each, "_local_tensor", each).tolist() for each in parts]
    Path(f"weights-{RANK}").write_text(json.dumps(numbers))


def note_handlers():
    caught = [each.name for each in (signal.SIGTERM, signal.SIGUSR1) if signal.getsignal(each)]
    reach(" ".join(["handlers", *caught]))


def note_rates(optimizer, *_):
    if (group := optimizer.param_groups[0])["lr"]:  # a sharded load makes its state with rate 0
        reach(f"rates {group['lr']:.4g} {group['weight_decay']}")


if PLAN.get("notes_rates"):
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    register_optimizer_step_pre_hook(note_rates)
