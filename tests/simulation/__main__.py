"""python -m tests.simulation COUNT [FIRST]: live the histories of these seeds on all cores."""

import sys
from multiprocessing import Pool

from tests.simulation.history import live


def verdict(seed):
    try:
        live(seed)
    except AssertionError as broken:
        return str(broken)


def main(count, first=0):
    broken = 0
    with Pool() as pool:
        for trace in filter(None, pool.imap(verdict, range(first, first + count), 50)):
            print(trace.partition("\n")[0] if broken else trace, flush=True)
            broken += 1
    print(f"{count} histories, {broken} broke a guarantee")
    return bool(broken)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
