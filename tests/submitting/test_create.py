"""Which job a key leads to, and what opening or reopening a record refuses."""

import pytest

import dunscaith
from dunscaith.adapter import Rebuff, SubmitError
from dunscaith.errors import BadInputError, DunscaithError
from dunscaith.records.events import Voided
from dunscaith.records.record import Record
from dunscaith.submitting import create

# How the key's job has ended, and `--again`; then whether a second submit makes a new job.
KEYS = {
    "unfinished": (None, False, False),
    "unfinished, again": (None, True, False),
    "succeeded": ("succeeded", False, False),
    "failed": ("failed", False, False),
    "succeeded, again": ("succeeded", True, True),
}


@pytest.mark.parametrize("name", KEYS)
def test_a_second_submit_with_one_key(bench, name):
    end, again, is_new = KEYS[name]
    first = bench.submit(key="k")
    if end:
        bench.end(first, end)
    assert (bench.submit(key="k", flags={"again": again}) != first) == is_new
    assert len(bench.scheduler.requests) == (2 if is_new else 1)


def test_a_job_that_was_never_queued_gives_its_key_up(bench):
    bench.scheduler.answer(submit=SubmitError(Rebuff.REFUSED, "invalid account"))
    with pytest.raises(DunscaithError):
        bench.submit(key="k")
    bench.scheduler.restore()
    assert bench.is_queued(bench.submit(key="k"))


def test_a_pruned_job_gives_its_key_up(bench):
    bench.end(first := bench.submit(key="k"))
    bench.reconcile_related(first)
    assert bench.command("prune", first, "--with-keys").stdout.split() == [first]
    assert bench.is_queued(bench.submit(key="k"))


def test_a_submit_that_died_after_claiming_its_key_is_completed_by_the_next(bench, monkeypatch):
    def die(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Record, "append", die)
        with pytest.raises(KeyboardInterrupt):
            bench.submit(key="k")
    [first] = bench.host.root.job_ids()
    assert (bench.submit(key="k"), bench.is_queued(first)) == (first, True)


def test_an_opening_that_another_process_voided_is_not_queued(bench, monkeypatch):
    def void(root, record, is_new):
        root.record(record.id).append(Voided())

    monkeypatch.setattr(create, "reserve", void)
    with pytest.raises(DunscaithError, match="another process voided it"):
        bench.submit(launch={"secrets": {"TOKEN": "hush-hush"}})
    assert (bench.scheduler.orders, bench.holders_of("hush-hush")) == ([], [])


def test_a_snapshot_that_is_interrupted_leaves_no_record(bench):
    def interrupt(done, total):
        raise KeyboardInterrupt

    (bench.home / "fit.py").write_text("pass")
    with pytest.raises(KeyboardInterrupt):
        bench.submit(launch={"snapshot": True}, flags={"progress": interrupt})
    assert (bench.host.root.job_ids(), bench.host.root.markers()) == ([], {})


def test_a_job_is_resubmitted_only_when_its_key_is_free_and_then_holds_it(bench):
    bench.end(first := bench.submit(key="k"), "failed")
    second = bench.submit(key="k", flags={"again": True})
    with pytest.raises(DunscaithError, match=f"job {second} has the same key"):
        dunscaith.resubmit(first)
    bench.end(second)
    dunscaith.resubmit(first)
    assert (bench.is_queued(first), bench.submit(key="k")) == (True, first)


def test_a_job_whose_secrets_are_gone_needs_them_again(bench):
    bench.end(job := bench.submit(launch={"secrets": {"TOKEN": "old"}}))
    bench.reconcile_related(job)
    with pytest.raises(BadInputError, match="give TOKEN again"):
        dunscaith.resubmit(job)
    dunscaith.resubmit(job, secrets={"TOKEN": "new"})
    assert (bench.is_queued(job), bench.secrets(job)) == (True, {"TOKEN": "new"})
