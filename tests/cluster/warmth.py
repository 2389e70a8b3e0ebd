"""A trainer that first writes down all that it can tell of its start: warmth.py ACT...

`heavy`, the module to preload, marks the journal once its process is waiting for the go.
"""

import sys

IS_WARM = "heavy" in sys.modules
AT_START = sorted(globals())

import json  # noqa: E402
import os  # noqa: E402
import resource  # noqa: E402
import signal  # noqa: E402
from pathlib import Path  # noqa: E402

import trainer  # noqa: E402


def kind_of(number):
    name = os.readlink(f"/proc/self/fd/{number}")
    return name.partition(":")[0].replace(f"/{trainer.ATTEMPT}/", "/N/")


if __name__ == "__main__":
    seen = {
        "names": [__name__, __file__, __package__, __spec__ and __spec__.name, AT_START],
        "loader": type(__loader__).__name__,
        "isMain": vars(sys.modules["__main__"]) is globals(),
        "argv": [sys.argv, getattr(sys, "orig_argv", None)],
        "path": sys.path,
        "python": [sys.executable, str(sys.flags), sys.stdout.write_through, sys.stdout.encoding],
        "cwd": os.getcwd(),
        "signals": {each.name: str(signal.getsignal(each)) for each in signal.Signals},
        "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, ())),
        "umask": os.umask(0o022),
        "limits": resource.getrlimit(resource.RLIMIT_NOFILE),
        "cpus": sorted(os.sched_getaffinity(0)),
        "oomScore": Path("/proc/self/oom_score_adj").read_text(),
        "streams": [kind_of(number) for number in range(3)],
        "warm": IS_WARM,
    }
    trainer.mark("seen", json.dumps(seen))
    trainer.main(*sys.argv[1:])
