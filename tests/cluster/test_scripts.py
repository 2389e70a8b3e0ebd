"""A script does under dunscaith what it does under sbatch, which is the control in each test."""

import re
import shutil
from pathlib import Path

import pytest

from tests.cluster.handle import PATH, PYTHON, wait_for
from tests.cluster.test_sites import PROFILES, at

SCRIPTS = Path(__file__).with_name("scripts")
# The variables that differ between any two jobs, and those that dunscaith adds.
VOLATILE = re.compile(
    r"SLURM_(STEP_?ID|TASK_PID|.*_PORT|JOB_(START|END)_TIME|UMASK|PRIO_PROCESS|OOM_KILL_STEP)=.*"
    r"|(_|SHLVL|OLDPWD|SLURM_RLIMIT_\w+|TORCHELASTIC_ERROR_FILE|PMI_\w+|HYDI?_\w+)=.*"
    r"|(DISPATCH_\w+|SLURM_DUNSCAITH_\w+|PYTHONUNBUFFERED)=.*|PYTHONPATH=[^:]*/hooks\.zip"
)


class Run:
    """One submission of a script, in a directory that has only the script and `show`."""

    def __init__(self, me, script):
        self.me, self.directory = me, me.directory("work")
        me.directory("work/logs")
        shutil.copy(SCRIPTS / "show", self.directory)
        shutil.copy(SCRIPTS / script, self.directory / "job.sbatch")

    def files(self, *ids):
        """Return all that was written, with each of `ids` replaced, and empty the directory."""

        def plain(text):
            return re.sub(r"[^=:]*/attempts/\d+/bin:|(?<=JOB_ID=)\d+|(?<=JOBID=)\d+", "", text)

        found = {}
        for path in sorted(each for each in self.directory.rglob("*") if each.is_file()):
            lines = path.read_text().splitlines()
            kept = (plain(line) for line in lines if not VOLATILE.fullmatch(line))
            name = str(path.relative_to(self.directory))
            found[re.sub(rf"(?<=[-.])({'|'.join(ids)})(?=[._])", "ID", name)] = sorted(kept)
        shutil.rmtree(self.directory)
        return found


def lines_of(files):
    return "".join(f"{name}: {line}\n" for name in files for line in ("", *files[name]))


def compare(me, script, *arguments, env=None, flags=(), options=()):
    """Run a script both ways, require the same files, and return them with the exit code."""
    cluster, env = me.cluster, {"FROM_LOGIN": "kept", **(env or {})}
    run = Run(me, script)
    argv = ("sbatch", "--parsable", *options, "job.sbatch", *arguments)
    control = cluster.run(*argv, cwd=run.directory, env=env).stdout.strip()
    me.await_empty_queue()
    shown = cluster.run("scontrol", "show", "job", control).stdout
    code = max(map(int, re.findall(r"\bExitCode=(\d+)", shown)))
    expected = run.files(*re.findall(r"\bJobId=(\d+)", shown))

    run = Run(me, script)
    argv = ("submit", "job.sbatch", *flags, "--", *arguments)
    job = me.job(me.run(*argv, cwd=run.directory, env=env).stdout)
    status = job.await_end()
    me.await_empty_queue()
    jobs = [me.job(each["id"]) for each in status.get("jobs", [])] or [job]
    ids = [each.slurm_id for each in jobs]
    assert lines_of(run.files(*ids, r"\d{9,10}")) == lines_of(expected)
    assert status["state"] == ("failed" if code else "succeeded")
    return expected, code


def value(files, name, variable):
    return next((each for each in files[name] if each.startswith(f"{variable}=")), None)


@pytest.mark.parametrize(
    "script",
    [
        "staging.sbatch",
        "head-and-workers.sbatch",
        "one-process.sbatch",
        "tasks-in-all.sbatch",
        # In Docker, slurmd hangs on this script under sbatch itself.
        pytest.param("clean-environment.sbatch", marks=pytest.mark.native),
        "around-the-relay.sbatch",
        "posix.sbatch",
    ],
)
def test_each_style_of_script_has_the_same_variables_files_and_exit(me, script):
    files, code = compare(me, script, "two words", "$HOME", "--flag")
    assert (code, len(files) > 3) == (0, True)


