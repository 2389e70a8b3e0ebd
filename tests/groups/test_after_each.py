"""`submit --after-each`: each member waits for its counterpart in an earlier sweep."""

import json

import pytest

import dunscaith
from dunscaith.errors import BadInputError
from dunscaith.spec.reading.layers import axis

AT_ONCE = {"maxRunning": 9}


def after_each(bench, earlier, command=("score", "${x}"), sweep=None, **top):
    extensions = [{"namespace": "sweep", **sweep}] if sweep else []
    file = {"name": "score", "command": command, "nodes": 1, "extensions": extensions, **top}
    return dunscaith.submit(file, after_each=earlier, adapter="local").id


def queued(bench, sweep):
    jobs = filter(bench.is_queued, filter(None, bench.members(sweep)))
    return ["".join(bench.record(each).job.command[1:]) for each in jobs]


def test_a_member_starts_when_its_own_counterpart_has_succeeded(bench):
    fit = bench.submit("abcd", limits=AT_ONCE)
    score = after_each(bench, fit, sweep={"maxRunning": 1})
    last = bench.submit(after=score)
    a, b, c, d = bench.members(fit)
    assert (queued(bench, score), bench.follow_ups(score)) == ([], [])
    assert bench.host.root.stalled() == []
    assert fit in dunscaith.status(score).next

    bench.end(c)
    assert queued(bench, score) == ["c"]
    bench.end(d)
    bench.end(b)
    assert queued(bench, score) == ["c"]
    for following_one in (["b"], ["d"], []):
        bench.run(score, "succeeded")
        assert queued(bench, score) == following_one
    assert bench.states(score) == "pending succeeded succeeded succeeded"
    bench.end(a)
    assert "kept 1" in bench.command("prune", fit).stderr
    bench.run(score, "succeeded")
    assert (bench.state(score), bench.is_queued(last)) == ("succeeded", True)


def test_counterparts_that_do_not_succeed_act_as_with_after(bench):
    fit = bench.submit("abcd", limits=AT_ONCE)
    score = after_each(bench, fit)
    report = after_each(bench, score)
    a, b, c, d = bench.members(fit)
    bench.end(a, "escalated")
    bench.end(b, "failed")
    dunscaith.cancel(c)
    bench.end(d)
    bench.run(score, "succeeded")
    bench.run(report, "succeeded")
    assert bench.states(score) == bench.states(report) == "pending cancelled cancelled succeeded"

    for sweep in (fit, score, report):
        dunscaith.resubmit(sweep, failed=True)
    assert queued(bench, score) == []
    for sweep in (fit, score, report):
        bench.run(sweep, *["succeeded"] * 3)
        assert bench.state(sweep) == "succeeded"

    for sweep in (fit, score):
        dunscaith.resubmit(sweep)
    bench.end(d)
    assert queued(bench, score) == ["d"]
    dunscaith.cancel(fit)
    bench.run(score, "succeeded")
    assert bench.states(score) == "cancelled cancelled cancelled succeeded"
    assert f"counterpart in sweep {fit}" in dunscaith.status(score).reason


def test_the_earlier_sweeps_follow_up_job_starts_a_member_whose_supervisor_died(bench):
    fit = bench.submit("ab", limits=AT_ONCE)
    score = after_each(bench, fit)
    bench.conclude(bench.members(fit)[1])
    assert len(bench.follow_ups(fit)) == 1
    bench.reconcile_related(fit)
    assert (queued(bench, score), len(bench.follow_ups(score))) == (["b"], 1)


@pytest.mark.parametrize(
    ("command", "own", "expected"),
    [
        (["score"], None, ["", ""]),
        (["score", "${x}", "${y}"], {"grid": {"y": [*"pq"]}}, ["1p", "1q", "2p", "2q"]),
        (["score", "${x}"], {"grid": {"x": ["2.0"]}}, ["2"]),
    ],
    ids=["an unused axis", "an axis of its own", "an axis of both"],
)
def test_its_members(bench, command, own, expected):
    bench.run(fit := bench.submit("12"), "succeeded", "succeeded")
    assert queued(bench, after_each(bench, fit, command, own)) == expected


def test_values_that_the_earlier_sweep_tells_apart_stay_apart(bench):
    bench.run(fit := bench.submit(["3.1", "3.10"]), "succeeded", "succeeded")
    score = after_each(bench, fit, sweep={"grid": {"x": ["3.10", "3.1"]}})
    assert queued(bench, score) == ["3.1", "3.10"]


def test_what_is_refused(bench):
    fit = bench.submit("ab")
    with pytest.raises(BadInputError, match="has no member with x=c"):
        after_each(bench, fit, sweep={"grid": {"x": ["c"]}})
    with pytest.raises(BadInputError, match=r"a shell reads \$x"):
        after_each(bench, fit, ["sh", "-c", "score $x"])
    with pytest.raises(BadInputError, match=f"not a sweep; name its sweep, {fit}"):
        after_each(bench, bench.members(fit)[0])
    with pytest.raises(BadInputError, match="not a sweep; use --after"):
        after_each(bench, bench.submit())


def test_a_member_may_share_only_its_counterparts_checkpoint(bench):
    place = {"checkpoint": f"{bench.home}/${{x}}"}
    fit = bench.submit("ab", limits=AT_ONCE, **place)
    with pytest.raises(BadInputError, match="same checkpoint"):
        after_each(bench, fit, sweep={"grid": {"x": ["b"]}}, checkpoint=f"{bench.home}/a")
    between = after_each(bench, fit)
    score = after_each(bench, between, **place)
    with pytest.raises(BadInputError, match=score):
        after_each(bench, fit, **place)

    a, b = bench.members(fit)
    bench.end(a, "escalated")
    dunscaith.resubmit(a)
    bench.end(b)
    bench.run(between, "succeeded")
    assert queued(bench, score) == ["b"]
    with pytest.raises(BadInputError, match="same checkpoint"):
        dunscaith.resubmit(b)


def test_both_sweeps_gain_a_point(bench):
    place = {"checkpoint": f"{bench.home}/${{x}}"}
    score = after_each(bench, fit := bench.submit("a", **place), **place)
    with pytest.raises(BadInputError, match="add one to it first"):
        dunscaith.resubmit(score, [axis("x=b")])
    assert score in dunscaith.resubmit(fit, [axis("x=b")]).warning
    dunscaith.resubmit(score, [axis("x=b")])
    bench.run(fit, "succeeded")
    assert queued(bench, score) == ["a"]
    bench.run(fit, "succeeded")
    assert queued(bench, score) == ["a", "b"]


def test_a_pruned_counterpart_counts_as_it_did(bench):
    score = after_each(bench, fit := bench.submit("ab"))
    bench.run(fit, "succeeded", "failed")
    bench.run(score, "failed")
    assert bench.command("prune", fit).returncode == 0
    dunscaith.resubmit(score)
    assert bench.states(score) == "pending cancelled"


def test_a_dry_run_lists_the_members_and_records_nothing(bench):
    fit = bench.submit("ab", name="fit")
    (bench.home / "score.yaml").write_text('{command: [score, "${x}"], nodes: 1}')
    jobs = list(bench.host.root.job_ids())
    flags = ("score.yaml", "--after-each=fit", "--adapter=local", "--dry-run")
    assert f"counterpart in sweep {fit}" in bench.command("submit", *flags).stdout
    listed = json.loads(bench.command("submit", *flags, "--json").stdout)["jobs"]
    assert [each["command"] for each in listed] == [["score", "a"], ["score", "b"]]
    assert list(bench.host.root.job_ids()) == jobs
