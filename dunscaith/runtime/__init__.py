"""What queued and running jobs call by path, so nothing here can move.

`__main__` starts the processes of the package `supervisor`. The scripts run on the nodes.
"""

import gc

from dunscaith.imports import demote_python_path

demote_python_path()
# Starting makes many objects and little garbage, and a sweep starts a supervisor for each member.
gc.set_threshold(100_000)
