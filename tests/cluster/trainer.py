"""A stand-in for a training script, which needs no torch: trainer.py ACT...

The first act is for attempt 1, the second for attempt 2, and the last for all later ones. An act
that ends in @N is for rank N, and the other ranks train. In `journal/` each task leaves its marks:
files named ATTEMPT.RANK.MARK. It runs on Python 3.9 too.

    done      exit 0
    train     run until `journal/finish` exists; on a stop signal, save and exit 0
    save:S    the same, but a save takes S seconds
    finish    the same, but create the done file when told to stop
    spill     the same, but the disk is full
    poll      the same, but with no handler: it stops when the stop file exists
    deaf      run, and ignore stop signals
    stock     run, and die of a stop signal
    crash:N   once all ranks are there, exit N
    trip      train until `journal/trip` exists, then exit 3
    eat       take 400 MB
    gpu       fail as PyTorch does when a GPU's memory is full
    hang      print one line and sleep
"""

import fcntl
import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

JOURNAL = Path(__file__).with_name("journal")
JOB, ATTEMPT = os.environ["DISPATCH_JOB_ID"], int(os.environ["DISPATCH_ATTEMPT"])
RANK = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
WORLD = int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS", 1))
GPU_ERROR = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a"
signals = []


def mark(name, text=""):
    draft = JOURNAL / f".{os.urandom(8).hex()}"
    draft.write_text(text)
    draft.replace(JOURNAL / f"{ATTEMPT}.{RANK}.{name}")


def check_alone():
    """Each task locks its attempt's file for life, in the kernel that the hosts share."""
    try:
        (JOURNAL / f"once.{JOB}.{ATTEMPT}.{RANK}").touch(exist_ok=False)
    except FileExistsError:
        mark("violation", f"attempt {ATTEMPT} ran twice")
    mine = JOURNAL / f"lock.{JOB}.{ATTEMPT}"
    fcntl.flock(os.open(mine, os.O_CREAT), fcntl.LOCK_SH)
    with open(JOURNAL / "checking", "w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        for other in set(JOURNAL.glob(f"lock.{JOB}.*")) - {mine}:
            with open(other) as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    mark("violation", f"attempt {ATTEMPT} started beside {other.name}")


def on_signal(number, frame):
    signals.append([signal.Signals(number).name, time.time()])
    mark("signals", json.dumps(signals))


def train(until="finish", heeds=True):
    step = 0
    while not ((JOURNAL / until).exists() or (signals and heeds)):
        step += 1
        print(f"attempt {ATTEMPT} rank {RANK} step {step}")
        time.sleep(0.2)


def meet():
    while len(list(JOURNAL.glob(f"{ATTEMPT}.*.started"))) < WORLD:
        time.sleep(0.05)


def main(*acts):
    act, _, rank = acts[min(ATTEMPT, len(acts)) - 1].partition("@")
    act, _, number = (act if rank in ("", str(RANK)) else "train").partition(":")
    for each in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(each, signal.SIG_DFL if act in ("poll", "stock") else on_signal)
    check_alone()
    place = {"node": socket.gethostname(), "pid": os.getpid(), "cwd": os.getcwd()}
    mark("started", json.dumps({**place, "at": time.time(), "env": dict(os.environ)}))
    print(f"attempt {ATTEMPT} rank {RANK} starts")
    if act in ("train", "save", "finish", "spill"):
        train()
        time.sleep(float(number or 0))
        print("saving")
        if act == "spill":
            Path("/dev/full").write_text("weights")
        if directory := os.environ.get("DISPATCH_CHECKPOINT"):
            Path(directory, "weights").write_text(str(ATTEMPT))
        if act == "finish":
            Path(os.environ["DISPATCH_DONE_FILE"]).touch()
        mark("saved")
    elif act == "poll":
        train(until=os.environ["DISPATCH_STOP_FILE"])
        mark("saved")
    elif act in ("deaf", "stock"):
        train(heeds=False)
    elif act == "crash":
        meet()
        print("the loss is not a number", file=sys.stderr)
        sys.exit(int(number))
    elif act == "trip":
        train(until="trip")
        sys.exit(3)
    elif act == "eat":
        meet()
        print(len(b"x" * 400_000_000))
    elif act == "gpu":
        meet()
        sys.exit(f"Traceback (most recent call last):\n{GPU_ERROR}")
    elif act == "hang":
        time.sleep(600)


if __name__ == "__main__":
    main(*sys.argv[1:])
    # Without cgroups Slurm sends SIGTERM twice, and Python drops its handlers as it exits.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
