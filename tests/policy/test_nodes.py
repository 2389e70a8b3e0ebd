"""Which nodes are used, and which are left out."""

from datetime import UTC, datetime

import pytest

from dunscaith.policy.evidence import Ending, Failure
from dunscaith.policy.nodes import BadNodes, bad_nodes, choose, shape


def crash(node):
    failure = Failure(node=node, rank=0, exit_code=1, at=datetime.now(UTC), log="")
    return Ending(cause="non-zero-exit", detail="", failure=failure)


def lost(node):
    return Ending(cause="node-lost", detail="", bad_nodes=(node,))


@pytest.mark.parametrize(
    ("endings", "expected"),
    [
        ([crash("a")], BadNodes()),
        ([crash("a"), crash("b"), crash("a")], BadNodes()),
        ([crash("a"), crash("a")], BadNodes(suspect=("a",))),
        ([lost("a"), lost("b"), lost("a")], BadNodes(broken=("a", "b"))),
    ],
)
def test_who_is_bad(endings, expected):
    assert bad_nodes([(each, ()) for each in endings]) == expected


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
