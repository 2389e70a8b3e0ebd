"""Decides when an attempt's tasks are surely dead, so that the next attempt may start."""

from datetime import datetime, timedelta

from dunscaith.frozen import frozen
from dunscaith.node.protocol import SLACK
from dunscaith.policy.rules import Policy

# The time allowed between the end of a lease and the death of the processes that it covered.
MARGIN = timedelta(seconds=2)


@frozen
class Tasks:
    """What is known of the tasks of an attempt that is over."""

    # Each has reported, or the supervisor has seen them all die.
    seen_dead: bool = False
    # The scheduler may still be running them.
    in_queue: bool = False
    # The latest time at which the supervisor can have answered a shim, if it is known to have
    # stopped.
    last_answer: datetime | None = None
    # When an heir, whose lease bounds those of all other shims, gave up on the supervisor.
    given_up: datetime | None = None


def lease(policy: Policy) -> timedelta:
    """Return the longest time from the last answer that a shim gets to the death of its task."""
    return policy.resilience.node_timeout + MARGIN


def time_to_live(tasks: Tasks, policy: Policy, now: datetime) -> timedelta | None:
    """Return how much longer the tasks may live, or None if only more evidence can tell."""
    if tasks.seen_dead:
        return timedelta()
    if not policy.leased:
        return None if tasks.in_queue else timedelta()
    # The scheduler gives a node up without knowing that it is dead, so only the lease tells.
    ends = [tasks.last_answer + lease(policy)] if tasks.last_answer else []
    ends += [tasks.given_up + timedelta(seconds=SLACK) + MARGIN] if tasks.given_up else []
    return max(min(ends) - now, timedelta()) if ends else None
