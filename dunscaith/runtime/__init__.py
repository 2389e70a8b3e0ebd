"""What queued and running jobs call by path, so no file directly in this folder can move.

Run from the installation, by the job's `python`:
    __main__.py       the batch script's process, which becomes one of the package `supervisor`
    visitor.py        the process that `dunscaith exec` starts on a node

The supervisor copies the others into the job's record, so that an upgrade does not change them
under a job. Where the record root is mounted noexec, the installed files are used, and a shim of an
earlier release may then start them.

Started by a shim, in front of the user's command or beside it:
    worker.sh         runs in place of each torchrun worker, to log it and report its exit code
    enter.sh          the first process in a container image
    shell/            makes the user's shell scripts fail when a program in them fails
    gate.py           a proxy that requires the API key, in front of a model server

The warm restart, which runs in the user's own Python, 3.9 or later:
    waiting.py        a process that has imported `preload`, and later becomes the program
    keeper.py         its parent, which decides whether a warm start is safe
    stand_in.py       starts in the command's place, and hands over to the waiting process
    sitecustomize.py  inside a cold start: notes what the program does before its imports
    warm_check.py     inside a warm start: starts again cold if the program behaves otherwise
"""

import gc

from dunscaith.imports import demote_python_path

demote_python_path()
# Starting makes many objects and little garbage, and a sweep starts a supervisor for each member.
gc.set_threshold(100_000)
