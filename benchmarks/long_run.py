"""One long run under each launcher, on a busy cluster and through the same series of faults."""

import argparse
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from benchmarks.launchers import LAUNCHERS
from benchmarks.trial import fresh_cluster, steps
from tests.cluster.handle import wait_for

DECK = ("crash", "crash", "crash", "memory", "hang", "preemption", "first node")
# All in seconds. The launchers' turns are so far apart that they seldom restart together.
STAGGER = 25
URGENT_JOB = 20
# A fault that is due waits until the job has made so many steps since it last started.
LEAST_STEPS = 40
# The owner looks in this often, and submits again if the job is gone or has long been silent.
VISITS, SILENCE = 300, 120
# So many jobs of other people are always waiting.
BACKLOG = 3


@dataclass
class Result:
    kept_seconds: float
    met: list
    resubmitted: int
    # The share of kept steps by `dunscaith report`, and by our own count over the same time.
    shares: tuple | None = None


def schedule(seed, seconds):
    """Each fault comes in the first half of its share of the run."""
    dice = random.Random(seed)
    share = seconds / (len(DECK) + 0.5)
    order = dice.sample(DECK, len(DECK))
    return [((at + 0.3 + dice.random() / 2) * share, fault) for at, fault in enumerate(order)]


class LongRun:
    def __init__(self, launcher, cluster, home, seed):
        self.launcher, self.cluster, self.home = LAUNCHERS[launcher], cluster, home
        self.load, self.met, self.resubmitted = random.Random(seed), [], 0
        self.lost, self.struck = None, 0

    def live(self, faults, seconds):
        (self.home / "endless").touch()
        self.submit()
        began = wait_for(lambda: steps(self.home), "the trainer to start", 300)[0][2]
        faults, visits = [*faults], [*range(VISITS, seconds, VISITS)]
        while (age := time.time() - began) < seconds:
            if faults and faults[0][0] <= age and self.is_exposed():
                self.strike(faults.pop(0)[1])
            if visits and visits[0] <= age:
                visits.pop(0)
                self.visit()
            self.repair()
            self.keep_busy()
            time.sleep(3)
        done = [each for each in steps(self.home) if each[2] <= began + seconds]
        pace = median(b[2] - a[2] for a, b in pairwise(done))
        # What is not being trained on at the end goes back to its last save.
        kept = done[-1][1] if self.is_training() else done[-1][1] // 10 * 10
        shares = self.compare_with_report(pace) if hasattr(self.launcher, "flags") else None
        return Result(kept * pace, self.met, self.resubmitted, shares)

    def compare_with_report(self, pace):
        """The report's time begins at the submit, and so does this count."""
        wait_for(self.is_training, "training to go on", 600)
        self.cluster.run("dunscaith", "cancel", self.job)
        self.cluster.run("dunscaith", "wait", self.job, check=False, timeout=300)
        total = json.loads(self.cluster.run("dunscaith", "report", "--json").stdout)["total"]
        print(total["splitSeconds"], flush=True)
        _, last, at = steps(self.home)[-1]
        own = last * pace / (at - self.submitted_at)
        return total["splitSeconds"]["keptSteps"] / total["wallSeconds"], own

    def submit(self):
        self.submitted_at = time.time()
        self.job = self.launcher.submit(self.cluster, self.home, "batch", 120)

    def keep_busy(self):
        for _ in range(BACKLOG - len(self.queue("ops", "PENDING"))):
            nodes, seconds = self.load.choice([1, 1, 2]), self.load.randint(20, 60)
            options = (f"--nodes={nodes}", "--time=2", "--exclusive", "--output=/dev/null")
            self.cluster.run("sbatch", *options, f"--wrap=sleep {seconds}", user="ops")

    def strike(self, fault):
        self.met.append(fault)
        self.struck = time.time()
        if fault == "preemption":
            urgent = ("--partition=urgent", "--nodes=2-3", "--exclusive", "--output=/dev/null")
            self.cluster.run("sbatch", *urgent, f"--wrap=sleep {URGENT_JOB}", user="ops")
        elif fault == "first node":
            self.lost = self.queue("hpc", "RUNNING", "%B")[0]
            self.cluster.kill(self.lost)
        else:
            (self.home / fault).touch()

    def repair(self):
        """A lost node is back as soon as Slurm has given it up."""
        if self.lost and "down" in self.cluster.run("sinfo", "-hn", self.lost, "-o%T").stdout:
            self.cluster.boot(self.lost)
            resume = ("scontrol", "update", f"NodeName={self.lost}", "State=RESUME")
            self.cluster.admin(*resume, check=False)
            self.lost = None

    def visit(self):
        states = self.queue("hpc", "all", "%T,%M")
        ages = [each.partition(",")[2] for each in states if each.startswith("RUNNING")]
        is_old = any(int(age.split(":")[-2]) * 60 >= SILENCE for age in ages)
        is_silent = is_old and time.time() - steps(self.home)[-1][2] > SILENCE
        is_gone = not any(each.startswith(("RUNNING", "PENDING", "COMPLETING")) for each in states)
        if is_silent or is_gone:
            self.cluster.run("scancel", "--me")
            self.submit()
            self.resubmitted += 1

    def is_exposed(self):
        done = steps(self.home)
        (first, last, _), since = done[-1], sum(each[2] > self.struck for each in done)
        is_settled = self.is_training() and min(last - first, since) >= LEAST_STEPS
        return is_settled and self.queue("hpc", "RUNNING")

    def is_training(self):
        return time.time() - steps(self.home)[-1][2] < 3

    def queue(self, user, states, fields="%i"):
        options = ("--noheader", f"--user={user}", f"--states={states}", f"--format={fields}")
        return self.cluster.run("squeue", *options).stdout.split()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=25)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", nargs="+", default=[*LAUNCHERS], help="launchers")
    options = parser.parse_args()
    seconds = options.minutes * 60
    faults = schedule(options.seed, seconds)
    print(", ".join(f"{fault} at {at:.0f} s" for at, fault in faults), flush=True)

    def run(turn, launcher):
        time.sleep(turn * STAGGER)
        with fresh_cluster() as (cluster, home):
            return LongRun(launcher, cluster, home, options.seed).live(faults, seconds)

    with ThreadPoolExecutor(len(options.only)) as pool:
        runs = [pool.submit(run, *each) for each in enumerate(options.only)]
        print(
            "\n| | Share kept | Seconds lost | Faults met | Submitted again |",
            "|---" * 5 + "|",
            sep="\n",
        )
        for launcher, result in zip(options.only, (each.result() for each in runs), strict=True):
            kept = result.kept_seconds
            cells = (f"{kept / seconds:.0%}", f"{seconds - kept:.0f}", ", ".join(result.met))
            print(f"| {launcher} | {' | '.join(cells)} | {result.resubmitted} |", flush=True)
            if result.shares:
                print("  kept by the report {:.1%}, by this count {:.1%}".format(*result.shares))


if __name__ == "__main__":
    main()
