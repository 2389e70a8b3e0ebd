"""Live the histories of a range of seeds, and list each that breaks a guarantee."""

import argparse
import gc
import signal
import sys
from collections import Counter
from multiprocessing import Pool
from traceback import format_exc

from tests.simulation.excuses import EXCUSES
from tests.simulation.history import live
from tests.simulation.world import require

# Seconds of processor time, after which a history is taken to be in an endless loop.
LONGEST_HISTORY = 60


def verdict(seed):
    """Return the history's trace if it breaks a guarantee, and the excuses that it used."""
    signal.setitimer(signal.ITIMER_VIRTUAL, LONGEST_HISTORY)
    try:
        return None, [*live(seed).excused]
    except AssertionError as broken:
        return str(broken), []
    except Exception as error:
        return f"seed {seed}: the simulation itself crashes: {error!r}\n{format_exc()}", []


def prepare_worker():
    signal.signal(signal.SIGVTALRM, lambda *_: require(False, "the history never ends"))
    gc.freeze()
    gc.set_threshold(50_000, 5, 5)


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    parser.add_argument("count", type=int, help="how many seeds; 1 also prints a failure's trace")
    parser.add_argument("first", type=int, nargs="?", default=0, help="the first seed")
    parser.add_argument("-j", "--jobs", type=int, help="how many processes; by default one a core")
    options, broken, excused = parser.parse_args(), 0, Counter()
    seeds = range(options.first, options.first + options.count)
    # Histories leave memory behind, so each worker is replaced after a thousand of them.
    with Pool(options.jobs, prepare_worker, maxtasksperchild=20) as pool:
        for done, (trace, names) in enumerate(pool.imap(verdict, seeds, 50), 1):
            if done % 5000 == 0:
                print(f"{done} lived", file=sys.stderr, flush=True)
            excused.update(names)
            if trace:
                print(trace if len(seeds) == 1 else trace.partition("\n")[0], flush=True)
                broken += 1
    print(f"{'EXCUSE':<30} {'SECONDS':>7} {'HISTORIES':>9}  LIMIT")
    for each in EXCUSES:
        print(f"{each.name:<30} {each.seconds:>7} {excused[each.name]:>9}  {each.limit}")
    print(f"{len(seeds)} histories from seed {seeds.start}, {broken} broke a guarantee")
    return bool(broken)


if __name__ == "__main__":
    sys.exit(main())
