"""Which nodes are used, and which are left out."""

from datetime import UTC, datetime

import pytest

from dunscaith.policy.evidence import Ending, Failure, TaskReport
from dunscaith.policy.nodes import BadNodes, bad_nodes, broken_nodes, choose, shape


def crash(node, cause="non-zero-exit", **kind):
    failure = Failure(node=node, rank=0, exit_code=1, at=datetime.now(UTC), log="", **kind)
    return Ending(cause=cause, detail="", failure=failure)


def lost(node):
    return Ending(cause="node-lost", detail="", bad_nodes=(node,))


@pytest.mark.parametrize(
    ("endings", "expected"),
    [
        ([crash("a")], BadNodes()),
        ([crash("a"), crash("b"), crash("a")], BadNodes()),
        ([crash("a"), crash("a")], BadNodes(suspect=("a",))),
        ([crash("a", "preempted"), crash("a", "preempted")], BadNodes()),
        ([lost("a"), lost("b"), lost("a")], BadNodes(broken=("a", "b"))),
    ],
)
def test_who_is_bad(endings, expected):
    assert bad_nodes([(each, ()) for each in endings]) == expected


@pytest.mark.parametrize(
    ("tasks", "suspect"),
    [
        ("a:failed b:killed", "b"),
        ("a:failed b:failed c:killed", "c"),
        ("a:failed b:failed:outlived", "b"),
        ("a:failed b:killed c:killed", ""),
        ("a:failed b:failed", ""),
        ("a:failed a:killed", "a"),
    ],
)
def test_a_rank_that_gives_up_on_a_peer_is_not_to_blame(tasks, suspect):
    reports = [
        TaskReport(task=number, node=node, outcome=outcome, outlived=bool(more))
        for number, (node, outcome, *more) in enumerate(each.split(":") for each in tasks.split())
    ]
    assert bad_nodes([(crash("a", follows_peer=True), reports)] * 2).suspect == tuple(suspect)


@pytest.mark.parametrize(
    ("count", "bad", "expected"),
    [
        (2, BadNodes(), "ab"),
        (1, BadNodes(), "b"),
        (2, BadNodes(broken=("b",)), "ac"),
        (2, BadNodes(broken=("a",), suspect=("b",)), "bc"),
        (3, BadNodes(suspect=("b",)), "abc"),
    ],
)
def test_the_nodes_of_an_allocation(count, bad, expected):
    assert choose("abc", count, bad, supervisor="a") == tuple(expected)


@pytest.mark.parametrize(
    ("count", "spares", "bad", "expected"),
    [
        (1, 0, BadNodes(("a",), ("b",)), (["a", "b"], 0)),
        (2, 0, BadNodes(("a", "b")), (["a"], 0)),
        (3, 0, BadNodes(("a",), ("b",)), ([], 0)),
        (2, 1, BadNodes(("a",)), (["a"], 0)),
        (2, 1, BadNodes(suspect=("a",)), ([], 1)),
        (2, 0, BadNodes(("down",)), ([], 0)),
    ],
)
def test_never_so_many_are_left_out_that_the_job_cannot_start(count, spares, bad, expected):
    assert shape(["a", "b", "c"], count, spares, bad) == expected


def unhealthy(node):
    return Ending(cause="launch-failed", detail="", bad_nodes=(node,))


@pytest.mark.parametrize(
    ("endings", "broken"),
    [
        ([crash("a"), crash("a")], ""),
        ([lost("a"), lost("b"), lost("a")], "aba"),
        ([unhealthy("a")], "a"),
        ([unhealthy("a"), unhealthy("b")], ""),
        ([unhealthy("a"), unhealthy("b"), Ending(cause=None, detail="")], "ab"),
    ],
)
def test_a_report_counts_only_what_has_not_followed_the_job(endings, broken):
    assert "".join(broken_nodes(endings)) == broken
