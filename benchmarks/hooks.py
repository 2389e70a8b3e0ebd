"""What the hooks add to the start of a Python, and to a step of 100 ms on two nodes."""

import json
from statistics import mean, median

from benchmarks.trial import fresh_cluster
from tests.cluster.researcher import Researcher, rule

# A loop looks for its place in its first steps, so those are shown apart.
STEP, FIRST = 0.1, 5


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
                    first, share = sum(calls[:FIRST]) * 1000, mean(calls[FIRST:]) / STEP
                    print(f"{kind}, rank {rank}, {what}: {first:.0f} ms at first, then {share:.3%}")


if __name__ == "__main__":
    main()
