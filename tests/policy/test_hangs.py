"""When pulses show a hang or a slow rank, and how often the clock saves."""

import pytest

from dunscaith.hooks.clock import best_interval
from dunscaith.policy.hangs import History, Pulse, find_hang, find_slow
from dunscaith.policy.training import seconds_between_faults
from dunscaith.spec.words import Cause

BEHIND = {"collectives": 25}
NONE, HEALTHY = (), None


def pulses(*ranks, seconds=25, **shared):
    """Give each rank a node, and half a second as its longest step."""
    usual = {"phase": "step", "longest": 0.5, "is_sure": True, "where": "step", "collectives": 26}
    usual |= dict.fromkeys(("quiet", "still", "calm"), seconds)
    usual |= {"can_rescue": True, "forward": None, **shared}
    return [(f"n{rank}", Pulse(rank=rank, **usual | own)) for rank, own in enumerate(ranks)]


HANGS = {
    "the lowest count is waited for": (pulses({}, BEHIND, {}), {}, (1,)),
    "so is a rank whose Python is stuck": (pulses({"collectives": None}, {}), {}, (0,)),
    "equal counts name nobody": (pulses({}, {}), {}, NONE),
    "nor does a majority": (pulses({}, BEHIND, BEHIND), {}, NONE),
    "one process": (pulses({}), {}, NONE),
    "too early": (pulses({}, BEHIND, seconds=19), {}, HEALTHY),
    "a step has been as slow before": (pulses({}, BEHIND, longest=6), {}, HEALTHY),
    "in an earlier attempt": (pulses({}, BEHIND), {"longest": {"step": 6}}, HEALTHY),
    "one rank still steps": (pulses({"quiet": 1}, BEHIND), {}, HEALTHY),
    "one rank's stack or files move": (pulses({}, BEHIND | {"still": 2}), {}, HEALTHY),
    "rank 0 computes": (pulses(BEHIND | {"calm": 1}, {}), {}, HEALTHY),
    "all compute": (pulses({}, {}, calm=1), {}, HEALTHY),
    "another rank computes alone": (pulses({}, BEHIND | {"calm": 1}, seconds=299), {}, HEALTHY),
    "for too long": (pulses({}, BEHIND | {"calm": 1}, seconds=301), {}, (1,)),
    "or holds the GIL": (pulses({}, {"calm": 1, "collectives": None}), {}, (1,)),
    "rank 0 waits somewhere new": (pulses(BEHIND | {"where": "unseen"}, {}, seconds=9e4), {}, None),
    "another rank does": (pulses({}, BEHIND, where="unseen"), {}, (1,)),
    "after a plain loop": (pulses({}, BEHIND, where="unseen", is_sure=False), {}, HEALTHY),
    "after the training": (pulses({"phase": None}, BEHIND, seconds=9e4), {}, HEALTHY),
    "a first evaluation": (
        pulses({}, BEHIND, phase="evaluation", longest=None, seconds=9e4),
        {},
        None,
    ),
    "a later one": (pulses({}, BEHIND, phase="evaluation", seconds=299), {}, HEALTHY),
    "for five minutes": (pulses({}, BEHIND, phase="evaluation", seconds=301), {}, (1,)),
    "a loader": (pulses({}, BEHIND | {"where": "outside"}, seconds=299), {}, HEALTHY),
    "a first step": (pulses({}, BEHIND, phase="start-up", longest=None), {}, HEALTHY),
    "a resumed one": (
        pulses({}, BEHIND, phase="start-up", longest=None),
        {"longest": {"start-up": 2}},
        (1,),
    ),
    "a restart would cost more": (pulses({}, BEHIND), {"start_up": 60}, HEALTHY),
    "so would the unsaved steps": (pulses({}, BEHIND, can_rescue=False), {"unsaved": 60}, HEALTHY),
    "unless they can be rescued": (pulses({}, BEHIND), {"unsaved": 60}, (1,)),
    "the second time at a step": (pulses({}, BEHIND), {"hangs_here": 1}, (1,)),
    "the third time": (pulses({}, BEHIND, seconds=39), {"hangs_here": 2}, HEALTHY),
    "after twice as long": (pulses({}, BEHIND, seconds=41), {"hangs_here": 2}, (1,)),
}


@pytest.mark.parametrize("case", HANGS)
def test_a_hang_is_found_and_blamed(case):
    seen, history, ranks = HANGS[case]
    hang = find_hang(seen, History(step=7, **history))
    assert (hang and hang.ranks) == ranks
    assert not hang or hang.nodes == tuple(f"n{rank}" for rank in ranks)


@pytest.mark.parametrize(
    ("times", "step", "slow"),
    [
        ([(0.1, 0.1), (0.131, 0.14), (0.1, 0.1)], 0.3, (1, 1.4)),
        ([(0.1, 0.1), (0.12, 0.12)], 0.3, None),
        ([(0.1, 0.1), (0.1, 0.3)], 0.3, None),  # only now and then
        ([(0.001, 0.001), (0.002, 0.002)], 0.3, None),  # which holds nobody up
        ([(0.1, 0.1), None], 0.3, None),
    ],
)
def test_a_rank_is_slow_only_steadily(times, step, slow):
    found = find_slow(pulses(*({"forward": each} for each in times)), step)
    assert (found and (found.rank, found.factor)) == slow


@pytest.mark.parametrize(
    ("save", "between", "interval"), [(2, 8 * 3600, 339), (60, 3600, 3000), (0.01, 3600, 60)]
)
def test_the_clock_loses_least_within_two_percent_and_a_minute(save, between, interval):
    assert round(best_interval(save, between)) == interval


def test_the_roots_faults_shorten_the_time_between_faults():
    hour, crash = 3600, Cause.NON_ZERO_EXIT
    assert seconds_between_faults([(5, crash)] * 9) == 12 * hour
    assert seconds_between_faults([(12 * hour, Cause.TIME_LIMIT)]) == 24 * hour
    assert seconds_between_faults([(hour, crash), (2 * hour, Cause.PREEMPTED)]) == 5 * hour
