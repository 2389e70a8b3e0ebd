import pytest

from dunscaith.errors import SchedulerError


@pytest.mark.parametrize("is_reached", [True, False])
def test_cron_counts_as_a_watcher_only_if_it_reaches_its_jobs(bench, monkeypatch, is_reached):
    bench.submit()
    # This host has two clusters, as one with both Slurm and the local adapter does.
    clusters = iter(["test", "idle"])
    monkeypatch.setattr("dunscaith.control.watching._own_cluster", lambda *_: next(clusters))
    if not is_reached:
        bench.scheduler.answer(queue=SchedulerError("squeue cannot be run"))
    bench.command("reconcile", "--cron")
    root = bench.host.root
    assert (root.has_watcher("test"), root.has_watcher()) == (is_reached, is_reached)


def test_forgotten_watchers_leave_an_empty_directory(bench):
    bench.submit()
    bench.command("reconcile", "--cron")
    root = bench.host.root
    assert root.has_watcher("test")
    root.forget_watchers()
    assert (root.has_watcher(), [*root.paths.watchers.iterdir()]) == (False, [])
