"""map_array.py COUNT AT_ONCE [wait]: as many empty tasks as one submitit array."""

import os
import sys

import submitit

if __name__ == "__main__":
    count, at_once = map(int, sys.argv[1:3])
    executor = submitit.AutoExecutor("submitit-logs")
    executor.update_parameters(slurm_array_parallelism=at_once, mem_gb=1, timeout_min=5)
    jobs = executor.map_array(os.system, [f"true {number}" for number in range(count)])
    if sys.argv[3:]:
        assert [job.result() for job in jobs] == [0] * count
