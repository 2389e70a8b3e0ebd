"""A supervisor that is killed or hangs on a node that stays up."""

import json

from tests.cluster.handle import wait_for
from tests.cluster.outages import give_time_for
from tests.cluster.researcher import rule, story, trainer


def signal_supervisor(job, name):
    claim = job.state.attempt.claim
    job.me.cluster.run("kill", f"-{name}", claim.by.pid, host=claim.supervisor_node)


def test_a_supervisor_killed_during_the_last_save_leaves_the_time_limit_as_the_cause(me):
    keys = {"timeLimit": "1m", "resilience": {"stopSignal": "SIGUSR1", "grace": "40s"}}
    # The first attempt's save lasts until the test ends it.
    job = me.submit(trainer("deaf", "done"), rule("time-limit", "resubmit"), **keys)
    job.await_training()
    wait_for(lambda: job.marks(1, "signals"), "the warning")
    give_time_for((job.record.paths.attempt(1).ends / "interim.json").exists, 10)
    signal_supervisor(job, "KILL")
    me.tell("finish")
    assert story(job.await_end()) == ["succeeded", "time-limit resubmit", "none"]


def test_list_and_status_agree_on_a_job_whose_supervisor_hangs(me):
    cut_off = '[[ $(hostname) != login && -e $home/journal/cut ]] && exit 1; exec $real "$@"'
    keys = {"shell": me.wrap("squeue", cut_off), "resilience": {"nodeTimeout": "6s"}}
    job = me.submit(trainer("deaf"), rule("node-lost", "resubmit"), **keys)
    job.await_training()
    me.tell("cut")
    signal_supervisor(job, "STOP")
    wait_for(job.record.paths.attempt(1).task_report(0).exists, "the shim to give up")
    give_time_for(lambda: job.status()["state"] != "running")
    [row] = json.loads(me.run("list", "--json").stdout)
    assert row["state"] == job.status()["state"]
