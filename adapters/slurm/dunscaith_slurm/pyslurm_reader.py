"""Prints the jobs of the user whose uid it is given, in the columns of tables.QUEUE_FORMAT.

It is a process of its own because pyslurm can exit or crash the interpreter that imports it.
"""

import sys

import pyslurm


def main(uid: int) -> None:
    jobs = [job for job in pyslurm.Jobs.load().values() if job.user_id == uid]
    print("JOBID|STATE|")
    for job in jobs:
        times = (job.preempt_time, job.end_time)
        rest = (job.allocated_nodes or "", job.name, job.state_reason)
        print(job.id, job.state, job.requeue_count, *times, *rest, sep="|")


if __name__ == "__main__":
    main(int(sys.argv[1]))
