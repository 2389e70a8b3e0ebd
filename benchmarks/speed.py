"""How long the commands take, beside the other launchers and on large roots."""

import json
import os
import re
import shutil
import sys
from datetime import UTC, datetime, timedelta
from statistics import median

from ulid import ULID

from benchmarks.trial import fresh_cluster
from dunscaith.records.root import Root
from tests.cluster.handle import wait_for
from tests.cluster.researcher import Researcher, rule
from tests.records.making import lived

RUNS = 7
# For `status`, where the difference is smaller than the scatter of a few runs.
TURNS = 41
TORCHX = ("torchx", "run", "-s", "slurm", "dist.ddp", "-j", "2x1", "--script", "trainer.py")
# Runs on the login host, so that entering it is not timed.
STOPWATCH = """
import json, os, subprocess, sys, time
start = time.monotonic()
process = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
for _ in range(24):
    process.stdout.readline()
screen = time.monotonic() - start
while process.stdout.read(65536):
    pass
_, status, usage = os.wait4(process.pid, 0)
assert status == 0
print(json.dumps([time.monotonic() - start, screen, usage.ru_maxrss / 1024]))
"""


def timed(cluster, *argv, runs=RUNS, timeout=900):
    """The medians of the seconds to the end and to the first screen, and of the megabytes."""
    answers = [cluster.run("python", "-c", STOPWATCH, *argv, timeout=timeout) for _ in range(runs)]
    return [median(each) for each in zip(*(json.loads(a.stdout) for a in answers), strict=True)]


def calls(cluster, home, *argv):
    """Calls that name a path under a job's record, and Slurm's commands that were run."""
    trace = ("strace", "-f", "-qq", "-e", "trace=%file", "-o", "trace")
    cluster.run(*trace, *argv, timeout=900)
    text = (home / "trace").read_text()
    return text.count("/jobs/"), re.findall(r'execve\("[^"]*/(s\w+)".* = 0', text)


def in_turns(cluster, count, *commands):
    """Each command's seconds, in turns, so that a change in the machine's speed strikes all."""
    turns = [[timed(cluster, *argv, runs=1)[0] for argv in commands] for _ in range(count)]
    return [*zip(*turns, strict=True)]


def beside_torchx(cluster, label, *overrides):
    submit = ("dunscaith", "submit", "job.yaml", *(f"--set={each}" for each in overrides))
    ours, theirs = map(median, seconds := in_turns(cluster, RUNS, submit, TORCHX))
    print(f"{label}: {ours:.3f} s, {seconds[0][0]:.3f} s at first, ", end="")
    print(f"TorchX {theirs:.3f} s, ratio {ours / theirs:.2f}")


def beside_submitit():
    """Both ask after the same job in turns, while it is pending and then while it runs."""
    with fresh_cluster() as (cluster, _):
        me = Researcher(cluster, cluster.new_home())
        cluster.admin("scontrol", "update", "PartitionName=batch", "State=DOWN")
        job = me.submit(["sleep", "600"], rule("preempted node-lost", "resubmit"), nodes=2)
        asks = f"import submitit; print(submitit.SlurmJob('.', '{job.slurm_id}').state)"
        both = (("dunscaith", "status", job.id), ("python", "-c", asks))
        for state in ("pending", "running"):
            wait_for(lambda state=state: job.state.state == state)
            ours, theirs = map(median, in_turns(cluster, TURNS, *both))
            print(f"status, {state}: {ours:.3f} s, ", end="")
            print(f"submitit {theirs:.3f} s, ratio {ours / theirs:.2f}")
            cluster.admin("scontrol", "update", "PartitionName=batch", "State=UP")


def under_rules(profile, *overrides):
    """The first submit learns the site's rule, and the others go by what it has learnt."""
    with fresh_cluster(profile=profile) as (cluster, _):
        cluster.admin("scontrol", "update", "PartitionName=batch", "State=DOWN")
        beside_torchx(cluster, f"submit under {profile}", *overrides)


