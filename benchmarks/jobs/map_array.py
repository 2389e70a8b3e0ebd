"""map_array.py COUNT AT_ONCE SECONDS [wait]: one submitit array of tasks that sleep."""

import os
import sys

import submitit

if __name__ == "__main__":
    count, at_once, seconds = map(int, sys.argv[1:4])
    executor = submitit.AutoExecutor("submitit-logs")
    executor.update_parameters(slurm_array_parallelism=at_once, mem_gb=1, timeout_min=5)
    jobs = executor.map_array(os.system, [f"sleep {seconds}"] * count)
    if sys.argv[4:]:
        assert [job.result() for job in jobs] == [0] * count
