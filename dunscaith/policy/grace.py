"""Choose how long before its time limit an attempt is warned."""

from datetime import timedelta

from dunscaith.policy.rules import Policy
from dunscaith.spec.words import Action, Cause

# The default is this share of the time limit, up to the longest.
SHARE, LONGEST_DEFAULT = 1 / 4, timedelta(minutes=10)
# After a save that was cut short it doubles, up to this share.
LARGEST_SHARE = 3 / 4


def is_asked_for(policy: Policy) -> bool:
    """Say whether the job itself asks for the warning, which then comes whatever it runs."""
    return bool(policy.resilience.grace or policy.resilience.stop_signal)


def is_implied(policy: Policy) -> bool:
    """Say whether another attempt follows the time limit, and so could use a save."""
    position = policy.position(Cause.TIME_LIMIT)
    return position is not None and policy.rules[position].action is not Action.ESCALATE


def default_grace(limit: timedelta | None, too_short: timedelta = timedelta()) -> timedelta:
    """Fit the grace to a limit. `too_short` is one that an earlier attempt's save has outlasted."""
    if not limit:
        return max(LONGEST_DEFAULT, 2 * too_short)
    return max(min(limit * SHARE, LONGEST_DEFAULT), min(2 * too_short, limit * LARGEST_SHARE))
