"""The hooks reach a job's Python wherever it is started, and the commands show its steps."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from dunscaith.records.reports import read_reports
from tests.cluster.handle import PYTHON, wait_for
from tests.cluster.researcher import rule, story
from tests.cluster.test_images import WITH_PYTHON
from tests.cluster.test_trainers import SHELL

# Prints whether the hooks are there, and PYTHONPATH without them.
PROBE = """
import os, sys
path = [each for each in os.environ.get("PYTHONPATH", "").split(":") if "hooks.zip" not in each]
print("seen", type(sys.meta_path[0]).__module__ == "sitecustomize", ":".join(path) or "-")
"""
SLOW_SAVE = """
import signal, sys, time, torch
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
slow = type("Slow", (), {"__reduce__": lambda _: time.sleep(12) or (set, ())})()
optimizer.step(), optimizer.step(), torch.save([optimizer.state_dict(), slow], "last.pt")
time.sleep(600)
"""
RUN = f"{PYTHON} probe.py"
LOOP = ["python", "loop.py"]
AGAIN = rule("non-zero-exit", "restart")
native = pytest.mark.native


@pytest.fixture(autouse=True)
def scripts(home):
    (home / "probe.py").write_text(PROBE)
    shutil.copy(Path(__file__).with_name("loop.py"), home)


def seen(job):
    assert job.await_end()["state"] == "succeeded"
    lines = job.run("logs").stdout.splitlines()
    return [line.partition("seen ")[2] for line in lines if "seen " in line]


def test_they_are_told_when_the_attempt_began(me):
    job = me.submit(["printenv", "DISPATCH_HOOKS"])
    job.await_end()
    told = json.loads("{" + job.run("logs").stdout.partition("{")[2])
    assert told["began"] == pytest.approx(job.state.attempt.claim.at.timestamp(), abs=0.01)


def test_they_come_after_the_setup_and_can_be_turned_off(me):
    launch = {"setup": ["export PYTHONPATH=$PYTHONPATH:src"]}
    assert seen(me.submit([PYTHON, "probe.py"], launch=launch)) == ["True :src"]
    off = {"launch": launch, "resilience": {"hooks": False}}
    assert seen(me.submit([PYTHON, "probe.py"], **off)) == ["False :src"]


def test_they_outlast_whatever_a_script_does_to_the_path(me):
    lines = {
        RUN: "-",
        f"PYTHONPATH=$PYTHONPATH:a {RUN}": ":a",
        f"PYTHONPATH=b {RUN} & wait $!": "b",
        f"export PYTHONPATH=$PYTHONPATH:c; {RUN}": ":c",
        f"PYTHONPATH=d; srun {RUN}": "d",
        f"PYTHONPATH=e srun {RUN}": "e",
        f"unset PYTHONPATH; {RUN} | cat": "-",
        f"unset PYTHONPATH; PYTHONPATH=f; {RUN}": "-",
        f"export PYTHONPATH; {RUN}": "f",
        f"srun bash -c 'cd . && {RUN}'": "f",
    }
    assert seen(me.submit_script(*lines)) == [f"True {each}" for each in lines.values()]


@native
def test_they_reach_a_step_that_is_given_no_variables(me):
    assert seen(me.submit_script(f"srun --export=NONE {RUN}")) == ["True -"]


@native
def test_they_reach_conda_run(me, home):
    conda = (shutil.copy(shutil.which("micromamba"), home), "run", "--prefix", str(home / "env"))
    me.directory("env/conda-meta")
    assert seen(me.submit([*conda, PYTHON, "probe.py"])) == ["True -"]


@native
@pytest.mark.usefixtures("images")
def test_they_count_and_guard_in_an_image(me, home):
    (home / "go").touch()
    launch = {"image": "small", "volumes": WITH_PYTHON}
    status = me.submit([f"{sys.prefix}/bin/python", "loop.py"], AGAIN, launch=launch).await_end(300)
    assert (status["state"], status["attempts"][0]["lastStep"]) == ("escalated", 26)


@native
def test_status_says_when_they_cannot_reach_the_trainer(me):
    job = me.submit(["env", "PYTHONPATH=.", *LOOP], shell=SHELL)
    wait_for(lambda: "its PYTHONPATH was replaced" in str(job.status()["hooks"]), "the note", 400)
    assert "\nHooks:   they have not reached the trainer" in job.run("status").stdout


def losses(status):
    return [(each["firstStep"], each["lastStep"], each["stepsLost"]) for each in status["attempts"]]


@native
def test_a_loop_that_starts_over_escalates_and_its_remedy_resumes_it(me, home):
    job = me.submit(LOOP, AGAIN, shell=SHELL)
    wait_for(lambda: job.status()["step"] == 26, "step 26", 300)
    status, [row] = job.status(), json.loads(me.run("list", "--json").stdout)
    assert (status["savedStep"], status["phase"], row["step"]) == (20, "step", 26)
    assert status["secondsPerStep"] >= 0.05
    assert "Step:    26, " in job.run("status").stdout
    assert me.run("list").stdout.endswith("  step 26\n")
    saved = (home / "last.pt").read_bytes()
    (home / "go").touch()
    status = job.await_end(300)
    assert story(status) == ["escalated", "non-zero-exit restart", "non-zero-exit escalate"]
    assert "Set resilience.resumeArgs" in status["reason"]
    assert (home / "last.pt").read_bytes() == saved
    job.run("resubmit", "--set", "extensions.resilience.resumeArgs.-=--resume")
    status = job.await_end(300)
    assert status["state"] == "succeeded"
    assert losses(status) == [(1, 26, 6), (1, 10, 10), (21, 40, 0)]


@native
def test_resume_args_reach_the_program_inside_a_script(me, home):
    (home / "go").touch()
    flags = ("--retry", "non-zero-exit", "--set", "extensions.resilience.resumeArgs.-=--resume")
    job = me.submit_script(
        "python probe.py", "srun python loop.py --id=$RANDOM", flags=flags, shell=SHELL
    )
    assert losses(job.await_end(300)) == [(1, 26, 6), (21, 40, 0)]


@native
def test_a_lost_first_node_is_charged_its_steps_and_its_silence(me, cluster):
    resilience = {"resumeArgs": ["--resume"], "spareNodes": 1, "nodeTimeout": "8s"}
    job = me.submit(LOOP, rule("node-lost", "restart"), nodes=2, resilience=resilience, shell=SHELL)
    wait_for(lambda: job.status()["step"] == 26, "step 26", 300)
    cluster.kill(job.state.attempt.claim.supervisor_node)
    status = job.await_end(400)
    assert story(status) == ["succeeded", "node-lost restart", "none"]
    assert losses(status) == [(1, 26, 6), (21, 40, 0)]
    assert status["attempts"][0]["downtimeSeconds"] > 8
    [report] = json.loads(job.run("report", "--json").stdout)["jobs"]
    split = report["splitSeconds"]
    assert sum(split.values()) == pytest.approx(report["wallSeconds"], abs=0.1)
    assert (split["keptSteps"] >= 2, split["redoneSteps"] >= 0.3) == (True, True)
    assert split["noticing"] > 7


@native
@pytest.mark.parametrize("launcher", ["python", "torchrun"])
def test_a_warm_start_is_counted_and_gets_its_resume_args(me, home, launcher):
    (home / "last.py").write_text("open('imported', 'w').close()")
    resilience = {"resumeArgs": ["--resume"], "preload": ["torch", "torch._dynamo", "last"]}
    job = me.submit([launcher, "loop.py", "--own"], AGAIN, resilience=resilience, shell=SHELL)
    wait_for(lambda: job.status()["step"] == 26, "step 26", 300)
    wait_for((home / "imported").exists, "the imports", 300)
    (home / "go").touch()
    status = job.await_end(300)
    assert (losses(status), status["attempts"][1]["start"]) == ([(1, 26, 6), (21, 40, 0)], "warm")


@native
def test_the_warning_allows_for_the_saves_that_were_measured(me, home):
    """The usual warning would come 30 s ahead."""
    (home / "slow.py").write_text(SLOW_SAVE)
    job = me.submit(
        ["python", "slow.py"], rule("time-limit", "resubmit"), timeLimit="2m", shell=SHELL
    )
    wait_for(lambda: job.state.attempts[0].end, "the first attempt's end", 300)
    assert read_reports(job.record, 1).supervisor.grace.total_seconds() >= 3 * 12


@native
def test_steps_show_that_attempts_make_no_progress(me, home):
    (home / "loop.py").write_text(
        (home / "loop.py").read_text().replace("== 26 and", "== 6 or 0 and")
    )
    (home / "go").touch()
    resilience = {"attemptsWithoutProgress": 2}
    status = me.submit(LOOP, AGAIN, resilience=resilience, shell=SHELL).await_end(300)
    assert (status["state"], "no progress" in status["reason"]) == ("escalated", True)
    assert losses(status) == [(1, 6, 6)] * 2
