"""Whether hangs are found and rightly blamed with no setting, and healthy runs left alone."""

import argparse
import json
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from benchmarks.trial import fresh_cluster
from tests import cluster as tests
from tests.cluster.researcher import Researcher, rule, story
from tests.cluster.test_rescues import KEYS, await_steps, taken

HANGS = ("sleep 86400", "hold-the-gil", "freeze")
TRAIN = ["torchrun", "troubled.py", "Trainer"]


@contextmanager
def researcher():
    with fresh_cluster() as (cluster, home):
        shutil.copy(Path(tests.__path__[0], "troubled.py"), home)
        yield Researcher(cluster, home)


def hang(seed, trials):
    """Return whether each hang was blamed on its rank, and the steps that it lost."""
    dice, results = random.Random(seed), []
    with researcher() as me:
        job = me.submit(TRAIN, rule("non-zero-exit", "restart", 99), **KEYS)
        await_steps(job, 1)
        for attempt in range(1, trials + 1):
            time.sleep(dice.uniform(30, 33))  # or the restarts would back off
            rank = dice.randrange(2)
            place = dice.choice(["forward", "callback"] if rank else ["forward"])
            event = dice.choice(HANGS)
            (me.home / f"{place}-{rank}").write_text(event)
            await_steps(job, attempt + 1)
            detail = job.status()["attempts"][attempt - 1]["detail"]
            lost = taken(me.home, attempt)[-1] + 1 - taken(me.home, attempt + 1)[0]
            print(f"rank {rank}, {event} in its {place}: {detail}; {lost} lost", flush=True)
            results.append((f"waited for rank {rank} " in detail, lost))
    return results


def pause(dice):
    """Draw a pause that is longer than the shortest limit, at a step where it is due."""
    ranks, seconds = dice.choice([[0], [1], [0, 1]]), dice.uniform(26, 34)
    step, phase_step = dice.randrange(3, 23), dice.choice([8, 16])
    how = dice.choice(["sleep", "compute"])
    kinds = [
        ["evaluation", phase_step, ranks, how],
        ["save", phase_step, [0], how],
        ["loader", step, ranks, how],
        ["callback", step, [0], how],
        ["forward", step, ranks, "compute"],
    ]
    return [*dice.choice(kinds), seconds]


def stay_healthy(seed, runs):
    """Return how many of the runs were ended. A job holds them all, each a training of its own."""
    dice = random.Random(seed)
    with researcher() as me:
        (me.home / "pauses.json").write_text(json.dumps([[pause(dice)] for _ in range(runs)]))
        job = me.submit([*TRAIN, str(runs)], rule("non-zero-exit", "restart", 99), **KEYS)
        status = job.await_end(120 * runs + 300)
        print(story(status), [each["detail"] for each in status["attempts"]], flush=True)
        assert status["state"] == "succeeded"
        return len(status["attempts"]) - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hangs", type=int, default=20)
    parser.add_argument("--healthy", type=int, default=100)
    parser.add_argument("--clusters", type=int, default=4, help="for each of the two")
    options = parser.parse_args()
    seeds = range(options.clusters)
    with ThreadPoolExecutor(2 * options.clusters) as pool:
        hangs = pool.map(hang, seeds, [options.hangs // options.clusters] * options.clusters)
        ended = pool.map(stay_healthy, seeds, [options.healthy // len(seeds)] * len(seeds))
        named, lost = zip(*(each for some in hangs for each in some), strict=True)
        print(f"{sum(named)} of {len(named)} hangs were named, and lost at most {max(lost)} steps")
        print(f"{sum(ended)} of {options.healthy} healthy runs were ended")


if __name__ == "__main__":
    main()
