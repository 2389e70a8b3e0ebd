"""When a job or a sweep that comes after others is queued."""

import pytest

import dunscaith
from dunscaith.groups.related import reconcile_related

CLEANS = {"cleanUpNode": ["rm -rf /local/data"]}


# How the later job names the earlier, and how that ends; then what becomes of the later.
OUTCOMES = {
    "after a success": ("after", "succeeded", "queued"),
    "after a failure": ("after", "failed", "cancelled"),
    "after an escalation": ("after", "escalated", "waiting"),
    "after a cancel": ("after", "cancelled", "cancelled"),
    "after-any a success": ("after_any", "succeeded", "queued"),
    "after-any a failure": ("after_any", "failed", "queued"),
}


@pytest.mark.parametrize("name", OUTCOMES)
def test_what_becomes_of_the_later_job(bench, name):
    relation, end, outcome = OUTCOMES[name]
    later = bench.submit(**{relation: (earlier := bench.submit())})
    [follow_up] = bench.follow_ups(later)
    assert follow_up.after_any == (bench.record(earlier).state.last_handle,)
    assert not bench.is_queued(later)

    dunscaith.cancel(earlier) if end == "cancelled" else bench.end(earlier, end)
    state = "waiting" if bench.record(later).is_waiting else bench.state(later)
    assert ("queued" if bench.is_queued(later) else state) == outcome


def intent(bench, job):
    record = bench.record(job)
    return bench.record(bench.members(job)[0] if record.job.sweep else job).state.submission.intent


@pytest.mark.parametrize("later", ["", "ab"], ids=["job", "sweep"])
@pytest.mark.parametrize("earlier", ["jobs", "sweep"])
def test_after_a_clean_up_node_it_waits_until_every_run_has_left(bench, earlier, later):
    if earlier == "jobs":
        needs = jobs = [bench.submit(launch=CLEANS) for _ in range(2)]
    else:
        needs = bench.submit("ab", launch=CLEANS, limits={"maxRunning": 2})
        jobs = bench.members(needs)
    dependent = bench.submit(later, after_any=needs)
    for job in jobs:
        bench.conclude(job, "failed")
    reconcile_related(bench.host, bench.record(dependent))
    bench.leave(jobs[0])
    assert bench.record(dependent).is_waiting

    bench.leave(jobs[1])
    assert intent(bench, dependent).after == bench.record(jobs[1]).state.last_handle
