"""warm.py MODULE...: imports the modules once, then forks the ranks of each run on stdin."""

import atexit
import gc
import importlib
import json
import os
import runpy
import signal
import sys

may_skip_unloading = False


@atexit.register
def skip_unloading():
    """End a run after the other exit handlers, since unloading a framework outlasts the run."""
    if may_skip_unloading:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


def become(script, variables, log):
    global may_skip_unloading
    signal.alarm(240)
    os.environ.update(variables)
    os.chdir(os.path.dirname(log))
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.argv = [script]
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise
    # Several ranks exit in full, because a thread of gloo's can abort them while they do.
    is_framework = os.path.basename(script).startswith("with_")
    may_skip_unloading = is_framework and "WORLD_SIZE" not in variables
    sys.exit()


for name in sys.argv[1:]:
    importlib.import_module(name)
gc.freeze()
for line in sys.stdin:
    pids = [os.fork() or become(*rank) for rank in json.loads(line)]
    print(
        json.dumps([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]), flush=True
    )
