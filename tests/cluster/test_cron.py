"""`dunscaith cron` under a real cron daemon, and under Slurm's scrontab."""

import json

import pytest

from tests.cluster.handle import KIND, PYTHON, wait_for
from tests.cluster.researcher import rule, trainer

MINE = "MAILTO=me\n# my own, 100% é\n0 3 * * * true\n"


def test_cron_watches_the_root_and_leaves_other_entries_alone(me, cluster, home):
    root = ("--root", home / "50% 'sure'")
    cluster.run("crontab", "-", input=MINE)
    me.run("cron", "install", "--every", "5m", *root)
    me.run("cron", "install", *root)
    table = cluster.run("crontab", "-l").stdout
    me.run("cron", "install", *root)
    assert cluster.run("crontab", "-l").stdout == table
    assert table.startswith(MINE)
    assert table.count("reconcile --cron") == 1

    cluster.admin("scontrol", "update", "PartitionName=batch", "State=DOWN")
    me.write(trainer("done"), [rule("held", "escalate")])
    job = me.run("submit", "job.json", "--accept-unverified", 0, *root).stdout.strip()
    cluster.admin("scontrol", "hold", *me.queue())
    me.await_empty_queue()
    assert json.loads(me.run("status", job, "--json", *root).stdout)["state"] == "escalated"
    wait_for(lambda: json.loads(me.run("cron", "show", "--json", *root).stdout)["watcher"])

    assert "no entry" in me.run("cron", "remove").stderr
    me.run("cron", "remove", *root)
    assert cluster.run("crontab", "-l").stdout == MINE


@pytest.mark.site(conf=["ScronParameters=enable"])
def test_scrontab_watches_the_root_and_leaves_other_entries_alone(me, cluster, home):
    if cluster.run("which", "scrontab", check=False).returncode:
        pytest.skip("this Debian release's Slurm packages leave scrontab out")
    root, mine = ("--root", home / "50% 'sure'"), "#SCRON --time=1\n0 3 * * * true\n"
    if KIND == "docker":
        # slurmd makes namespaces for a scrontab job, and dies of that in these containers.
        cluster.admin("scontrol", "update", "PartitionName=batch", "State=DOWN")
    cluster.run("scrontab", "-", input=mine)
    for _ in range(2):
        me.run("cron", "install", "--scrontab", "--every", "1m", *root)
    assert me.queue("%j").count("dunscaith-reconcile") == 1
    shown = lambda: json.loads(me.run("cron", "show", "--json", *root).stdout)  # noqa: E731
    assert shown()["table"] == "scrontab"
    if KIND == "docker":
        job = cluster.run("squeue", "-h", "-o", "%i", "-n", "dunscaith-reconcile").stdout.strip()
        cluster.run("sh", "-c", f"scontrol write batch_script {job} - | env -i sh")
    wait_for(lambda: shown()["lastPass"], "a pass", 150)
    me.run("cron", "remove", *root)
    assert cluster.run("scrontab", "-l").stdout.strip() == mine.strip()
    assert "dunscaith-reconcile" not in me.queue("%j")
    cluster.run("scrontab", "-r")


def counting(me):
    """The variables with which each call of Slurm's leaves a line in `calls`."""
    for tool in ("squeue", "sacct", "scontrol", "sinfo"):
        shell = me.wrap(tool, f'echo {tool} >>"$home/calls"; exec $real "$@"')
    return shell


def test_passes_ask_nothing_once_the_queue_is_known_to_be_clear(me, home):
    shell = counting(me)
    for _ in range(2):
        me.submit(["true"], shell=shell, flags=["--wait"])
        me.await_empty_queue()
        (home / "calls").write_text("")
        me.run("reconcile", "--cron", env=shell)
        assert "squeue" in (home / "calls").read_text()
        (home / "calls").write_text("")
        me.run("reconcile", "--cron", env=shell)
        assert (home / "calls").read_text() == ""


def test_a_pass_that_reaches_no_cluster_watches_none_until_it_is_shown_the_way(me, home):
    bare = ("env", "PATH=/nowhere", PYTHON, "-m", "dunscaith", "reconcile", "--cron")
    me.write(trainer("done"), [rule("held", "escalate")])
    me.cluster.run(*bare)
    assert me.run("submit", "job.json", "--dry-run", check=False).returncode == 2
    me.run("cron", "install", "--every", "15m")
    me.cluster.run(*bare)
    me.run("submit", "job.json", "--dry-run")
