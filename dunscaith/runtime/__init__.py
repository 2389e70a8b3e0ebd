"""What runs on an allocation's first node, and in a follow-up job.

The batch script becomes the `supervisor`. For each of its `attempts` it makes a `claim` and runs a
`step`, whose shims are the package `node`. shim.py, visitor.py and the two shell scripts are called
by their paths, also by supervisors of earlier releases.
"""

import gc

from dunscaith.imports import demote_python_path

demote_python_path()
# Starting makes many objects and little garbage, and a sweep starts a supervisor for each member.
gc.set_threshold(100_000)
