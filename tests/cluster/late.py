"""late.py SCRIPT ARG...: runs an example, and holds rank 0's SIGTERM back for more than a step.

Only the first attempt idles in its steps.
"""

import os
import runpy
import signal
import sys
import threading
import time
from pathlib import Path


def hold_back():
    signal.sigwait([signal.SIGTERM])
    Path("held-back").touch()
    time.sleep(0.8)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    signal.raise_signal(signal.SIGTERM)


first = os.environ["DISPATCH_ATTEMPT"] == "1"
if first and os.environ["RANK"] == "0":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=hold_back, daemon=True).start()
if not first:
    time.sleep = lambda seconds, sleep=time.sleep: sleep(0 if seconds == 0.5 else seconds)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
