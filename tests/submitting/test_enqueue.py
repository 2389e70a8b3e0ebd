"""How a submit ends when the scheduler refuses, does not answer, or would never start the job."""

import pytest

from dunscaith.adapter import DryRun, Phase, Rebuff, Shortfall, Size, SubmitError
from dunscaith.errors import BadInputError, DunscaithError, SchedulerError

NODE_LOST = [{"on": ["node-lost"], "action": "resubmit", "budget": 1}]
# The scheduler's answers; then the error, part of its message, and whether the job lives on.
FAILURES = {
    "refused": (
        {"submit": SubmitError(Rebuff.REFUSED, "invalid account")},
        (DunscaithError, "not queued: invalid account", False),
    ),
    "busy": (
        {"submit": SubmitError(Rebuff.BUSY, "too many jobs")},
        (SchedulerError, "not queued: too many jobs", False),
    ),
    "perhaps queued, and no answer since": (
        {"submit": SubmitError(Rebuff.UNCLEAR, "timed out"), "queue": SchedulerError("down")},
        (SchedulerError, "may be queued; do not submit it again", True),
    ),
    "accepted, and certain never to start": (
        {"shortfall": Shortfall("the qos needs a GPU", is_certain=True)},
        (BadInputError, "could never start: the qos needs a GPU", False),
    ),
}


def jobs_in_queue(bench):
    return [run for run in bench.scheduler.runs.values() if run.phase is not Phase.ENDED]


def fail_submit(bench, which, error, times=None, takes_effect=False):
    """Have sbatch fail for the requests that `which` picks, a number of times or always."""
    real, failed = bench.scheduler.submit, []

    def submit(request):
        if not which(request) or len(failed) == times:
            return real(request)
        failed.append(real(request) if takes_effect else None)
        raise error

    bench.scheduler.submit = submit


@pytest.mark.parametrize("name", FAILURES)
def test_an_error_says_whether_the_job_lives_on(bench, name):
    answers, (kind, said, lives) = FAILURES[name]
    bench.scheduler.answer(**answers)
    with pytest.raises(kind, match=said) as caught:
        bench.submit()
    [job] = bench.host.root.job_ids()
    assert (caught.value.job_id, bench.state(job)) == (
        (job, "pending") if lives else (None, "failed")
    )
    assert jobs_in_queue(bench) == []


def test_a_job_whose_sbatch_lost_its_answer_is_found_and_not_queued_twice(bench):
    lost = SubmitError(Rebuff.UNCLEAR, "timed out")
    fail_submit(bench, lambda request: True, lost, times=1, takes_effect=True)
    job = bench.submit()
    assert [run.handle for run in jobs_in_queue(bench)] == [bench.record(job).state.last_handle]


def test_a_shortfall_that_is_not_certain_is_a_warning(bench):
    bench.scheduler.answer(shortfall=Shortfall("the qos needs a GPU", is_certain=False))
    assert bench.is_queued(bench.submit())
    assert bench.warnings == ["the job may never start: the qos needs a GPU"]


def test_nothing_is_recorded_while_the_root_is_paused(bench):
    bench.pause()
    with pytest.raises(DunscaithError, match="nothing is submitted while"):
        bench.submit()
    assert bench.host.root.job_ids() == []


# How sbatch fails for a follow-up job and how often, and whether the site can requeue; then how
# many follow-up jobs are queued, whether the job is requeueable, and part of the warning.
FOLLOW_UPS = {
    "busy once": ((Rebuff.BUSY, 1, False), (1, False, "")),
    "refused, so a requeue": ((Rebuff.REFUSED, None, True), (0, True, "recovered by requeueing")),
    "refused, and no requeue": ((Rebuff.REFUSED, None, False), (0, False, "nor can the job be")),
}


@pytest.mark.parametrize("name", FOLLOW_UPS)
def test_a_follow_up_job_that_sbatch_does_not_take(bench, name):
    (rebuff, times, can_requeue), (count, is_requeueable, said) = FOLLOW_UPS[name]
    bench.scheduler.has_site_rules = can_requeue
    fail_submit(bench, lambda request: request.follow_up, SubmitError(rebuff, "no"), times)
    job = bench.submit(rules=NODE_LOST)
    assert (len(bench.follow_ups(job)), bench.request(job).requeueable) == (count, is_requeueable)
    assert [said in each for each in bench.warnings] == ([True] if said else [])


def test_a_follow_up_job_that_must_be_large_is_a_warning(bench):
    def dry_run(request):
        return DryRun("the qos needs a GPU" if request.size is Size.SMALL else None)

    bench.scheduler.dry_run = dry_run
    [follow_up] = bench.follow_ups(bench.submit(rules=NODE_LOST, gpusPerNode=1))
    [warning] = bench.warnings
    assert (follow_up.size, "one of its GPUs: the qos" in warning) == (Size.ONE_GPU, True)


def test_a_job_that_may_not_queue_returns_once_it_has_started(bench):
    bench.on_sleep = bench.scheduler.schedule
    bench.submit(launch={"queue": False})
    assert [run.phase for run in jobs_in_queue(bench)] == [Phase.RUNNING]


def test_a_job_that_may_not_queue_fails_once_the_scheduler_has_passed_it_over(bench):
    def pass_over():
        for token in bench.scheduler.runs:
            bench.scheduler.edit(token, passed_over=True, reason="no node is free")

    bench.on_sleep = pass_over
    with pytest.raises(DunscaithError, match=r"^no-capacity") as caught:
        bench.submit(launch={"queue": False})
    assert (caught.value.job_id, jobs_in_queue(bench)) == (None, [])
