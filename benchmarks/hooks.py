"""What the hooks add to the start of a Python, and to a step of 100 ms on two nodes."""

import json
from statistics import mean, median

from benchmarks.trial import fresh_cluster
from tests.cluster.researcher import Researcher, rule

STEP = 0.1


def main():
    with fresh_cluster() as (cluster, home):
        me, keys = Researcher(cluster, home), {"env": {"OMP_NUM_THREADS": "1"}}
        me.submit(["python", "starts.py"]).await_end(300)
        hooked, plain = map(median, json.loads((home / "starts.json").read_text()))
        print(
            f"A start takes {hooked * 1000:.1f} ms with the hooks, and {plain * 1000:.1f} without"
        )
        for kind in ("loop", "Trainer", "Lightning"):
            command = ["torchrun", "watched.py", kind]
            me.submit(command, rule("preempted", "resubmit"), nodes=2, **keys).await_end(300)
            for rank in (0, 1):
                for what, calls in json.loads((home / f"calls-{rank}.json").read_text()).items():
                    share = mean(calls) / STEP
                    print(f"{kind}, rank {rank}, {what}: {share:.3%} of {len(calls)} steps")


if __name__ == "__main__":
    main()