def test_a_script_has_no_rank_of_ours_and_runs_once(me):
    files, _ = compare(me, "staging.sbatch", "an argument")
    assert value(files, "script.0", "RANK") is None
    assert files["logs/stage-ID.out"].count("started with: an argument") == 1
    assert {f"train.{rank}" for rank in range(4)} < files.keys()


@pytest.mark.native
def test_a_script_in_python(me):
    files, _ = compare(me, "python.sbatch", "7")
    assert value(files, "step.1", "SEED") == "SEED=7"


def test_a_failed_step_under_set_e_has_the_same_exit_code(me):
    _, code = compare(me, "failing.sbatch")
    [record] = me.root.glob("jobs/*")
    assert me.job(record.name).status()["attempts"][0]["exitCode"] == code == 7


def test_an_array_is_a_sweep_with_slurms_variables(me):
    files, _ = compare(me, "array.sbatch")
    assert value(files, "task5.0", "SLURM_ARRAY_TASK_STEP") == "SLURM_ARRAY_TASK_STEP=2"
    assert "array-ID_003.out" in files


@pytest.mark.native
def test_torchrun_behind_srun(me):
    files, _ = compare(me, "torchrun.sbatch")
    assert value(files, "worker.3", "WORLD_SIZE") == "WORLD_SIZE=4"


@pytest.mark.native
def test_mpirun(me, tools):
    files, _ = compare(me, "mpirun.sbatch", env={"PATH": f"{PATH}:{tools}/python-3.11/bin"})
    assert files["slurm-ID.out"] == ["0 4 10", "1 4 10", "2 4 10", "3 4 10"]


@pytest.mark.native
def test_a_container_in_each_task(me, tools):
    files, _ = compare(me, "container.sbatch", tools)
    assert files["slurm-ID.out"] == ["rank 0", "rank 1"]


@at(*(each for each in PROFILES if each != "purge"))
def test_under_a_sites_rules(me, cluster):
    keys, options, _ = PROFILES[cluster.site.profile]
    sets = {"gpusPerNode": "gpusPerNode=1", "slurm": "extensions.slurm.constraint=gpu"}
    flags = [f"--set={sets[key]}" for key in keys]
    env = {"SITE_PATH": "/mine", "LOGIN_ONLY": "yes"}
    assert compare(me, "staging.sbatch", env=env, flags=flags, options=options)[1] == 0


def test_the_script_is_the_one_that_was_submitted(me, cluster, home):
    cluster.admin("scontrol", "update", "PartitionName=batch", "State=DOWN")
    job = me.submit_script("echo as submitted")
    (home / "job.sbatch").write_text("#!/bin/bash\necho edited\n")
    cluster.admin("scontrol", "update", "PartitionName=batch", "State=UP")
    assert job.await_end()["state"] == "succeeded"
    assert job.run("logs").stdout == "as submitted\n"
    job.run("resubmit", "--ignore-file")
    wait_for(lambda: job.state.finished and len(job.state.attempts) == 2)
    assert job.run("logs").stdout == "as submitted\n"


def test_a_job_files_command_runs_once_with_launcher_batch(me, home):
    (home / "job.sh").write_text("echo once\nsrun hostname\n")
    job = me.submit(["bash", "job.sh"], nodes=2, launch={"launcher": "batch"})
    assert job.await_end()["state"] == "succeeded"
    assert sorted(job.run("logs").stdout.split()) == ["n1", "n2", "once"]


def test_a_command_whose_every_task_calls_srun_never_trains_twice(me, home):
    (home / "job.sh").write_text("srun sh -c 'echo trained >>count'\n")
    me.write(["bash", "job.sh"], nodes=2)
    refused = me.run("submit", "job.json", check=False)
    assert (refused.returncode, "launcher: batch" in refused.stderr) == (2, True)

    code = "import subprocess; subprocess.check_call(['srun', '-n1', '-N1', 'sh', 'count.sh'])"
    (home / "count.sh").write_text("echo trained >>count\n")
    (home / "count").touch(0o666)
    (home / "count").chmod(0o666)
    status = me.submit([PYTHON, "-c", code], nodes=2).await_end()
    assert (status["state"], (home / "count").read_text().count("trained") < 2) == ("failed", True)
    assert "set launcher: batch" in "".join(status["attempts"][0]["failure"]["lastLines"])
