"""When an attempt's tasks are known to be dead."""

from datetime import timedelta

import pytest

from dunscaith.policy.lease import Tasks, lease, time_to_live
from tests.policy.rules import policy
from tests.policy.test_classify import at

LEASED = policy("node-lost resubmit", nodeTimeout="20s")
UNLEASED = policy("preempted resubmit")

# The time is second 100.
CASES = {
    "all have reported": (LEASED, Tasks(seen_dead=True, in_queue=True), 0),
    "all have reported, with no lease": (UNLEASED, Tasks(seen_dead=True, in_queue=True), 0),
    "the supervisor may still answer": (LEASED, Tasks(in_queue=True), None),
    "leaving the queue proves nothing": (LEASED, Tasks(), None),
    "the lease has just begun": (LEASED, Tasks(last_answer=at(100)), 22),
    "only its margin is left": (LEASED, Tasks(last_answer=at(80)), 2),
    "it has just run out": (LEASED, Tasks(last_answer=at(78)), 0),
    "it outranks the queue": (LEASED, Tasks(in_queue=True, last_answer=at(0)), 0),
    "the answer's clock was ahead": (LEASED, Tasks(last_answer=at(103)), 25),
    "an heir has given it up": (LEASED, Tasks(in_queue=True, given_up=at(100)), 3),
    "the earlier of the two counts": (LEASED, Tasks(last_answer=at(79), given_up=at(100)), 1),
    "with no lease silence kills none": (UNLEASED, Tasks(in_queue=True, last_answer=at(0)), None),
    "with no lease the queue decides": (UNLEASED, Tasks(last_answer=at(100)), 0),
    "an escalation needs no lease": (policy("node-lost escalate"), Tasks(), 0),
}


@pytest.mark.parametrize(("rules", "tasks", "seconds"), CASES.values(), ids=CASES)
def test_the_time_to_live(rules, tasks, seconds):
    expected = None if seconds is None else timedelta(seconds=seconds)
    assert time_to_live(tasks, rules, at(100)) == expected


def test_the_lease_follows_the_node_timeout():
    assert lease(policy(nodeTimeout="5m")) == timedelta(minutes=5, seconds=2)
