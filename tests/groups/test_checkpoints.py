"""Two unfinished jobs that name one checkpoint."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from threading import Barrier

import pytest

import dunscaith
from dunscaith.adapter import Phase
from dunscaith.errors import BadInputError
from dunscaith.submitting import checkpoints, create


@pytest.fixture
def saves(bench):
    (bench.home / "runs/a").mkdir(parents=True)
    (bench.home / "link").symlink_to("runs")
    (bench.home / "latest").symlink_to("runs/a")
    return f"{bench.home}/runs/a"


def refused(other):
    return pytest.raises(BadInputError, match=f"job {other} .* has the same checkpoint")


@pytest.mark.parametrize("spelling", ["runs/a", "runs//a/", "runs/./a/../a", "link/a", "latest"])
def test_the_second_is_refused_until_the_first_has_finished(bench, saves, spelling):
    first = bench.submit(checkpoint=saves, key="first")
    with refused(first):
        bench.submit(checkpoint=f"{bench.home}/{spelling}")
    assert bench.host.root.job_ids() == [first]
    assert bench.submit(checkpoint=saves, key="first") == first
    bench.submit(checkpoint=f"{saves}b")

    bench.end(first, "failed")
    second = bench.submit(checkpoint=f"{bench.home}/{spelling}")
    with refused(second):
        dunscaith.resubmit(first, env={"A": "1"})
    assert (bench.record(first).state.state, bench.record(first).next_job.revision) == (
        "failed",
        "",
    )


def test_the_successor_of_a_cancelled_job_waits_for_its_save(bench, saves):
    bench.start(first := bench.submit(checkpoint=saves))
    dunscaith.cancel(first)
    bench.scheduler.show(record := bench.record(first), Phase.RUNNING)
    token = record.state.attempt.token
    bench.scheduler.runs[token] = replace(bench.scheduler.runs[token], phase=Phase.ENDING)
    same, other = (bench.record(bench.submit(checkpoint=each)) for each in (saves, f"{saves}b"))
    assert same.state.submission.intent.after == record.state.last_handle
    assert other.state.submission.intent.after is None


def test_a_url_counts_too_and_no_update_can_change_a_checkpoint(bench):
    first, other = (bench.submit(checkpoint=f"s3://bucket/{name}") for name in "ab")
    with refused(first):
        bench.submit(checkpoint="s3://bucket/a/")
    with pytest.raises(BadInputError, match="only these can be changed"):
        dunscaith.update(other, set={"checkpoint": "s3://bucket/a"})


def test_a_chain_may_share_one_and_a_fork_may_not(bench, saves):
    first = bench.submit(checkpoint=saves)
    second = bench.submit(checkpoint=saves, after=first)
    with refused(second):
        bench.submit(checkpoint=saves, after=first)
    third = bench.submit(checkpoint=saves, after=bench.submit(after=second))

    bench.end(first, "escalated")
    dunscaith.resubmit(first)
    assert [*map(bench.is_queued, (first, second, third))] == [True, False, False]


def test_the_earlier_job_is_not_resubmitted_once_the_later_has_started(bench, saves):
    first = bench.submit(checkpoint=saves)
    second = bench.submit(checkpoint=saves, after_any=first)
    bench.end(first, "failed")
    with refused(second):
        dunscaith.resubmit(first)


def test_a_cancel_in_the_middle_of_a_chain_does_not_let_its_ends_run_together(bench, saves):
    first = bench.submit(checkpoint=saves)
    middle = bench.submit(checkpoint=saves, after_any=first)
    last = bench.submit(checkpoint=saves, after_any=middle)
    dunscaith.cancel(middle)
    assert [each.id for each in dunscaith.status(last).waits_for] == [first]
    bench.end(first)
    assert bench.is_queued(last)


def test_a_member_holds_its_checkpoint_from_before_its_turn_until_it_has_finished(bench, saves):
    pattern = f"{bench.home}/link/${{x}}"
    sweep = bench.submit("bac", checkpoint=pattern)
    with refused(sweep):
        bench.submit(checkpoint=saves)
    with refused(sweep):
        bench.submit("az", checkpoint=pattern)
    dunscaith.cancel(bench.submit(checkpoint=saves, after=sweep))

    bench.run(sweep, "succeeded", "failed")
    other = bench.submit(checkpoint=saves)
    with refused(other):
        dunscaith.resubmit(bench.members(sweep)[1])
    with refused(other):
        dunscaith.resubmit(sweep, failed=True)
    dunscaith.resubmit(bench.members(sweep)[0])
    assert bench.states(sweep) == "pending failed pending"


def test_two_members_may_not_share_one_through_a_link(bench, saves):
    with pytest.raises(BadInputError, match="two members would share"):
        bench.submit(["runs", "link"], checkpoint=f"{bench.home}/${{x}}/a")


def race(monkeypatch, *acts):
    """Each has passed the first check, and made its marker, before any goes on."""
    barrier, real, met = Barrier(len(acts)), checkpoints.check_checkpoints, []

    def check(root, job, named, resolve_races=False):
        if resolve_races and len(met) < len(acts):
            met.append(job.id)
            barrier.wait(60)
        real(root, job, named, resolve_races)

    def outcome(act):
        with suppress(BadInputError):
            return act()

    monkeypatch.setattr(checkpoints, "check_checkpoints", check)
    with ThreadPoolExecutor(len(acts)) as pool:
        return [*filter(None, pool.map(outcome, acts))]


@pytest.mark.parametrize("rival", ["submit", "resubmit", "member"])
def test_of_two_that_race_one_is_refused(bench, saves, monkeypatch, rival):
    bench.end(job := bench.submit(checkpoint=saves), "failed")
    bench.run(sweep := bench.submit("a", checkpoint=f"{bench.home}/runs/${{x}}"), "failed")
    acts = {
        "submit": lambda: bench.submit(checkpoint=saves),
        "resubmit": lambda: dunscaith.resubmit(job).id,
        "member": lambda: dunscaith.resubmit(bench.members(sweep)[0]).id,
    }
    [winner] = race(monkeypatch, acts[rival], acts["submit"])
    assert [*filter(bench.is_queued, bench.host.root.job_ids())] == [winner]


def test_two_that_race_with_one_key_are_given_one_job(bench, saves, monkeypatch):
    one, other = race(monkeypatch, *[lambda: bench.submit(checkpoint=saves, key="k")] * 2)
    assert one == other


def test_a_submit_that_died_holds_nothing(bench, saves, monkeypatch):
    def die(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(create.Record, "append", die)
        with pytest.raises(KeyboardInterrupt):
            bench.submit(checkpoint=saves)
    monkeypatch.setattr(checkpoints, "OLDER_JOB_TIMEOUT", 0)
    assert bench.is_queued(bench.submit(checkpoint=saves))
