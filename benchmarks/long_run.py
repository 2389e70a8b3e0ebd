"""One long run under each launcher, on a busy cluster and through the same series of faults."""

import argparse
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise, product
from statistics import median

from benchmarks.jobs.saves import last_whole_step
from benchmarks.launchers import LAUNCHERS
from benchmarks.trial import Step, breaks, fresh_cluster, steps, steps_lost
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
# A fault has stopped the training within so many seconds, and any save for it is done within these.
ONSET, LAST_SAVE = 10, 60


@dataclass
class Loss:
    fault: str
    struck_at: float
    seconds_stopped: float = 0
    steps: int = 0


@dataclass
class Result:
    kept_steps: int
    seconds_a_step: float
    losses: list
    resubmitted: int
    # The share of kept steps by `dunscaith report`, and by our own count over the same time.
    shares: tuple | None = None


def schedule(seed, seconds):
    """Each fault comes in the first half of its share of the run."""
    dice = random.Random(seed)
    share = seconds / (len(DECK) + 0.5)
    order = dice.sample(DECK, len(DECK))
    return [((at + 0.3 + dice.random() / 2) * share, fault) for at, fault in enumerate(order)]


def charge(losses, done, pace):
    """Add each break in the training to the loss of the last fault before it."""
    for last, resumed in breaks(done):
        if earlier := [each for each in losses if each.struck_at < resumed.at]:
            earlier[-1].seconds_stopped += resumed.at - last.at - pace
            earlier[-1].steps += steps_lost(last, resumed)


class LongRun:
    def __init__(self, launcher, cluster, home, seed):
        self.launcher, self.cluster, self.home = LAUNCHERS[launcher], cluster, home
        self.load, self.losses, self.resubmitted = random.Random(seed), [], 0
        self.lost, self.struck = None, 0

    def live(self, faults, seconds, save_steps):
        (self.home / "long-run").write_text(str(save_steps))
        self.submit()
        began = wait_for(lambda: steps(self.home), "the trainer to start", 300)[0].at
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
        return self.count(began + seconds)

    def count(self, end):
        done = [each for each in steps(self.home) if each.at <= end]
        pace, kept = median(b.at - a.at for a, b in pairwise(done)), done[-1].number
        if not self.is_training() or end - self.struck < ONSET:
            kept = min(kept, self.next_resume(done[-1].at))
            done.append(Step(kept, kept + 1, end + pace))
        charge(self.losses, done, pace)
        shares = self.compare_with_report(pace) if hasattr(self.launcher, "flags") else None
        return Result(kept, pace, self.losses, self.resubmitted, shares)

    def next_resume(self, after):
        """Return the step that the job goes on from, or would once it ran again."""

        def resumed():
            return next((b for _, b in breaks(steps(self.home)) if b.at > after), None)

        with suppress(TimeoutError):
            return wait_for(resumed, timeout=LAST_SAVE).resumed_from
        return last_whole_step(self.home / "saves")

    def compare_with_report(self, pace):
        """The report's time begins at the submit, and so does this count."""
        try:
            wait_for(self.is_training, timeout=300)
        except TimeoutError:
            return None
        self.cluster.run("dunscaith", "cancel", self.job)
        wait_for(lambda: not self.queue("hpc", "RUNNING,COMPLETING"), "its last save", 300)
        total = json.loads(self.cluster.run("dunscaith", "report", "--json").stdout)["total"]
        print(total["splitSeconds"], self.launcher.says(self.cluster, self.job), flush=True)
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
        self.struck = time.time()
        self.losses.append(Loss(fault, self.struck))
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
        is_silent = is_old and time.time() - steps(self.home)[-1].at > SILENCE
        is_gone = not any(each.startswith(("RUNNING", "PENDING", "COMPLETING")) for each in states)
        if is_silent or is_gone:
            self.cluster.run("scancel", "--me")
            self.submit()
            self.resubmitted += 1

    def is_exposed(self):
        done = steps(self.home)
        (first, last, _), since = done[-1], sum(each.at > self.struck for each in done)
        is_settled = self.is_training() and min(last - first, since) >= LEAST_STEPS
        return is_settled and self.queue("hpc", "RUNNING")

    def is_training(self):
        return time.time() - steps(self.home)[-1].at < 3

    def queue(self, user, states, fields="%i"):
        options = ("--noheader", f"--user={user}", f"--states={states}", f"--format={fields}")
        return self.cluster.run("squeue", *options).stdout.split()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=25)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", nargs="+", default=[*LAUNCHERS], help="launchers")
    parser.add_argument("--save-steps", type=int, nargs="+", default=[10], help="a run for each")
    parser.add_argument("--clusters", type=int, default=6, help="at once")
    options = parser.parse_args()
    seconds = options.minutes * 60
    faults = schedule(options.seed, seconds)
    print(", ".join(f"{fault} at {at:.0f} s" for at, fault in faults), flush=True)

    def run(turn, save_steps, launcher):
        time.sleep(turn % options.clusters * STAGGER)
        with fresh_cluster() as (cluster, home):
            return LongRun(launcher, cluster, home, options.seed).live(faults, seconds, save_steps)

    cells = [*product(options.save_steps, options.only)]
    with ThreadPoolExecutor(options.clusters) as pool:
        runs = [pool.submit(run, turn, *cell) for turn, cell in enumerate(cells)]
    titles = "Saves every | Share kept | Seconds lost | Faults met | Submitted again"
    print(f"\n| | {titles} |\n{'|---' * 6}|")
    for cell, outcome in zip(cells, runs, strict=True):
        if error := outcome.exception():
            print(f"{cell} failed: {error!r}")
        else:
            report(*cell, outcome.result(), seconds)
    sys.exit(any(each.exception() for each in runs))


def report(save_steps, launcher, result, seconds):
    pace = result.seconds_a_step
    rest = lost = seconds - result.kept_steps * pace
    figures = f"{1 - lost / seconds:.1%} | {lost:.0f} | {len(result.losses)} | {result.resubmitted}"
    print(f"| {launcher} | {save_steps} | {figures} |")
    for loss in result.losses:
        own = loss.seconds_stopped + loss.steps * pace
        rest -= own
        parts = f"stopped for {loss.seconds_stopped:.1f} s, {loss.steps} steps lost"
        print(f"  {loss.fault}: {own:.1f} s ({parts})")
    print(f"  saves and steps slower than the median of {pace:.3f} s: {rest:.1f} s")
    if result.shares:
        print("  kept by the report {:.1%}, by this count {:.1%}".format(*result.shares))


if __name__ == "__main__":
    main()
