"""The members of a sweep that is resubmitted, before their turn has come."""

from datetime import UTC, datetime, timedelta

import pytest

import dunscaith
from dunscaith.errors import WaitTimeoutError
from dunscaith.groups.related import reconcile_related


def resubmitted(bench, first_end="succeeded", **keys):
    sweep = bench.submit("abc", **keys)
    bench.run(sweep, *[first_end] * 3)
    dunscaith.resubmit(sweep, failed=first_end == "failed")
    return sweep, *bench.members(sweep)


@pytest.mark.parametrize("first_end", ["succeeded", "failed"])
def test_a_member_is_pending_from_the_resubmit_on(bench, first_end):
    sweep, a, b, c = resubmitted(bench, first_end)
    assert [dunscaith.status(each).state for each in (a, b, c)] == ["pending"] * 3
    with pytest.raises(WaitTimeoutError):
        dunscaith.wait(c, timeout=0)
    dependent = bench.submit(after=c)
    assert dunscaith.cancel(b).state == "cancelled"
    assert [*map(bench.is_queued, (a, b, c, dependent))] == [True, False, False, False]

    bench.end(a)
    assert [*map(bench.is_queued, (b, c, dependent))] == [False, True, False]
    bench.end(c)
    assert bench.is_queued(dependent)
    assert bench.states(sweep) == "succeeded cancelled succeeded"
    assert dunscaith.status(sweep).state == "failed"


def test_a_member_that_waits_is_cancelled_with_its_sweep(bench):
    sweep, *members = resubmitted(bench)
    dependent = bench.submit(after=members[2])
    dunscaith.cancel(sweep)
    assert {bench.record(each).state.state for each in (*members, dependent)} == {"cancelled"}
    assert bench.host.root.markers() == {}


def test_a_member_that_max_failed_dropped_can_run_again_while_others_run(bench):
    sweep = bench.submit("abc", limits={"maxRunning": 2, "maxFailed": 0})
    bench.run(sweep, *["succeeded"] * 3)
    dunscaith.resubmit(sweep)
    bench.run(sweep, "failed")
    assert bench.states(sweep) == "failed pending cancelled"
    assert dunscaith.status(bench.members(sweep)[2]).state == "cancelled"
    dunscaith.resubmit(sweep, failed=True)
    bench.run(sweep, *["succeeded"] * 3)
    assert dunscaith.status(sweep).state == "succeeded"


def test_the_wait_for_a_slot_does_not_use_up_a_members_ttl(bench, monkeypatch):
    sweep, a, b, c = resubmitted(bench, launch={"ttl": "1h"})
    later = datetime.now(UTC) + timedelta(hours=2)
    monkeypatch.setattr("dunscaith.records.root.Root.now", lambda self: later)
    for job in (c, sweep, b):
        reconcile_related(bench.host, bench.record(job))
    assert [bench.record(each).state.state for each in (a, b, c)] == ["cancelled", *["pending"] * 2]
    assert bench.is_queued(b)


def test_the_next_pass_completes_a_resubmit_that_was_interrupted(bench, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    sweep = bench.submit("abc")
    bench.run(sweep, *["succeeded"] * 3)
    with monkeypatch.context() as patch:
        patch.setattr("dunscaith.groups.sweep.actions.reopen_waiting", interrupt)
        with pytest.raises(KeyboardInterrupt):
            dunscaith.resubmit(sweep)
    reconcile_related(bench.host, bench.record(sweep))
    assert {bench.record(each).state.state for each in bench.members(sweep)} == {"pending"}


def test_a_members_name_does_not_lead_to_an_older_sweep_before_its_turn(bench):
    bench.run(bench.submit("ab", name="fit"), "succeeded", "succeeded")
    sweep = bench.submit("ab", name="fit")
    with pytest.raises(dunscaith.errors.BadInputError, match=f"sweep {sweep}"):
        dunscaith.wait("fit-1")
    bench.run(sweep, "succeeded")
    assert dunscaith.status("fit-1").id == bench.members(sweep)[1]
