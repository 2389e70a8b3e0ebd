"""with_hyperqueue.py COUNT AT_ONCE SECONDS: tasks that sleep, with the server in the same job."""

import sys

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

if __name__ == "__main__":
    count, at_once, seconds = map(int, sys.argv[1:4])
    with LocalCluster(worker_config=WorkerConfig(cores=at_once)) as cluster:
        job, client = Job(default_workdir="hyperqueue-logs"), cluster.client()
        for _ in range(count):
            job.program(["sh", "-c", f"sleep {seconds}"])
        client.wait_for_jobs([client.submit(job)])
