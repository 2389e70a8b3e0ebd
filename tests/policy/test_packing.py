"""How packs are sized, and which members may start in what is left of one."""

from dataclasses import replace
from datetime import timedelta

import pytest

from dunscaith.policy.evidence import Note
from dunscaith.policy.pack_notes import LONGEST, of_member, with_member
from dunscaith.policy.packing import Room, has_time, is_worth_packing, next_pack
from dunscaith.spec.words import Cause

MINUTE, HOUR = timedelta(minutes=1), timedelta(hours=1)


def sized(room, wanted, members=None, limit=HOUR, packs=0, nodes=0):
    members = members or wanted
    return next_pack("k", room, limit, wanted=wanted, members=members, packs=packs, nodes=nodes)


SHAPES = {
    "one node, though more are wanted": (Room(8, 50), 20, {}, (1, 8)),
    "no larger than is wanted": (Room(8, 50), 3, {}, (1, 3)),
    "but all of a whole node": (Room(8, 50, whole_nodes=True), 3, {}, (1, 8)),
    "all nodes in the only job": (Room(8, 50, jobs=1), 16, {}, (2, 8)),
    "and evenly": (Room(8, 50, jobs=1), 10, {}, (2, 5)),
    "one job is left for the follow-up job": (Room(8, 50, jobs=3), 32, {}, (2, 8)),
    "no more nodes than there are": (Room(2, 3, jobs=1), 16, {}, (3, 2)),
    "within a limit on each job": (Room(8, 50, per_job=4, jobs=1), 16, {}, (1, 4)),
    "no job is left": (Room(8, 50, jobs=1), 8, {"packs": 1}, None),
    "no node is left": (Room(2, 3), 8, {"packs": 3, "nodes": 3}, None),
}


@pytest.mark.parametrize(("room", "wanted", "more", "expected"), SHAPES.values(), ids=SHAPES)
def test_the_shape_of_the_next_pack(room, wanted, more, expected):
    pack = sized(room, wanted, **more)
    assert (pack and (pack.nodes, pack.per_node)) == expected


@pytest.mark.parametrize(
    ("limit", "members", "longest", "expected"),
    [
        (HOUR, 4, None, HOUR + 2 * MINUTE),
        (HOUR, 12, None, 3 * HOUR + 2 * MINUTE),
        (HOUR, 4000, None, 24 * HOUR),
        (HOUR, 4000, 4 * HOUR, 4 * HOUR),
        (48 * HOUR, 40, None, 48 * HOUR + MINUTE),
        (48 * HOUR, 40, 48 * HOUR, 48 * HOUR),
        (timedelta(), 40, HOUR, timedelta()),
    ],
)
def test_a_pack_asks_for_the_time_that_its_members_may_need(limit, members, longest, expected):
    assert sized(Room(4, 1, longest=longest), 4, members, limit).time_limit == expected


def test_a_pack_adds_its_own_memory_only_where_a_node_has_it():
    memories = [sized(Room(4, 1, memory=1000, node_memory=n), 4).memory for n in (4000, 4100, 9000)]
    assert memories == [4000, 4100, 4192]


@pytest.mark.parametrize(
    ("limit", "left", "grace", "expected"),
    [
        (60, 60, None, True),
        (60, 59, None, False),
        (60, 20, 10, True),
        (60, 19, 10, False),
        (0, 540, None, True),
        (0, 539, None, False),
    ],
)
def test_a_member_starts_if_it_can_finish_or_a_rule_carries_it_on(limit, left, grace, expected):
    grace = grace and grace * MINUTE
    assert has_time(limit * MINUTE, left * MINUTE, 10 * HOUR, grace) is expected


@pytest.mark.parametrize(
    ("room", "whole_nodes", "expected"),
    [
        (Room(4, 9), False, False),
        (Room(4, 9), True, True),
        (Room(1, 9), True, False),
        (Room(1, 9, jobs=15), False, True),
        (Room(4, 9, jobs=16), False, False),
    ],
)
def test_packs_are_the_default_where_jobs_would_waste_nodes_or_wait(room, whole_nodes, expected):
    assert is_worth_packing(replace(room, whole_nodes=whole_nodes), 16) is expected


def test_a_note_on_a_pack_speaks_for_one_attempt_of_one_member():
    won, lost = Note(attempt=1, succeeded=True), Note(attempt=2, cause=Cause.PREEMPTED, clean=True)
    text = with_member(with_member("", 1, won), 11, lost)
    notes = [of_member(text, *each) for each in ((1, 1), (11, 2), (1, 2), (11, 1), (2, 1))]
    assert notes == [won.text, lost.text, "", "", ""]
    for index in range(100, 200):
        text = with_member(text, index, won)
    assert len(text) <= LONGEST
    assert of_member(text, 199, 1) == won.text
