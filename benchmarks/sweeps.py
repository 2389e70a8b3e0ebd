"""What a sweep costs, beside submitit's `map_array` and HyperQueue."""

import json
import os
import sys
from statistics import median

from benchmarks.speed import timed
from benchmarks.trial import fresh_cluster
from tests.cluster.handle import wait_for

AT_ONCE, GPUS_PER_NODE = 8, 2
SWEEP = "extensions.sweep"
CONF = ["MaxArraySize=10001", "MaxJobCount=200000"]


def submit(home, count, seconds, *flags):
    """The command that submits so many members, each of which sleeps so long."""
    sweep = {"namespace": "sweep", "grid": {"n": [*range(count)]}}
    extensions = [sweep, {"namespace": "slurm", "memory": "1G"}]
    command = ["sh", "-c", f"sleep {seconds}", "${n}"]
    job = {"command": command, "nodes": 1, "timeLimit": "5m", "extensions": extensions}
    (home / "sweep.json").write_text(json.dumps(job))
    return "dunscaith", "submit", "sweep.json", *flags


def status(cluster, label):
    seconds, _, megabytes = timed(cluster, "dunscaith", "status", "sweep", "--json", runs=3)
    print(f"  status, {label}: {seconds:.2f} s, {megabytes:.0f} MB")


def queueing(count):
    """With the partition down, so that nothing runs beside what is timed."""
    with fresh_cluster(conf=CONF) as (cluster, home):
        cluster.admin("scontrol", "update", "PartitionName=batch", "State=DOWN")
        ours, _, megabytes = timed(cluster, *submit(home, count, 0), runs=3)
        theirs, _, their_megabytes = timed(cluster, "python", "map_array.py", count, 16, 0, runs=3)
        print(f"{count:,} members:")
        print(f"  submit: {ours:.2f} s, {megabytes:.0f} MB; ", end="")
        print(f"submitit {theirs:.2f} s, {their_megabytes:.0f} MB")
        status(cluster, "queued")


def slurm_jobs(cluster, fields):
    """Wait for the queue to empty, and return these fields of each job since the last call."""
    wait_for(lambda: not cluster.run("squeue", "--noheader").stdout)
    text = cluster.run("sacct", "-nXP", "--duplicates", f"--format=JobIDRaw,{fields}").stdout
    known = vars(cluster).setdefault("known_jobs", set())
    rows = [row for row in (line.split("|") for line in text.splitlines()) if row[0] not in known]
    known.update(row[0] for row in rows)
    return [row[1:] for row in rows]


def running(count, seconds, names, runs):
    """In turns on one cluster, so that a change in the machine's speed strikes all."""
    with fresh_cluster(conf=CONF) as (cluster, home):
        ours = submit(home, count, seconds, "--wait", f"--set={SWEEP}.maxRunning={AT_ONCE}")
        script = f"python with_hyperqueue.py {count} {AT_ONCE} {seconds}"
        commands = {
            "packed": (*ours, f"--set={SWEEP}.pack=true"),
            "unpacked": ours,
            "submitit": ("python", "map_array.py", count, AT_ONCE, seconds, "wait"),
            # sbatch --wait would look only every few seconds.
            "HyperQueue": ("srun", "--cpus-per-task=4", "sh", "-c", script),
        }
        times, jobs = {name: [] for name in names}, {}
        for name in names * runs:
            times[name].append(timed(cluster, *commands[name], runs=1, timeout=7200)[0])
            jobs[name] = len(slurm_jobs(cluster, "State"))
        print(f"{count:,} members of {seconds} s:")
        for name, each in times.items():
            ratio = median(times["packed"]) / median(each)
            print(f"  {name}: {median(each):.1f} s of {[round(s, 1) for s in each]}, ", end="")
            print(f"{jobs[name]} Slurm jobs, packed takes {ratio:.2f} of that")


def on_whole_nodes(count, seconds):
    """With the default settings, and every job that held a GPU counted."""
    with fresh_cluster(conf=CONF, profile="whole-nodes") as (cluster, home):
        argv = submit(home, count, seconds, "--wait", "--set=gpusPerNode=1")
        took = timed(cluster, *argv, runs=1, timeout=7200)[0]
        jobs = slurm_jobs(cluster, "ElapsedRaw,NNodes")
        held = sum(int(elapsed) * int(nodes) * GPUS_PER_NODE for elapsed, nodes in jobs)
        print(f"{count} members of {seconds} s on whole nodes: {took:.0f} s, ", end="")
        print(f"{len(jobs)} Slurm jobs, {count * seconds / held:.1%} of the GPUs busy")


def main():
    os.umask(0o022)
    queueing(1000)
    queueing(10_000)
    running(100, 0, ["packed", "submitit", "HyperQueue", "unpacked"], runs=3)
    running(1000, 0, ["packed", "HyperQueue"], runs=1)
    on_whole_nodes(36, 30)


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    main()
