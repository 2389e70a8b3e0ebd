"""One run of the trainer on a cluster of its own, with one fault."""

import shutil
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Lock

from benchmarks.launchers import LAUNCHERS
from tests.cluster.handle import Cluster, Site, wait_for

FAULTS = (
    *("crash", "host out-of-memory", "preemption, requeue mode", "preemption, cancel mode"),
    *("first node lost", "second node lost", "time limit", "hang"),
)
# The same faults, befalling Hugging Face's Trainer.
STOCK_FAULTS = tuple(f"{fault}, stock Trainer" for fault in (*FAULTS[2:4], "time limit"))
# The later one leaves time for the imports of a warm start. Both come five steps after a save.
FAULT_STEP, WARM_FAULT_STEP = 15, 45
# Seconds after which a job that has not resumed counts as not finished.
TIMEOUT = 720
# Starting is what loads the machine, so trials take turns at it.
STARTING = Lock()
SHAPE = ("--nodes=2", "--ntasks-per-node=1", "--mem=2G")


@dataclass
class Outcome:
    finished: bool
    says: str = ""
    steps_lost: int | None = None
    # To the first resumed step, from the fault and from when the urgent job left the nodes.
    seconds: float | None = None
    seconds_once_free: float | None = None


@contextmanager
def fresh_cluster(**site):
    with Cluster(Site(default_timers=True, **site)) as cluster:
        home = cluster.new_home()
        for path in Path(__file__).with_name("jobs").glob("[a-z]*"):
            shutil.copy(path, home)
        yield cluster, home


def steps(home):
    """Each step so far: the step that its run resumed from, its number and its time."""
    lines = (home / "steps").read_text().splitlines() if (home / "steps").exists() else []
    return [(int(first), int(step), float(at)) for first, step, at in map(str.split, lines)]


def run_trial(launcher, fault):
    partition, minutes = "spot" if "cancel" in fault else "batch", 2 if "limit" in fault else 30
    with ExitStack() as stack:
        with STARTING:
            cluster, home = stack.enter_context(fresh_cluster())
            if fault in STOCK_FAULTS:
                shutil.copy(home / "stock_trainer.py", home / "trainer.py")
            job = LAUNCHERS[launcher].submit(cluster, home, partition, minutes)
            wait_for(lambda: steps(home), "the trainer to start", 300)
        due = WARM_FAULT_STEP if launcher == "warm" else FAULT_STEP
        wait_for(lambda: len(steps(home)) >= due, "the trainer to go on", 120)
        began = inflict(cluster, home, fault)
        deadline = time.time() + TIMEOUT
        while time.time() < deadline and not is_over(cluster, home):
            time.sleep(2)
        if finished := (home / "finished").exists():
            with suppress(TimeoutError):
                wait_for(lambda: not queue(cluster), timeout=20)
        outcome = Outcome(finished, LAUNCHERS[launcher].says(cluster, job))
        return measure(outcome, home, began) if finished else outcome


def inflict(cluster, home, fault):
    """Returns when the fault struck, unless only the trainer knows."""
    if fault.startswith("preemption"):
        urgent = ("--partition=urgent", "--nodes=3", "--exclusive", "--output=/dev/null")
        began = time.time()
        cluster.run("sbatch", *urgent, "--wrap=sleep 2; date +%s.%N >free")
        return began
    if "node" in fault:
        node = "n1" if "first" in fault else "n2"
        cluster.run("pgrep", "--uid", "hpc", "--full", "[t]rainer.py|[s]ubmitit", host=node)
        began = time.time()
        cluster.kill(node)
        return began
    if not fault.startswith("time limit"):
        (home / fault.split("-")[-1]).touch()
    return None


def queue(cluster):
    return cluster.run("squeue", "--me", "--noheader", "--states=PD,R,CF").stdout


def is_over(cluster, home):
    if (home / "finished").exists():
        return True
    return not cluster.run("squeue", "--me", "--noheader").stdout


def measure(outcome, home, began):
    *_, (_, last_step, last_at) = (each for each in steps(home) if not each[0])
    resumed_from, _, resumed_at = next(each for each in steps(home) if each[0])
    if (home / "fault-time").exists():
        began = float((home / "fault-time").read_text())
    outcome.steps_lost, outcome.seconds = last_step - resumed_from, resumed_at - (began or last_at)
    if (home / "free").exists():
        outcome.seconds_once_free = resumed_at - float((home / "free").read_text())
    return outcome


def run_bare(command):
    """Seconds from a bare srun or sbatch to the trainer's first step, with torch in the cache."""
    with fresh_cluster() as (cluster, home):
        cluster.run("python", "-c", "import torch.distributed.run, torch._dynamo")
        (home / "start.sh").write_text("#!/bin/bash\ndate +%s.%N >began\nexec bash torchrun.sh\n")
        began = time.time()
        cluster.run("sbatch", *SHAPE, "start.sh")
        first_at = wait_for(lambda: steps(home), "the trainer to start", 300)[0][2]
        if command == "srun":
            began = float((home / "began").read_text())
        return Outcome(True, seconds=first_at - began)
