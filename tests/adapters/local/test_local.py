"""`--adapter local`, through the Python API."""

import json
import os
import shutil
import signal
import subprocess
import sys
from datetime import timedelta

import pytest

import dunscaith
from dunscaith.errors import BadInputError, WaitTimeoutError
from tests.adapters import contract
from tests.cluster.handle import wait_for
from tests.cluster.researcher import TRAINER, rule, story

WAIT_TIMEOUT = timedelta(minutes=2)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("XDG_STATE_HOME", "XDG_CONFIG_HOME", "DUNSCAITH_ROOT"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.chdir(tmp_path)
    shutil.copy(TRAINER, tmp_path)
    (tmp_path / "journal").mkdir()
    yield tmp_path
    for job in tmp_path.glob("DUNSCAITH_ROOT/active/*"):
        dunscaith.cancel(job.stem)
    assert list(tmp_path.glob("journal/*.violation")) == []


def submit(acts, *rules, options=None, **top):
    command = [sys.executable, "trainer.py", *acts.split()]
    with open("job.json", "w") as file:
        json.dump({"command": command, "nodes": 1, "recovery": {"rules": rules}} | top, file)
    return dunscaith.submit(dunscaith.load("job.json"), adapter="local", **options or {}).id


def told(job):
    return story(dunscaith.wait(job, timeout=WAIT_TIMEOUT).model_dump())


def test_the_contract():
    contract.main("local", "commands")


@pytest.mark.parametrize("action", ["restart", "requeue", "resubmit"])
def test_a_crash_on_one_of_four_ranks(action):
    job = submit("crash:3@2 done", rule("non-zero-exit", action), nodes=2, procsPerNode=2)
    assert told(job) == ["succeeded", f"non-zero-exit {action}", "none"]
    assert dunscaith.status(job).attempts[0].failure.rank == 2


def test_a_script_runs_once_and_a_crash_behind_tee_fails_it(home):
    crash = f"{sys.executable} -c 'exit(3)' | tee log"
    lines = ("#!/bin/bash", "#SBATCH -N2 --no-requeue", crash, "echo over")
    (home / "job.sbatch").write_text("\n".join(lines))
    job = dunscaith.submit(dunscaith.load("job.sbatch"), adapter="local").id
    assert told(job) == ["failed", "non-zero-exit"]
    over, verdict = dunscaith.status(job).attempts[0].failure.last_lines
    assert (over, "exit code 3 was not handled" in verdict) == ("over", True)


def test_the_time_limit_then_a_hold(home):
    job = submit("train done", rule("time-limit", "hold"), timeLimit="8s")
    wait_for(lambda: dunscaith.status(job).state == "held")
    dunscaith.release(job)
    assert told(job) == ["succeeded", "time-limit hold", "none"]
    assert (home / "journal/1.0.saved").exists()


def test_cancel_lets_the_command_save(home):
    job = submit("train")
    wait_for((home / "journal/1.0.started").exists)
    with pytest.raises(WaitTimeoutError):
        dunscaith.wait(job, timeout=timedelta())
    assert dunscaith.cancel(job).state == "cancelled"
    assert wait_for((home / "journal/1.0.saved").exists)


def test_no_task_outlives_its_supervisor(home, monkeypatch):
    # The sooner the next attempt starts, the more surely it would meet a task that is left.
    monkeypatch.setattr("dunscaith.engine.observing.observe.REPORTS_TIMEOUT", timedelta(seconds=1))
    job = submit("deaf done", rule("unknown", "resubmit"))
    wait_for((home / "journal/1.0.started").exists)
    events = [json.loads(path.read_text()) for path in home.glob("*/jobs/*/events/0*.json")]
    [claim] = [event for event in events if event["kind"] == "claimed"]
    os.kill(claim["by"]["pid"], signal.SIGKILL)
    assert told(job) == ["succeeded", "unknown resubmit", "none"]


def test_a_worker_that_exits_0_before_its_shim_handles_the_stop_signal_has_not_finished():
    wake_the_shim = "while grep -qs 'State:.[^Z]' /proc/$$/status; do :; done; kill -CONT $PPID"
    script = f"kill -STOP $PPID; kill -TERM $PPID; ({wake_the_shim}) & exit 0"
    assert told(submit("", command=["bash", "-c", script])) == ["cancelled", "cancelled"]


@pytest.mark.parametrize("make", ["mkfifo", "mkdir", "ln -s nowhere"])
def test_a_supervisor_gives_the_true_cause_whatever_lies_in_the_place_of_its_files(home, make):
    names = "step.log endpoint ends/task-0.json ends/interim.json ends/supervisor.json"
    script = f"for each in {names}; do rm -f $each; {make} $each; done; exit 3"
    job = submit("", command=["bash", "-c", f'cd "${{DISPATCH_DONE_FILE%/*}}" || exit; {script}'])

    def takes_it_for_an_outage():
        return any(
            "cannot be written" in log.read_text()
            for log in home.glob("*/jobs/*/attempts/1/batch.log")
        )

    wait_for(lambda: dunscaith.status(job).state.finished or takes_it_for_an_outage())
    assert not takes_it_for_an_outage()
    assert told(job) == ["failed", "non-zero-exit"]


@pytest.mark.parametrize("cause", ["preempted", "node-lost", "out-of-memory", "held"])
def test_a_rule_that_this_machine_cannot_keep_is_refused_until_accepted(cause):
    with pytest.raises(BadInputError, match="rule 0 is unverified"):
        submit("done", rule(cause, "escalate"))
    job = submit("done", rule(cause, "escalate"), options={"accept_unverified": [0]})
    assert told(job) == ["succeeded", "none"]


def test_a_key_that_is_held_is_said_to_be():
    first = submit("done", options={"key": "once"})
    with pytest.warns(UserWarning, match=f"job {first} has this key"):
        assert submit("crash:1", options={"key": "once"}) == first


def test_a_job_whose_id_cannot_be_printed_is_named_on_stderr():
    submit("done")
    argv = [sys.executable, "-m", "dunscaith", "submit", "job.json", "--adapter", "local"]
    with open("/dev/full", "w") as full:
        answer = subprocess.run(argv, stdout=full, stderr=subprocess.PIPE, text=True)
    assert answer.returncode
    assert dunscaith.wait(answer.stderr.split()[1], timeout=120).state == "succeeded"


def test_a_sweep_a_chain_and_a_change_from_mappings(home):
    """The members share one snapshot and their secrets, which outlast neither."""
    (home / "src").mkdir()
    script = home / "src/fit.sh"
    script.write_text(
        'echo "{\\"v\\": $(($1 * $FACTOR * $TOKEN))}" >$DISPATCH_RESULT_FILE; [ $1 -le $MOST ]'
    )
    launch = {"namespace": "launch", "snapshot": True, "secrets": {"TOKEN": "70001"}}
    keys = {
        "command": ["sh", "fit.sh", "${x}"],
        "nodes": 1,
        "workDir": "src",
        "extensions": [launch],
    }
    job = dunscaith.load(keys, sweep={"x": [1, 2]}, set={"env": {"FACTOR": "1", "MOST": "1"}})
    sweep = dunscaith.submit(job, adapter="local")
    script.write_text("exit 9")
    after = dunscaith.load({"command": ["true"], "nodes": 1})
    after = dunscaith.submit(after, adapter="local", after_any=sweep.id)
    assert isinstance(sweep, dunscaith.SweepStatus)
    assert told(after.id) == ["succeeded", "none"]
    assert dunscaith.status(sweep.id).counts == {"succeeded": 1, "failed": 1}

    dunscaith.resubmit(sweep.id, failed=True, env={"FACTOR": "10", "MOST": "${x}"})
    assert dunscaith.wait(sweep.id, timeout=WAIT_TIMEOUT).state == "succeeded"
    best = dunscaith.results(sweep.id, sort="-v")
    assert [(each.params, each.result) for each in best] == [
        ({"x": "2"}, {"v": 1400020}),
        ({"x": "1"}, {"v": 70001}),
    ]
    wait_for(lambda: not list(home.glob("DUNSCAITH_ROOT/jobs/*/private/secrets-*")))
