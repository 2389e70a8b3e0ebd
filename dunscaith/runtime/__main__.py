"""What a batch script runs: python -m dunscaith.runtime ROLE ROOT TOKEN [ATTEMPT].

With `format` in place of those, it prints the highest format of a job that it knows.
"""

import atexit
import gc
import sys

from dunscaith.errors import DunscaithError
from dunscaith.records.format import FORMAT
from dunscaith.supervisor.batch_script import say
from dunscaith.supervisor.main import main

if __name__ == "__main__":
    if sys.argv[1:] == ["format"]:
        print(FORMAT)
        sys.exit()
    atexit.register(gc.freeze)  # a last collection would only keep the nodes longer
    try:
        sys.exit(not main(*sys.argv[1:]))
    except (DunscaithError, OSError) as error:
        say(str(error))
        # The scheduler would take a shim's failure for its task's, and end the others.
        sys.exit(sys.argv[1] not in ("rescue", "heir"))
