"""How much longer a script takes than a job file to start its tasks, and to restart them."""

import statistics
import time

from tests.cluster.handle import Cluster, Site
from tests.cluster.researcher import Researcher

TRIALS = 9
# Each task notes when it starts. In the first attempt, rank 1 then notes when it crashes.
TASK = """
date +%s.%N >"start.$DISPATCH_ATTEMPT.$SLURM_PROCID"
[ "$DISPATCH_ATTEMPT" = 1 ] || exit 0
[ "$SLURM_PROCID" = 1 ] || exec sleep 600
sleep 2; date +%s.%N >crash; exit 3
"""


def trial(cluster, is_script):
    """Return the seconds from the claim, and from a crash, until both tasks run."""
    me = Researcher(cluster, cluster.new_home())
    (me.home / "task.sh").write_text(TASK)
    flags = ["--retry=preempted,node-lost", "--retry=non-zero-exit"]
    if is_script:
        job = me.submit_script("#SBATCH --nodes=2", "srun -K sh task.sh", flags=flags)
    else:
        job = me.submit(["sh", "task.sh"], nodes=2, flags=flags)
    assert job.await_end()["state"] == "succeeded"
    me.await_empty_queue()
    time.sleep(1)

    def latest(pattern):
        return max(float(path.read_text()) for path in me.home.glob(pattern))

    claimed = job.state.attempts[0].claim.at.timestamp()
    return latest("start.1.*") - claimed, latest("start.2.*") - latest("crash")


if __name__ == "__main__":
    with Cluster(Site(default_timers=True)) as cluster:
        for name, is_script in (("job file", False), ("script", True)):
            starts, restarts = zip(*(trial(cluster, is_script) for _ in range(TRIALS)), strict=True)
            start, restart = map(statistics.median, (starts, restarts))
            print(f"{name}: {start:.2f} s to start, {restart:.2f} s to restart")
