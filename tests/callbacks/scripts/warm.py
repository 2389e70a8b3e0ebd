"""warm.py MODULE...: imports the modules once, then forks the ranks of each run on stdin."""

import gc
import importlib
import json
import os
import runpy
import signal
import sys


def become(script, variables, log):
    signal.alarm(240)
    os.environ.update(variables)
    os.chdir(os.path.dirname(log))
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.argv = [script]
    runpy.run_path(script, run_name="__main__")
    sys.exit()


for name in sys.argv[1:]:
    importlib.import_module(name)
gc.freeze()
for line in sys.stdin:
    pids = [os.fork() or become(*rank) for rank in json.loads(line)]
    print(
        json.dumps([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]), flush=True
    )
