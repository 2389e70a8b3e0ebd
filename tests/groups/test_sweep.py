"""A sweep from submit to its end, and the owner's hold, release and update on the way."""

import pytest

import dunscaith
from dunscaith.adapter import Rebuff, SubmitError
from dunscaith.errors import BadInputError, DunscaithError

OK, BAD = "succeeded", "failed"
# The limits and how the members end; then the members' states, and the sweep's.
RUNS = {
    "one at a time": ({}, [OK], "succeeded pending pending", "pending"),
    "all succeed": ({}, [OK, OK, OK], "succeeded succeeded succeeded", "succeeded"),
    "a failure stops no other": ({}, [BAD, OK, OK], "failed succeeded succeeded", "failed"),
    "at maxFailed": ({"maxFailed": 1}, [BAD, OK], "failed succeeded pending", "pending"),
    "past maxFailed": ({"maxFailed": 0}, [BAD], "failed cancelled cancelled", "failed"),
}


def queued(bench, sweep):
    return [bool(each and bench.is_queued(each)) for each in bench.members(sweep)]


@pytest.mark.parametrize("name", RUNS)
def test_how_a_sweep_goes_on(bench, name):
    limits, ends, members, state = RUNS[name]
    bench.run(sweep := bench.submit("abc", limits=limits), *ends)
    assert (bench.states(sweep), bench.state(sweep)) == (members, state)
    is_going = state == "pending"
    assert (sum(queued(bench, sweep)), len(bench.follow_ups(sweep))) == (is_going, is_going)


def test_one_follow_up_job_waits_for_whichever_members_are_queued(bench):
    sweep = bench.submit("abc", limits={"maxRunning": 2})
    bench.run(sweep, OK)
    [follow_up] = bench.follow_ups(sweep)
    handles = {bench.record(each).state.last_handle for each in bench.members(sweep)[1:]}
    assert {*follow_up.after_any} == handles


def test_no_further_member_is_opened_while_the_scheduler_is_busy(bench):
    sweep = bench.submit("abcd", limits={"maxRunning": 1})
    bench.scheduler.answer(submit=SubmitError(Rebuff.BUSY, "too many jobs"))
    dunscaith.update(sweep, set={"extensions.sweep.maxRunning": 4})
    assert [*map(bool, bench.members(sweep))] == [True, True, False, False]
    bench.scheduler.restore()
    bench.advance(hours=1)
    bench.reconcile_related(sweep)
    assert queued(bench, sweep) == [True] * 4


@pytest.mark.parametrize("damaged", ["job", "event"])
def test_a_member_with_a_damaged_record_keeps_its_slot(bench, damaged):
    sweep = bench.submit("ab")
    paths = bench.record(first := bench.members(sweep)[0]).paths
    whole = (path := paths.job if damaged == "job" else paths.event(2)).read_text()
    path.write_text("{")
    assert "damaged" in str(bench.reconcile_related(sweep).error)
    path.write_text(whole)
    assert (bench.members(sweep), bench.is_queued(first)) == ([first, None], True)


def test_a_held_sweep_holds_its_queued_member_and_opens_no_other(bench):
    sweep = bench.submit("abc", limits={"maxRunning": 2})
    a, b, _ = bench.members(sweep)
    bench.start(a)
    dunscaith.hold(sweep)
    run = bench.record(b).state.attempt.token
    assert bench.scheduler.runs[run].holder
    bench.end(a)
    assert bench.members(sweep)[2] is None

    dunscaith.release(sweep)
    assert not bench.scheduler.runs[run].holder
    assert queued(bench, sweep) == [False, True, True]


def test_a_paused_root_opens_no_member_until_the_pause_is_over(bench):
    sweep, pause = bench.submit("ab"), bench.pause()
    bench.run(sweep, OK)
    assert bench.members(sweep)[1] is None
    pause.unlink()
    bench.reconcile_related(sweep)
    assert queued(bench, sweep) == [False, True]


def test_update_reaches_members_with_a_job_and_without_and_fills_in_their_parameters(bench):
    sweep = bench.submit("ab")
    dunscaith.update(sweep, set={"command": ["tune", "${x}"]})
    bench.run(sweep, OK)
    commands = [bench.record(each).next_job.command for each in bench.members(sweep)]
    assert commands == [("tune", "a"), ("tune", "b")]


def test_a_higher_max_failed_brings_no_cancelled_member_back(bench):
    sweep = bench.submit("abc", limits={"maxRunning": 2, "maxFailed": 0})
    bench.run(sweep, BAD)
    status = dunscaith.update(sweep, set={"extensions.sweep.maxFailed": 2})
    assert "only after resubmit --failed" in status.warning
    assert bench.states(sweep) == "failed pending cancelled"


# How the members have ended, and the action on the sweep's id and its first member's.
REFUSALS = {
    "update when finished": (
        [OK, OK],
        lambda sweep, first: dunscaith.update(sweep, env={"A": "1"}),
        "is succeeded; change it with resubmit",
    ),
    "resubmit while unfinished": (
        [OK],
        lambda sweep, first: dunscaith.resubmit(sweep),
        "only a finished job reopens",
    ),
    "resubmit --failed with none": (
        [OK],
        lambda sweep, first: dunscaith.resubmit(sweep, failed=True),
        "no member of sweep .* has failed",
    ),
    "resubmit of an unfinished member": (
        [],
        lambda sweep, first: dunscaith.resubmit(first),
        "only a finished job reopens",
    ),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refused_action_changes_no_member(bench, name):
    ends, action, said = REFUSALS[name]
    bench.run(sweep := bench.submit("ab"), *ends)
    before = bench.states(sweep)
    with pytest.raises(DunscaithError, match=said):
        action(sweep, bench.members(sweep)[0])
    assert bench.states(sweep) == before


def test_a_limit_is_checked_as_in_a_job_file(bench):
    with pytest.raises(BadInputError, match="maxRunning"):
        dunscaith.update(bench.submit("ab"), set={"extensions.sweep.maxRunning": 0})
