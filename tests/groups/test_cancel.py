"""A sweep that its owner cancels, and one whose members an administrator cancels."""

import pytest

import dunscaith

SECRET = {"secrets": {"TOKEN": "hush-hush"}}


@pytest.mark.parametrize(
    ("ends", "states"),
    [
        (["failed", "escalated"], "failed cancelled cancelled"),
        (["failed", "escalated", "succeeded"], "failed cancelled succeeded"),
    ],
    ids=["running", "finished"],
)
def test_cancel_reaches_an_escalated_member_and_leaves_no_secret(bench, ends, states):
    sweep = bench.submit("abc", launch=SECRET)
    bench.run(sweep, *ends)
    dependent = bench.submit(after=bench.members(sweep)[1])
    assert bench.holders_of("hush-hush")
    dunscaith.cancel(sweep)
    assert (bench.states(sweep), bench.record(dependent).state.state) == (states, "cancelled")
    assert (bench.holders_of("hush-hush"), bench.host.root.escalated()) == ([], [])


def test_cancel_of_a_failed_job_removes_its_secrets(bench):
    bench.end(job := bench.submit(launch=SECRET), "failed")
    assert bench.holders_of("hush-hush")
    assert (dunscaith.cancel(job).state, bench.holders_of("hush-hush")) == ("failed", [])


@pytest.mark.parametrize("who", [{"actor": "administrator"}, {"inferred": True}], ids=str)
def test_no_member_takes_the_place_of_one_that_an_administrator_cancelled(bench, who):
    sweep = bench.submit("abcd", limits={"maxRunning": 2})
    dependent = bench.submit(after=sweep)
    a, b, *_ = bench.members(sweep)
    bench.end(a, "cancelled", **who)
    assert bench.states(sweep) == "cancelled pending cancelled cancelled"
    bench.end(b)
    status = dunscaith.status(sweep)
    assert (status.state, status.cause) == ("escalated", "cancelled")
    assert f"resubmit {sweep} --failed" in status.next

    dunscaith.resubmit(sweep, failed=True)
    bench.run(sweep, *["succeeded"] * 3)
    assert (dunscaith.status(sweep).state, bench.is_queued(dependent)) == ("succeeded", True)


def test_a_sweep_goes_on_when_its_owner_cancels_a_member_in_slurm(bench):
    sweep = bench.submit("ab")
    bench.end(bench.members(sweep)[0], "cancelled", actor="user")
    assert bench.is_queued(bench.members(sweep)[1])
