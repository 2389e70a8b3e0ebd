"""Cause and history to decision."""

from datetime import UTC, datetime, timedelta

import pytest

from dunscaith.policy.decide import History, Situation, back_off, decide
from dunscaith.policy.evidence import Actor, Ending, Failure
from dunscaith.spec.words import Cause
from tests.policy.rules import policy

# What each action becomes, by cause. "-" is as written.
TABLE = """
               restart   requeue   resubmit  hold  escalate
preempted      resubmit  -         -         -     -
node-lost      resubmit  -         -         -     -
out-of-memory  -         -         -         -     -
time-limit     resubmit  -         -         -     -
non-zero-exit  -         -         -         -     -
launch-failed  -         -         -         -     -
no-capacity    resubmit  resubmit  -         -     -
requeued       resubmit  -         -         -     -
cancelled      resubmit  -         -         -     -
unknown        resubmit  resubmit  -         -     -
"""
ACTIONS, *ROWS = (line.split() for line in TABLE.strip().splitlines())
CELLS = [(row[0], *cell) for row in ROWS for cell in zip(ACTIONS, row[1:], strict=True)]
YOUNG, OLD = timedelta(seconds=59), timedelta(seconds=60)
GROWTH = {"growMemory": {"factor": 1.5, "max": "2000M"}}


def decision(cause, rules, history=None, situation=None, **ending):
    ending = Ending(cause=cause, detail="", **{"actor": Actor.USER, **ending})
    return decide(ending, rules, history or History(), situation or Situation())


def failure(code=1, **more):
    return Failure(node="n1", rank=0, exit_code=code, at=datetime.now(UTC), log="", **more)


@pytest.mark.parametrize(("cause", "action", "becomes"), CELLS)
def test_causes_by_actions(cause, action, becomes):
    made = decision(cause, policy(f"{cause} {action}"))
    assert (made.action, made.rule) == (action if becomes == "-" else becomes, 0)
    assert made.state == {"hold": "held", "escalate": "escalated"}.get(action, "pending")
    assert made.spends == (made.state == "pending")
    assert ("became" in made.note) == (becomes != "-")


@pytest.mark.parametrize("cause", Cause)
def test_a_cause_with_no_rule(cause):
    states = {"cancelled": "cancelled", "requeued": "pending"}
    made = decision(cause, policy())
    assert (made.state, made.spends) == (states.get(cause, "failed"), False)


@pytest.mark.parametrize("rules", [(), ("out-of-memory escalate",), ("out-of-memory restart",)])
def test_running_out_of_a_packs_share_of_memory_spends_nothing(rules):
    shared = Situation(shared_memory=True)
    made = decision("out-of-memory", policy(*rules), situation=shared)
    assert (made.state, made.action, made.spends) == ("pending", "resubmit", False)
    on_gpu = failure(gpu_out_of_memory=True)
    assert decision("out-of-memory", policy(), situation=shared, failure=on_gpu).state == "failed"


def test_success_needs_no_rule():
    assert decision(None, policy("unknown resubmit")).state == "succeeded"


def test_a_spare_lets_restart_follow_a_lost_node():
    assert decision("node-lost", policy("node-lost restart", spareNodes=1)).action == "restart"


@pytest.mark.parametrize(("spent", "state"), [({1: 1}, "pending"), ({1: 2}, "escalated")])
@pytest.mark.parametrize("cause", ["preempted", "node-lost"])
def test_a_rules_causes_share_its_budget(cause, spent, state):
    rules = policy("unknown resubmit", "preempted node-lost resubmit")
    assert decision(cause, rules, History(spent={0: 2, **spent})).state == state


@pytest.mark.parametrize(
    ("action", "situation", "expected"),
    [
        ("restart", Situation(restart_obstacle="gone"), ("resubmit", "pending", False)),
        ("requeue", Situation(requeue_obstacle="forgotten"), ("resubmit", "pending", False)),
        ("resubmit", Situation(already_requeued=True), ("requeue", "pending", True)),
        ("restart", Situation(holder=Actor.OWNER), ("resubmit", "held", False)),
        ("restart", Situation(holder=Actor.ADMINISTRATOR), ("escalate", "escalated", False)),
        ("hold", Situation(holder=Actor.ADMINISTRATOR), ("escalate", "escalated", False)),
    ],
)
def test_the_situation_changes_the_means(action, situation, expected):
    made = decision("non-zero-exit", policy(f"non-zero-exit {action}"), situation=situation)
    assert (made.action, made.state, made.done) == expected
    assert made.note


