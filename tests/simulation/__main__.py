"""Live the histories of a range of seeds, and list each that breaks a guarantee."""

import argparse
import gc
import sys
from multiprocessing import Pool

from tests.simulation.history import live


def verdict(seed):
    try:
        live(seed)
    except AssertionError as broken:
        return str(broken)
    except Exception as error:
        return f"seed {seed}: the simulation itself crashes: {error!r}"


def collect_less_often():
    gc.freeze()
    gc.set_threshold(50_000, 5, 5)


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    parser.add_argument("count", type=int, help="how many seeds; 1 also prints a failure's trace")
    parser.add_argument("first", type=int, nargs="?", default=0, help="the first seed")
    parser.add_argument("-j", "--jobs", type=int, help="how many processes; by default one a core")
    options, broken = parser.parse_args(), 0
    seeds = range(options.first, options.first + options.count)
    with Pool(options.jobs, collect_less_often) as pool:
        for trace in filter(None, pool.imap(verdict, seeds, 50)):
            print(trace if len(seeds) == 1 else trace.partition("\n")[0], flush=True)
            broken += 1
    print(f"{len(seeds)} histories from seed {seeds.start}, {broken} broke a guarantee")
    return bool(broken)


if __name__ == "__main__":
    sys.exit(main())
