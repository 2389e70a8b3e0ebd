"""Which follow-up jobs a pass keeps in the queue, on a scheduler in memory."""

import pytest

from dunscaith.adapter import DryRun, Phase, Rebuff, Shortfall, Size, SubmitError, SubmitLimit
from dunscaith.engine.context import Caller
from dunscaith.engine.reconcile import reconcile
from dunscaith.errors import SchedulerError
from dunscaith.policy.evidence import Sign
from dunscaith.supervisor.follow_up import follow_up
from tests.cluster.researcher import rule

NODE_LOST = {"rules": [rule("node-lost", "resubmit")]}
FULL = SubmitLimit("MaxSubmitJobs", is_count=True)


@pytest.fixture(autouse=True)
def site_rules(bench):
    bench.scheduler.has_site_rules = True


def make_pass(bench, job, **caller):
    [result] = reconcile(bench.host, [bench.record(job)], Caller(notify_timeout=0, **caller))
    assert result.error is None
    return result


def handle(bench, job):
    return bench.record(job).state.last_handle


def turn_away(bench, rebuff, is_too_small=lambda request: True):
    """Fail each follow-up job's submission that `is_too_small` picks. Return all that are tried."""
    submit, tried = bench.scheduler.submit, []

    def maybe(request):
        if request.follow_up:
            tried.append(request)
            if is_too_small(request):
                raise SubmitError(rebuff, "no")
        return submit(request)

    bench.scheduler.submit = maybe
    return tried


def start_follow_up(bench, job):
    """Start the job's pending follow-up job, and return it as a caller."""
    [request] = bench.follow_ups(job)
    bench.scheduler.edit(request.token, phase=Phase.RUNNING)
    return Caller(own=bench.scheduler.runs[request.token].handle, on_compute=True)


def lose_node(bench, job):
    bench.start(job)
    sign = Sign(cause="node-lost", detail="n1 failed", node="n1")
    bench.scheduler.show(bench.record(job), Phase.ENDED, state="NODE_FAIL", signs=(sign,))


@pytest.mark.parametrize(
    ("keys", "count"),
    [
        pytest.param({}, 0, id="no rules"),
        pytest.param({"rules": [rule("non-zero-exit", "restart")]}, 0, id="a supervised cause"),
        pytest.param(NODE_LOST, 1, id="an unsupervised cause"),
        pytest.param({"resilience": {"notify": {"command": ["true"]}}}, 1, id="a notification"),
    ],
)
def test_a_job_has_one_follow_up_job_if_it_needs_any(bench, keys, count):
    job = bench.submit(**keys)
    make_pass(bench, job)
    assert [each.after for each in bench.follow_ups(job)] == [handle(bench, job)] * count


def test_cron_takes_the_place_of_a_follow_up_job(bench):
    bench.install_watcher()
    job = bench.submit(**NODE_LOST)
    assert (bench.follow_ups(job), bench.request(job).requeueable) == ([], False)


def test_a_follow_up_job_that_is_cancelled_is_replaced(bench):
    job = bench.submit(**NODE_LOST)
    [first] = bench.follow_ups(job)
    bench.scheduler.edit(first.token, phase=Phase.ENDED)
    make_pass(bench, job)
    [second] = bench.follow_ups(job)
    assert (second.token != first.token, second.delay_seconds) == (True, 0)


def test_none_is_submitted_while_the_root_is_paused(bench):
    job = bench.submit(**NODE_LOST)
    bench.scheduler.edit(bench.follow_ups(job)[0].token, phase=Phase.ENDED)
    bench.pause()
    make_pass(bench, job)
    assert bench.follow_ups(job) == []


def test_a_finished_job_leaves_none_in_the_queue(bench):
    job = bench.submit(**NODE_LOST)
    bench.conclude(job)
    make_pass(bench, job)
    assert bench.follow_ups(job) == []


def test_a_follow_up_job_resubmits_after_a_lost_node_and_queues_the_next_one(bench):
    job = bench.submit(**NODE_LOST)
    first = handle(bench, job)
    lose_node(bench, job)
    said = follow_up(bench.host, bench.record(job), start_follow_up(bench, job))
    assert said == f"job {job} is pending"
    assert [each.after for each in bench.follow_ups(job)] == [handle(bench, job)] != [first]


