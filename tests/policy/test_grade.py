"""Rules and capabilities to grades."""

import pytest

from dunscaith.policy.grade import Capabilities, grade
from dunscaith.spec.words import Action, Cause
from tests.cluster.researcher import rule
from tests.policy.rules import policy

WATCHED = Capabilities(watcher=True)
NO_FOLLOW_UP = Capabilities(follow_up_obstacle="forbidden")
SAME_JOB = Capabilities(follow_up_obstacle="no sbatch", submit_from_compute=False, same_job=True)
ENFORCED = {
    "preempted": "requeue resubmit hold escalate",
    "node-lost": "requeue resubmit hold escalate",
    "out-of-memory": "restart requeue resubmit hold escalate",
    "time-limit": "requeue resubmit hold escalate",
    "non-zero-exit": "restart requeue resubmit hold escalate",
    "launch-failed": "restart requeue resubmit hold escalate",
    "no-capacity": "resubmit hold escalate",
    "held": "escalate",
    "released": "escalate",
    "requeued": "requeue hold escalate",
    "cancelled": "requeue resubmit hold escalate",
    "unknown": "resubmit hold escalate",
}


@pytest.mark.parametrize("action", Action)
@pytest.mark.parametrize("cause", Cause)
def test_twelve_causes_by_five_actions(cause, action):
    [grading] = grade(policy(f"{cause} {action}"), WATCHED)
    assert grading.grade == ("enforced" if action in ENFORCED[cause].split() else "unenforced")
    assert all(flaw.reason and flaw.remedy for flaw in grading.flaws)


@pytest.mark.parametrize(
    ("written", "here", "expected"),
    [
        ("preempted node-lost resubmit", Capabilities(), "enforced"),
        ("out-of-memory escalate", Capabilities(), "enforced"),
        ("out-of-memory escalate", Capabilities(memory_enforced=False), "unverified"),
        ("held escalate", Capabilities(), "unverified"),
        ("released escalate", Capabilities(), "unverified"),
        ("no-capacity escalate", Capabilities(), "unverified"),
        ("preempted hold", Capabilities(), "enforced"),
        (rule("preempted", "hold", **{"for": "1h"}), Capabilities(), "unverified"),
        (rule("preempted", "hold", **{"for": "1h"}), WATCHED, "enforced"),
        ("node-lost resubmit", NO_FOLLOW_UP, "unverified"),
        ("node-lost resubmit", SAME_JOB, "enforced"),
        ("preempted hold", SAME_JOB, "enforced"),
        ("unknown resubmit", SAME_JOB, "unverified"),
        ("non-zero-exit restart", NO_FOLLOW_UP, "enforced"),
        ("preempted resubmit", Capabilities(submit_from_compute=False), "unverified"),
        ("cancelled resubmit", Capabilities(accounting=False), "unverified"),
    ],
)
def test_the_cluster_decides_what_is_verified(written, here, expected):
    assert grade(policy(written), here)[0].grade == expected


def test_a_spare_enforces_restart_after_a_lost_node():
    assert grade(policy("node-lost restart", spareNodes=1), WATCHED)[0].grade == "enforced"


@pytest.mark.parametrize(
    ("action", "expected"), [("restart", "unenforced"), ("resubmit", "enforced")]
)
def test_a_spare_cannot_where_steps_need_the_first_node(action, expected):
    here = Capabilities(watcher=True, takeover_obstacle="a step manager")
    rules = policy(f"node-lost {action}", "non-zero-exit restart", spareNodes=1)
    assert [each.grade for each in grade(rules, here)] == [expected, "enforced"]


def test_what_an_unenforced_rule_becomes():
    [grading] = grade(policy("held preempted non-zero-exit restart"), WATCHED)
    assert [becomes for _, becomes in grading.becomes] == ["only recorded", "resubmit", "restart"]
