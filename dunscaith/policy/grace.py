"""Chooses how long before its time limit an attempt is warned."""

from datetime import timedelta

from dunscaith.policy.rules import Policy
from dunscaith.spec.words import Action, Cause

# The default grace is this share of the time limit, but at most LONGEST_DEFAULT.
SHARE, LONGEST_DEFAULT = 1 / 4, timedelta(minutes=10)
# After a save that was cut short the grace doubles, up to this share of the time limit.
LARGEST_SHARE = 3 / 4


def is_asked_for(policy: Policy) -> bool:
    """Tell whether the job sets grace or stopSignal, and so is warned whatever its command is."""
    return bool(policy.resilience.grace or policy.resilience.stop_signal)


def is_implied(policy: Policy) -> bool:
    """Tell whether another attempt follows the time limit, and so could use a save."""
    position = policy.position(Cause.TIME_LIMIT)
    return position is not None and policy.rules[position].action is not Action.ESCALATE


def default_grace(limit: timedelta | None, too_short: timedelta = timedelta()) -> timedelta:
    """Return the grace for a time limit. `too_short` is a grace that an earlier save overran."""
    if not limit:
        return max(LONGEST_DEFAULT, 2 * too_short)
    return max(min(limit * SHARE, LONGEST_DEFAULT), min(2 * too_short, limit * LARGEST_SHARE))