def test_a_follow_up_job_that_cannot_finish_says_why_and_queues_a_later_one(bench):
    job = bench.submit(**NODE_LOST)
    bench.start(job)
    bench.scheduler.show(bench.record(job), Phase.ENDED)
    caller = start_follow_up(bench, job)
    del bench.scheduler.runs[bench.record(job).state.attempt.token]
    bench.scheduler.answer(accounts=SchedulerError("slurmdbd is down"))
    said = follow_up(bench.host, bench.record(job), caller)
    assert said == f"job {job} is running; the cause of the attempt's end is not certain yet"
    assert [each.delay_seconds for each in bench.follow_ups(job)] == [300]


def test_a_busy_controller_is_tried_again_only_after_a_back_off(bench):
    job = bench.submit(**NODE_LOST)
    bench.scheduler.edit(bench.follow_ups(job)[0].token, phase=Phase.ENDED)
    tried = turn_away(bench, Rebuff.BUSY, lambda request: len(tried) == 1)
    assert make_pass(bench, job).failed_transiently
    assert (make_pass(bench, job).needs_retry, len(tried)) == (True, 1)
    bench.advance(seconds=5)
    assert (make_pass(bench, job).needs_retry, len(bench.follow_ups(job))) == (False, 1)


def test_a_follow_up_job_asks_for_the_least_that_passes_a_dry_run(bench):
    bench.scheduler.dry_run = lambda request: DryRun("no GPU" if request.size < 1 else None)
    job = bench.submit(**NODE_LOST)
    assert [each.size for each in bench.follow_ups(job)] == [Size.ONE_GPU]


def test_it_asks_for_more_when_refused_and_the_next_job_remembers_that(bench):
    tried = turn_away(bench, Rebuff.REFUSED, lambda request: request.size < Size.ONE_GPU)
    bench.submit(**NODE_LOST)
    bench.submit(**NODE_LOST)
    assert [each.size for each in tried] == [Size.SMALL] * 3 + [Size.ONE_GPU] * 2


def test_one_that_is_accepted_and_could_never_start_is_replaced_by_a_larger(bench):
    def shortfall(handle):
        token = next(t for t, run in bench.scheduler.runs.items() if run.handle == handle)
        request = bench.scheduler.requests[token]
        return Shortfall("MinTRES", True) if request.follow_up and not request.size else None

    bench.scheduler.shortfall = shortfall
    job = bench.submit(**NODE_LOST)
    assert [each.size for each in bench.follow_ups(job)] == [Size.ONE_GPU]


@pytest.mark.parametrize(("rebuff", "limit"), [(Rebuff.REFUSED, None), (Rebuff.BUSY, FULL)])
def test_a_job_that_can_have_none_is_made_requeueable(bench, rebuff, limit):
    turn_away(bench, rebuff)
    bench.scheduler.answer(submit_limit=limit)
    job = bench.submit(**NODE_LOST)
    assert (bench.follow_ups(job), bench.request(job).requeueable) == ([], True)


def test_a_dependents_follow_up_job_waits_for_the_jobs_that_are_still_unfinished(bench):
    first, second = bench.submit(), bench.submit()
    last = bench.submit(after=[first, second])
    [both] = bench.follow_ups(last)
    assert set(both.after_any) == {handle(bench, first), handle(bench, second)}
    bench.end(first)
    assert [each.after_any for each in bench.follow_ups(last)] == [(handle(bench, second),)]
    bench.end(second)
    assert (bench.is_queued(last), bench.follow_ups(last)) == (True, [])


def test_a_dependents_follow_up_job_starts_it_if_no_supervisor_does(bench):
    first = bench.submit()
    last = bench.submit(after=[first])
    bench.conclude(first)
    bench.scheduler.show(bench.record(first), Phase.ENDED)
    follow_up(bench.host, bench.record(last), start_follow_up(bench, last))
    assert bench.is_queued(last)


def test_a_sweep_keeps_one_follow_up_job_and_changes_what_it_waits_for(bench):
    sweep = bench.submit("abc")
    [before] = bench.follow_ups(sweep)
    bench.run(sweep, "succeeded")
    [after] = bench.follow_ups(sweep)
    second = handle(bench, bench.members(sweep)[1])
    assert (after.token, after.after_any) == (before.token, (second,))
    bench.run(sweep, "succeeded", "succeeded")
    assert bench.follow_ups(sweep) == []


def test_with_no_room_for_a_dependents_follow_up_the_awaited_job_is_made_requeueable(bench):
    first = bench.submit()
    turn_away(bench, Rebuff.BUSY)
    bench.scheduler.answer(submit_limit=FULL)
    last = bench.submit(after=[first])
    assert (bench.follow_ups(last), bench.request(first).requeueable) == ([], True)
