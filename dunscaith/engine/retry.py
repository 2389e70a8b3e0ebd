"""Tries a call again at once, for a process whose job is ending and that has no later chance."""

from collections.abc import Iterator
from datetime import timedelta

from dunscaith.engine.host import Host

# A controller that is down takes longer than this over one call, so it is asked only once.
BRIEFLY = timedelta(seconds=5)
# In seconds.
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 30


def tries(host: Host, patience: timedelta = BRIEFLY) -> Iterator[int]:
    """Yield the number of each try, after ever longer pauses, until patience runs out."""
    limit, pause, number = host.monotonic() + patience.total_seconds(), FIRST_PAUSE, 0
    yield number
    while host.monotonic() + pause < limit:
        host.sleep(pause)
        yield (number := number + 1)
        pause = min(pause * 1.5, LONGEST_PAUSE)
