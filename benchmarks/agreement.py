"""What should_stop() adds to a step of 100 ms, with two gloo ranks on two nodes."""

import json
from statistics import mean, median

from benchmarks.trial import fresh_cluster
from tests.cluster.researcher import Researcher


def main():
    with fresh_cluster() as (cluster, home):
        command = ["torchrun", "voter.py"]
        job = Researcher(cluster, home).submit(command, nodes=2, env={"OMP_NUM_THREADS": "1"})
        job.await_end(300)
        for rank in (0, 1):
            calls = [each * 1000 for each in json.loads((home / f"calls-{rank}.json").read_text())]
            print(
                f"Rank {rank}, {len(calls)} calls: median {median(calls):.2f} ms, "
                f"mean {mean(calls):.2f} ms, which is {mean(calls) / 100:.2%} of a step"
            )


if __name__ == "__main__":
    main()