@pytest.mark.parametrize("actor", [Actor.ADMINISTRATOR, None])
@pytest.mark.parametrize("action", ["requeue", "resubmit", "hold"])
def test_a_cancel_that_may_be_an_administrators_is_never_undone(action, actor):
    assert decision("cancelled", policy(f"cancelled {action}"), actor=actor).state == "escalated"


def test_an_unexplained_restart_spends_the_requeue_rules_budget():
    rules, situation = (
        policy("held escalate", "preempted requeue"),
        Situation(already_requeued=True),
    )
    made = decision("requeued", rules, situation=situation, inferred=True)
    assert (made.rule, made.spends, made.done) == (1, True, True)


@pytest.mark.parametrize(
    ("lifetimes", "seconds"),
    [
        ([YOUNG], 0),
        ([OLD, YOUNG], 2),
        ([YOUNG] * 3, 4),
        ([YOUNG] * 9, 256),
        ([YOUNG] * 1000, 300),
        ([YOUNG, YOUNG, OLD], 0),
        ([YOUNG, YOUNG, OLD, YOUNG], 2),
    ],
)
def test_back_off(lifetimes, seconds):
    assert back_off(lifetimes) == seconds


@pytest.mark.parametrize(("count", "action"), [(5, "restart"), (6, "resubmit")])
def test_a_long_back_off_is_spent_in_the_queue(count, action):
    history = History(lifetimes=[YOUNG] * count)
    assert decision("non-zero-exit", policy("non-zero-exit restart"), history).action == action


@pytest.mark.parametrize(
    ("cause", "on_gpu", "memory", "expected"),
    [
        ("out-of-memory", False, 1000, ("resubmit", 1500)),
        ("out-of-memory", False, 1500, ("resubmit", 2000)),
        ("out-of-memory", False, 2000, ("restart", 2000)),
        ("out-of-memory", True, 1000, ("restart", 1000)),
        ("non-zero-exit", False, 1000, ("restart", 1000)),
    ],
)
def test_memory_grows_only_after_the_hosts_ran_out(cause, on_gpu, memory, expected):
    rules, first = policy(f"{cause} restart", **GROWTH), failure(gpu_out_of_memory=on_gpu)
    made = decision(cause, rules, History(memory=memory), failure=first)
    assert (made.action, made.memory) == expected


@pytest.mark.parametrize(
    ("cause", "code", "state"),
    [
        ("non-zero-exit", 64, "escalated"),
        ("non-zero-exit", 1, "pending"),
        ("out-of-memory", 64, "pending"),
    ],
)
def test_fatal_exit_codes(cause, code, state):
    rules = policy(f"{cause} restart", fatalExitCodes=[64])
    assert decision(cause, rules, failure=failure(code)).state == state


@pytest.mark.parametrize(
    ("cause", "state", "kept"),
    [("non-zero-exit", "failed", 60), ("out-of-memory", "failed", 60), ("preempted", "pending", 0)],
)
def test_debug_keeps_the_nodes_only_after_a_crash(cause, state, kept):
    made = decision(cause, policy(f"{cause} resubmit"), situation=Situation(debug_seconds=60))
    assert (made.state, made.kept_seconds) == (state, kept)


def test_a_loss_that_has_been_counted_needs_no_budget():
    rules, history = policy("node-lost resubmit"), History(spent={0: 99})
    assert decision("node-lost", rules, history).state == "escalated"
    again = decision("node-lost", rules, history, Situation(is_counted=True))
    assert (again.action, again.spends) == ("resubmit", False)


@pytest.mark.parametrize(
    ("cause", "state"),
    [("time-limit", "cancelled"), ("preempted", "failed"), ("non-zero-exit", "failed")],
)
def test_only_its_time_limit_is_the_due_end_of_a_job_that_stays_up(cause, state):
    assert decision(Cause(cause), policy(), situation=Situation(stays_up=True)).state == state


@pytest.mark.parametrize(("lifetime", "state"), [(OLD, "failed"), (timedelta(), "pending")])
def test_a_requeue_that_stood_in_for_a_follow_up_runs_no_command_twice(lifetime, state):
    history, situation = History(lifetimes=[lifetime]), Situation(already_requeued=True)
    rules = policy("time-limit resubmit")
    assert decision("requeued", rules, history, situation, inferred=True).state == state
