"""The growing intervals of every poll and retry."""

from collections.abc import Iterator
from datetime import timedelta

from dunscaith.engine.host import Host

# A controller that is down takes longer than this over one call, so it is asked only once.
BRIEF_TIMEOUT = timedelta(seconds=5)
# In seconds.
FIRST_RETRY_INTERVAL, LONGEST_INTERVAL = 0.05, 30


def backoff(
    first: float, longest: float = LONGEST_INTERVAL, factor: float = 1.5
) -> Iterator[float]:
    """Yield intervals in seconds without end, each `factor` times the last, up to `longest`."""
    while True:
        yield first
        first = min(first * factor, longest)


def tries(host: Host, timeout: timedelta = BRIEF_TIMEOUT) -> Iterator[int]:
    """Yield 0, 1, 2... with a growing sleep in between, until the timeout.

    This is for a call that cannot be left to a later pass.
    """
    deadline = host.monotonic() + timeout.total_seconds()
    yield 0
    for number, interval in enumerate(backoff(FIRST_RETRY_INTERVAL), 1):
        if host.monotonic() + interval >= deadline:
            return
        host.sleep(interval)
        yield number
