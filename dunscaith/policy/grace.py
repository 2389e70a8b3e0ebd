"""Chooses how long before its time limit an attempt is warned."""

from datetime import timedelta

from dunscaith.policy.rules import Policy
from dunscaith.spec.words import Cause

# The default grace is this share of the time limit, but at most LONGEST_DEFAULT.
SHARE, LONGEST_DEFAULT = 1 / 4, timedelta(minutes=10)
# After a save that was cut short the grace doubles, up to this share of the time limit.
LARGEST_SHARE = 3 / 4
# The grace is this many times what the measured steps and saves need, for those that take longer.
MARGIN = 1.5


def is_asked_for(policy: Policy) -> bool:
    """Tell whether the job sets grace or stopSignal, and so is warned whatever its command is."""
    return bool(policy.resilience.grace or policy.resilience.stop_signal)


def is_implied(policy: Policy) -> bool:
    """Tell whether another attempt follows the time limit, and so could use a save."""
    return policy.retries(Cause.TIME_LIMIT)


def default_grace(
    limit: timedelta | None, too_short: timedelta = timedelta(), measured: timedelta = timedelta()
) -> timedelta:
    """Return the grace for a time limit.

    `too_short` is a grace that an earlier save overran, and `measured` what a stop should take.
    """
    needed = max(2 * too_short, MARGIN * measured)
    if not limit:
        return max(LONGEST_DEFAULT, needed)
    return max(min(limit * SHARE, LONGEST_DEFAULT), min(needed, limit * LARGEST_SHARE))
