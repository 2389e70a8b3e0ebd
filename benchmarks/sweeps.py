"""What a sweep costs, beside submitit's `map_array`."""

import json
import os
import sys

from benchmarks.speed import timed
from benchmarks.trial import fresh_cluster
from tests.cluster.handle import wait_for

AT_ONCE = 8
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


def running(count, seconds, beside_submitit):
    with fresh_cluster(conf=CONF) as (cluster, home):
        flags = ("--wait", f"--set=extensions.sweep.maxRunning={AT_ONCE}")
        ours = timed(cluster, *submit(home, count, seconds, *flags), runs=1, timeout=7200)[0]
        wait_for(lambda: not cluster.run("squeue", "--noheader").stdout)
        names = cluster.run("sacct", "-nX", "--format=JobName%80").stdout.split()
        follow_ups = sum("follow-up" in name for name in names)
        print(f"{count:,} members of {seconds} s: {ours:.1f} s, {follow_ups} follow-ups ran")
        status(cluster, "finished")
        if beside_submitit:
            argv = ("python", "map_array.py", count, AT_ONCE, seconds, "wait")
            theirs = timed(cluster, *argv, runs=1)[0]
            print(f"  submitit: {theirs:.1f} s, ratio {ours / theirs:.2f}")


def main():
    os.umask(0o022)
    queueing(1000)
    queueing(10_000)
    running(100, 0, beside_submitit=True)
    running(100, 5, beside_submitit=True)
    running(1000, 0, beside_submitit=False)


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    main()