def copy_job(source, job_id, replacements=()):
    target = source.with_name(job_id)
    for path in (path for path in source.rglob("*") if path.is_file()):
        text = path.read_text().replace(source.name, job_id)
        for old, new in replacements:
            text = text.replace(old, new)
        (target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        (target / path.relative_to(source)).write_text(text)


def add_finished(me, count):
    start = datetime.now(UTC) - timedelta(days=30)
    attempts = (60, 900, "preempted", "pending"), (60, 900, None, "succeeded")
    model = lived(me.root, *attempts, start=start)
    for _ in range(count - 1):
        copy_job(model.paths.directory, str(ULID.from_datetime(start)))


def add_unfinished(me, count):
    """Copies of one real job's record, each with a real pending job of its own."""
    model = me.submit(["true"], rule("preempted node-lost", "resubmit"))
    ids = [str(ULID()) for _ in range(count - 1)]
    script = 'while read -r id; do sbatch --parsable -J "job.$id-2" --wrap true; done'
    numbers = me.cluster.run("sh", "-c", script, input="\n".join(ids) + "\n", timeout=900).stdout
    for job_id, number in zip(ids, numbers.split(), strict=True):
        copy_job(model.record.paths.directory, job_id, [(f'"{model.slurm_id}"', f'"{number}"')])
        Root(me.root, "benchmark").paths.marker(job_id, 1).touch()


def at_scale(me, unfinished, finished):
    cluster, home = me.cluster, me.home
    cluster.admin("chown", "-R", "hpc:", me.root)
    print(f"{unfinished:,} unfinished beside {finished:,} finished:")
    for command, jobs in (("reconcile", unfinished), ("list", unfinished + finished)):
        seconds, screen, megabytes = timed(cluster, "dunscaith", command, runs=3)
        count, asked = calls(cluster, home, "dunscaith", command)
        first = f" (first screen {screen:.2f} s)" * (command == "list")
        print(
            f"  {command}: {seconds:.2f} s{first}, {megabytes:.0f} MB, "
            f"{count / jobs:.1f} file-system calls a job, asked {' '.join(asked)}"
        )


def long_log(me):
    job = lived(me.root, (1, 1, None, "succeeded"))
    log = job.paths.attempt(1).logs / "n1.task-0.log"
    log.parent.mkdir(parents=True)
    seconds = []
    for size in (0, 5 << 30):
        with log.open("wb") as file:
            file.seek(size)  # a hole, which takes as long to read as text that is in the cache
            file.write(b"\nstep 1000 loss 0.1234" * 100)
        seconds.append(timed(me.cluster, "dunscaith", "logs", job.id, "--tail", 10)[0])
    print("logs --tail: {:.3f} s on a small log, {:.3f} s on 5 GB".format(*seconds))


def main():
    if not shutil.which("strace"):
        sys.exit("Counting file-system calls needs strace.")
    os.umask(0o022)
    under_rules("gpu-required", "gpusPerNode=1")
    under_rules("routing")
    beside_submitit()
    with fresh_cluster(conf=["MaxJobCount=20000"]) as (cluster, _):
        cluster.admin("scontrol", "update", "PartitionName=batch", "State=DOWN")
        beside_torchx(cluster, "submit")
        cluster.run("scancel", "--me")
        long_log(Researcher(cluster, cluster.new_home()))
        me = Researcher(cluster, cluster.new_home())
        total = 0
        for count in (1000, 9000):
            me.watch()
            add_unfinished(me, count)
            if not total:
                cluster.admin("chown", "-R", "hpc:", me.root)
                print(
                    f"reconcile, none finished: {timed(cluster, 'dunscaith', 'reconcile')[0]:.2f} s"
                )
            add_finished(me, 10 * count)
            total += count
            at_scale(me, total, 10 * total)
        shutil.rmtree(me.root)  # takes longer than a cluster is given to stop


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    main()
