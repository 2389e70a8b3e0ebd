"""The owner's cancel, hold and release of one job."""

import errno
from dataclasses import replace

import pytest

import dunscaith
from dunscaith.adapter import Phase
from dunscaith.errors import DunscaithError, SchedulerError
from dunscaith.policy.evidence import Actor
from dunscaith.records.record import Record

# The actions in order; then the job's state, and its run's phase and whether that is held.
ACTIONS = {
    "hold": ("held", Phase.PENDING, True),
    "hold hold": ("held", Phase.PENDING, True),
    "hold release": ("pending", Phase.PENDING, False),
    "release": ("pending", Phase.PENDING, False),
    "cancel": ("cancelled", Phase.ENDED, False),
    "cancel cancel": ("cancelled", Phase.ENDED, False),
}


def run_of(bench, job):
    return bench.scheduler.runs[bench.record(job).state.attempt.token]


@pytest.mark.parametrize("names", ACTIONS)
def test_an_action_reaches_the_record_and_the_scheduler(bench, names):
    job = bench.submit()
    for name in names.split():
        getattr(dunscaith, name)(job)
    run = run_of(bench, job)
    assert (bench.state(job), run.phase, bool(run.holder)) == ACTIONS[names]


@pytest.mark.parametrize(
    "action",
    [dunscaith.hold, dunscaith.release, lambda job: dunscaith.update(job, now=True)],
    ids=["hold", "release", "update"],
)
def test_a_finished_job_is_refused(bench, action):
    bench.end(job := bench.submit())
    with pytest.raises(DunscaithError, match=r"is (already )?succeeded"):
        action(job)


@pytest.mark.parametrize(
    "action",
    [dunscaith.release, lambda job: dunscaith.update(job, set={"nodes": 2})],
    ids=["release", "new resources"],
)
def test_the_owner_cannot_get_round_an_administrators_hold(bench, action):
    job = bench.submit()
    bench.scheduler.edit(run_of(bench, job).token, holder=Actor.ADMINISTRATOR)
    with pytest.raises(DunscaithError, match="an administrator holds job"):
        action(job)
    assert [verb for verb, _ in bench.scheduler.orders] == ["submit"]


def test_a_cancel_during_an_outage_is_carried_out_by_the_next_pass(bench):
    job = bench.submit()
    bench.scheduler.answer(queue=SchedulerError("no answer"))
    with pytest.raises(SchedulerError, match="it is recorded"):
        dunscaith.cancel(job)
    bench.scheduler.restore()
    bench.reconcile_related(job)
    assert (bench.state(job), run_of(bench, job).phase) == ("cancelled", Phase.ENDED)


@pytest.fixture
def fill_disk(bench, monkeypatch):
    def append(record, event):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    def leave_note(run, name, roles, note):
        bench.scheduler.edit(run.token, note=note)

    bench.scheduler.leave_note = leave_note
    return lambda: monkeypatch.setattr(Record, "append", append)


@pytest.mark.parametrize("values", ["", "ab"], ids=["job", "sweep"])
def test_a_cancel_that_cannot_be_recorded_is_kept_by_the_scheduler(bench, fill_disk, values):
    whole = bench.submit(values)
    job = bench.members(whole)[0] if values else whole
    fill_disk()
    assert "the scheduler keeps the cancel" in dunscaith.cancel(whole).warning
    run = run_of(bench, job)
    assert (run.phase, bool(run.note)) == (Phase.ENDED, True)


def test_a_cancel_that_nothing_can_keep_stops_the_job_and_is_an_error(bench, fill_disk):
    job = bench.submit()
    bench.scheduler.site = replace(bench.scheduler.site, accounting=False)
    fill_disk()
    with pytest.raises(DunscaithError, match="nothing can keep its cancel"):
        dunscaith.cancel(job)
    assert run_of(bench, job).phase is Phase.ENDED


def test_with_neither_the_root_nor_the_scheduler_a_job_is_not_cancelled(bench, fill_disk):
    job = bench.submit()
    bench.scheduler.answer(queue=SchedulerError("no answer"))
    fill_disk()
    with pytest.raises(SchedulerError, match="the job is not cancelled"):
        dunscaith.cancel(job)
