"""What comes after a job that has a cleanUpNode."""

import pytest

from dunscaith.groups.onward import reconcile_related

CLEANS = {"cleanUpNode": ["rm -rf /local/data"]}


def intent(bench, job):
    record = bench.record(job)
    return bench.record(bench.members(job)[0] if record.job.sweep else job).state.submission.intent


@pytest.mark.parametrize("later", ["", "ab"], ids=["job", "sweep"])
@pytest.mark.parametrize("earlier", ["jobs", "sweep"])
def test_it_starts_only_when_every_earlier_run_has_left_the_queue(bench, earlier, later):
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
