"""Whether an attempt's tasks are dead, which is what the next attempt waits for."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from dunscaith.node.protocol import SLACK
from dunscaith.policy.rules import Policy

# Between the end of a lease and the death of the processes that it covered.
MARGIN = timedelta(seconds=2)


@dataclass(frozen=True)
class Tasks:
    """What is known of the tasks of an attempt that is over."""

    # Each has reported, or the supervisor has seen them all die.
    seen_dead: bool = False
    # The scheduler may still be running them.
    in_queue: bool = False
    # When their supervisor last answered them at the latest, if it is known to have stopped.
    last_answer: datetime | None = None
    # When a shim gave the supervisor up whose lease binds those of all the others.
    given_up: datetime | None = None


def lease(policy: Policy) -> timedelta:
    """From the last answer that a shim had to the death of its task."""
    return policy.resilience.node_timeout + MARGIN


def time_to_live(tasks: Tasks, policy: Policy, now: datetime) -> timedelta | None:
    """Zero when the tasks are dead, and None when only more evidence can tell."""
    if tasks.seen_dead:
        return timedelta()
    if not policy.leased:
        return None if tasks.in_queue else timedelta()
    # The scheduler gives a node up without knowing that it is dead, so only the lease tells.
    ends = [tasks.last_answer + lease(policy)] if tasks.last_answer else []
    ends += [tasks.given_up + timedelta(seconds=SLACK) + MARGIN] if tasks.given_up else []
    return max(min(ends) - now, timedelta()) if ends else None
