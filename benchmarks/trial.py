"""One run of the trainer on a cluster of its own, with one fault."""

import shutil
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from threading import Lock
from typing import NamedTuple

from benchmarks.launchers import LAUNCHERS
from tests.cluster.handle import Cluster, Site, wait_for

FAULTS = (
    *("crash", "host out-of-memory", "preemption, requeue mode", "preemption, cancel mode"),
    *("first node lost", "second node lost", "time limit", "hang"),
)
# The later one leaves time for the imports of a warm start. Both come five steps after a save.
FAULT_STEP, WARM_FAULT_STEP = 15, 65
# Seconds after which a job that has not resumed counts as not finished. A launcher that has not
# seen a hang by the second has no way to, and waits out the 30 minutes of gloo's time-out.
TIMEOUT, HANG_TIMEOUT = 720, 180
# Starting is what loads the machine, so trials take turns at it.
STARTING = Lock()
SHAPE = ("--nodes=2", "--ntasks-per-node=1", "--mem=2G")


class Step(NamedTuple):
    resumed_from: int
    number: int
    at: float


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
    """Return each step that any rank has finished, with the time of the first to do so."""
    lines = (home / "steps").read_text().splitlines() if (home / "steps").exists() else []
    done = (Step(int(first), int(step), float(at)) for first, step, at in map(str.split, lines))
    return [next(ranks) for _, ranks in groupby(done, lambda step: step[:2])]


def breaks(done):
    """Return the last step before each restart, and the first after it."""
    return [(a, b) for a, b in pairwise(done) if b.number == b.resumed_from + 1]


def steps_lost(last, resumed):
    """Count the steps that are taken again. A rank may save a step and die before it records it."""
    return max(last.number - resumed.resumed_from, 0)


def run_trial(launcher, fault):
    partition, minutes = "spot" if "cancel" in fault else "batch", 2 if "limit" in fault else 30
    with ExitStack() as stack:
        with STARTING:
            cluster, home = stack.enter_context(fresh_cluster())
            job = LAUNCHERS[launcher].submit(cluster, home, partition, minutes)
            wait_for(lambda: steps(home), "the trainer to start", 300)
        due = WARM_FAULT_STEP if launcher == "warm" else FAULT_STEP
        wait_for(lambda: len(steps(home)) >= due, "the trainer to go on", 120)
        began = inflict(cluster, home, fault)
        deadline = time.time() + (HANG_TIMEOUT if fault == "hang" else TIMEOUT)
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
    if fault != "time limit":
        (home / fault.split("-")[-1]).touch()
    return None


def queue(cluster):
    return cluster.run("squeue", "--me", "--noheader", "--states=PD,R,CF").stdout


def is_over(cluster, home):
    if (home / "finished").exists():
        return True
    return not cluster.run("squeue", "--me", "--noheader").stdout


def measure(outcome, home, began):
    last, resumed = breaks(steps(home))[0]
    if (home / "fault-time").exists():
        began = float((home / "fault-time").read_text())
    outcome.steps_lost, outcome.seconds = steps_lost(last, resumed), resumed.at - (began or last.at)
    if (home / "free").exists():
        outcome.seconds_once_free = resumed.at - float((home / "free").read_text())
    return outcome


def run_bare(command):
    """Seconds from a bare srun or sbatch to the trainer's first step, with its imports cached."""
    with fresh_cluster() as (cluster, home):
        cluster.run("python", "-c", "import torch.distributed.run, transformers.trainer")
        (home / "start.sh").write_text("#!/bin/bash\ndate +%s.%N >began\nexec bash torchrun.sh\n")
        began = time.time()
        cluster.run("sbatch", *SHAPE, "start.sh")
        first_at = wait_for(lambda: steps(home), "the trainer to start", 300)[0].at
        if command == "srun":
            began = float((home / "began").read_text())
        return Outcome(True, seconds=first_at - began)
