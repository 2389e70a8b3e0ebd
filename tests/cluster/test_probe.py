"""`doctor --probe` finds out what only a job can, and `submit` remembers it."""

import json

import pytest

from tests.cluster.outages import udp_dropped
from tests.cluster.researcher import rule, trainer
from tests.cluster.test_sites import at

# What each profile's report must hold, besides a probe that ran.
FOUND = {
    "gpu-required": {"least job": "gpusPerNode: 1", "follow-up": "one of its GPUs"},
    "one-job": {"second job": "AssocMaxSubmitJobLimit"},
    "no-sbatch": {"submitting": "sbatch cannot be run"},
    "whole-nodes": {"follow-up": "whole node"},
    "constraint": {"least job": "timeLimit: 1h, constraint: gpu", "follow-up": "one node like"},
}


def probe(me, **options):
    answer = me.run("doctor", "--probe", "--json", check=False, timeout=300, **options)
    return {check["name"]: check for check in json.loads(answer.stdout)}


def not_ok(report):
    troubles = {name for name, check in report.items() if check["verdict"] != "ok"}
    return troubles - {"watcher", "memory"}


@at(*FOUND)
def test_it_names_the_sites_rule(me, cluster):
    report, expected = probe(me), FOUND[cluster.site.profile]
    assert not_ok(report) == expected.keys()
    for name, words in expected.items():
        assert words in report[name]["detail"] + report[name]["remedy"]
    assert {"probe", "udp", "submitting", "follow-up"} <= report.keys()
    me.await_empty_queue()


@at("no-sbatch")
def test_submit_remembers_that_the_nodes_cannot_submit(me):
    me.write(trainer("done"), [rule("preempted", "resubmit")])
    assert "#SBATCH --no-requeue" in me.run("submit", "job.json", "--dry-run").stdout
    probe(me)
    planned = me.run("submit", "job.json", "--dry-run")
    assert "#SBATCH --requeue" in planned.stdout
    assert "sbatch cannot be run: Permission denied, as found on 20" in planned.stderr


@pytest.mark.native
def test_submit_remembers_that_udp_does_not_pass_until_a_probe_finds_otherwise(me, cluster):
    with udp_dropped(cluster, "n1", "n2", "n3"):
        assert probe(me)["udp"]["verdict"] == "failed"
    me.write(trainer("done"), nodes=2)
    refused = me.run("submit", "job.json", check=False)
    assert (refused.returncode, "cannot send each other UDP" in refused.stderr) == (2, True)
    me.submit(trainer("done"), flags=["--wait"])
    assert not_ok(probe(me)) == set()
    me.submit(["true"], nodes=2, flags=["--wait"])


def test_submit_remembers_that_the_nodes_lack_the_python(me):
    me.configure("python: /nowhere/python")
    assert "Python cannot be run here: /nowhere/python" in probe(me)["probe"]["detail"]
    me.write(trainer("done"))
    assert "/nowhere/python" in me.run("submit", "job.json", check=False).stderr
    assert me.queue() == []


def test_the_report_has_the_versions_and_no_secret(me):
    me.configure(slurm={"keepEnv": ["SITE_TOKEN"]}, launch={"secrets": {"HUB": "hush-hush"}})
    shell = me.wrap("sbatch", 'echo "sbatch: error: invalid $SITE_TOKEN" >&2; exit 1')
    answer = me.run("doctor", "--probe", env=shell | {"SITE_TOKEN": "open-sesame"}, check=False)
    said = " ".join((answer.stdout + answer.stderr).split())
    for words in ("with Python 3.", "cluster test", "invalid $SITE_TOKEN"):
        assert words in said
    assert not any(secret in said for secret in ("open-sesame", "hush-hush"))
