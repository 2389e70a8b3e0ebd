"""should_stop, mark_done and saving, in a loop written by hand."""

import ast
import os
import re
import shutil
import signal
import subprocess
from importlib.metadata import distributions
from zipfile import ZipFile

import pytest

from tests.callbacks.running import (
    CHECKOUT,
    PYTHON,
    Job,
    check_that_members_share_no_checkpoint,
    steps,
    warm,
)
from tests.cluster.installation import build_wheel


@pytest.fixture(scope="module")
def server():
    with warm() as server:
        yield server


@pytest.fixture(scope="module")
def with_torch():
    with warm("torch.distributed.checkpoint") as server:
        yield server


@pytest.fixture
def job(server, tmp_path):
    return Job(server, "by_hand.py", tmp_path)


SOURCES = [*CHECKOUT.glob("dunscaith/callbacks/*.py"), *CHECKOUT.glob("dunscaith/hooks/*.py")]


def bare(code, **variables):
    """In an interpreter that has only the standard library and the checkout."""
    variables = {"PYTHONPATH": str(CHECKOUT), "DISPATCH_JOB_ID": "1", **variables}
    argv = [PYTHON, "-S", "-B", "-c", code]
    return subprocess.run(argv, env=variables, stdout=subprocess.PIPE, text=True, timeout=120)


def test_it_loads_nothing_else_of_ours():
    loaded = bare("import sys, dunscaith.callbacks; print(*sys.modules)").stdout.split()
    ours = {name.partition(".")[2].partition(".")[0] for name in loaded if "dunscaith" in name}
    assert ours == {"", "callbacks", "hooks"}


def test_it_installs_alone_with_no_command_to_hide_the_real_one(tmp_path):
    with ZipFile(build_wheel(CHECKOUT / "callbacks", tmp_path)) as wheel:
        wheel.extractall(site := tmp_path / "site")
    [installed] = distributions(path=[str(site)])
    assert (installed.requires, len(installed.entry_points)) == (None, 0)
    modules = {path.relative_to(CHECKOUT) for path in SOURCES}
    assert {path.relative_to(site) for path in site.rglob("*.py*")} == modules
    code = "import sys; sys.path.remove(''); import dunscaith.callbacks as c; print(c.__file__)"
    assert bare(code, PYTHONPATH=str(site)).stdout.startswith(str(site))


def test_its_syntax_is_that_of_python_3_9():
    paths = [CHECKOUT / "dunscaith/__init__.py", *SOURCES]
    for source in (path.read_text() for path in paths):
        ast.parse(source, feature_version=(3, 9))
        assert (
            " | " not in re.sub(r'"[^"]*"', "", source)
            or "from __future__ import annotations" in source
        )


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGUSR2"])
def test_a_signal_stops_it_even_when_repeated_in_the_save(job, name):
    job.variables["DISPATCH_STOP_SIGNAL"] = "SIGUSR2"
    assert job.run({"step 4": name, "save 4": name}).story == ("stopped", steps(1, 4))
    assert job.run().story == ("done", steps(5, 8))


def test_a_signal_before_the_first_call_under_an_old_release(job):
    job.variables = {"DISPATCH_JOB_ID": "1"}
    assert job.run({"start": "SIGUSR1"}).story == ("stopped", [1])


def test_the_stop_file_alone(job):
    job.variables["DISPATCH_STOP_SIGNAL"] = "none"
    assert job.run({"start": "file"}).story == ("stopped", [1])


def test_a_stop_file_that_comes_later(tmp_path):
    code = """
import os, pathlib, dunscaith.callbacks as c
print(c.should_stop())
pathlib.Path(os.environ["DISPATCH_STOP_FILE"]).touch()
while not c.should_stop(): pass
print(c.should_stop())"""
    assert bare(code, DISPATCH_STOP_FILE=str(tmp_path / "stop")).stdout == "False\nTrue\n"


def test_two_ranks_agree_and_survive_a_kill(with_torch, tmp_path):
    job = Job(with_torch, "by_hand.py", tmp_path)
    assert job.run({"start": "file"}, ranks=2).story == ("stopped", [1])
    assert job.run({"step 4": "SIGTERM"}, ranks=2).story == ("stopped", steps(2, 4))
    assert job.run({"save 6": "SIGKILL"}, ranks=2).story == ("killed", steps(5, 6))
    assert job.run(ranks=2).story == ("done", steps(5, 8))


def test_after_a_short_step_two_ranks_skip_one_vote_and_a_lone_one_never(with_torch, tmp_path):
    for ranks, asked, stopped in [(2, 2, 2), (2, 3, 4), (2, 4, 4), (1, 3, 3)]:
        job = Job(with_torch, "by_hand.py", tmp_path / f"{ranks}-{asked}")
        attempt = job.run({f"step {asked}": "SIGTERM"}, ranks=ranks, short_steps=True)
        assert attempt.story == ("stopped", steps(1, stopped))


@pytest.mark.parametrize(("step", "resumed"), [(3, 1), (6, 4)])
def test_a_kill_in_a_save(job, step, resumed):
    assert job.run({f"save {step}": "SIGKILL"}).ending == "killed"
    assert job.run().story == ("done", steps(resumed, 8))
    assert sorted(os.listdir(job.out)) == ["step-3", "step-6"]


@pytest.mark.parametrize("last", ["vote", "gather"])
@pytest.mark.parametrize("keeps_group", [True, False])
def test_a_slow_thread_of_gloos_neither_aborts_nor_hangs_the_exit(
    with_torch, tmp_path, keeps_group, last
):
    job = Job(with_torch, "slow_gloo.py", tmp_path)
    for _ in range(5 if keeps_group else 2):
        attempt = job.run(ranks=2, keeps_group=keeps_group, last=last)
        assert (attempt.codes, "slowed" in attempt.journal) == ([0, 0], True), attempt.log


def test_ranks_with_disks_of_their_own_resume_one_step_or_all_fail(with_torch, tmp_path):
    job, plan = Job(with_torch, "by_hand.py", tmp_path), {"ranks": 2, "own_disks": True}
    assert job.run({"step 4": "SIGTERM"}, **plan).story == ("stopped", steps(1, 4))
    shutil.rmtree(tmp_path / "disk-1/out/step-4")
    assert job.run({"step 5": "SIGTERM"}, **plan).story == ("stopped", steps(4, 5))
    shutil.rmtree(tmp_path / "disk-1")
    failed = job.run(**plan)
    assert failed.story == ("exit codes [1, 1]", [])
    assert "rank 0 finds step 5, rank 1 finds none" in failed.log
    assert job.run(**plan, looks="before the ranks meet").story == ("exit codes [1, 1]", [6])


@pytest.mark.parametrize("looks", ["on one rank first", "elsewhere on one rank"])
def test_one_rank_may_look_for_a_checkpoint_alone(with_torch, tmp_path, looks):
    job = Job(with_torch, "by_hand.py", tmp_path)
    job.run({"step 4": "SIGTERM"}, ranks=2)
    assert job.run(ranks=2, looks=looks).story == ("done", steps(5, 8))


@pytest.mark.parametrize(
    "writer",
    [
        *("thread", "closure", "service", "pool", "process_pool", "queued", "told_queued"),
        *("program", "handled", "open_file", "async_save"),
    ],
)
def test_a_save_in_the_background_is_sealed_only_when_written(with_torch, tmp_path, writer):
    job = Job(with_torch, "background.py", tmp_path)
    ranks = 2 if writer == "async_save" else 1
    assert job.run(writer=writer, ranks=ranks).journal == ["read 1", "read 2"]


@pytest.mark.parametrize(
    ("writer", "error"),
    [
        ("nothing", "nothing was written"),
        ("failing", "disk is full"),
        ("failing_at_once", "disk is full"),
        ("failing_queued", "nothing is saved"),
        *(
            (name, "nothing is saved")
            for name in ("hung", "failing_thread", "failing_process", "failing_program")
        ),
    ],
)
def test_a_save_that_writes_nothing_or_fails_is_not_sealed(with_torch, tmp_path, writer, error):
    job = Job(with_torch, "background.py", tmp_path)
    attempt = job.run(writer=writer)
    assert (attempt.codes, job.saved()) == ([1], [])
    assert error in attempt.log


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_loaders_worker_outlives_a_sigterm_to_all_but_not_its_trainer(
    with_torch, tmp_path, method
):
    attempt = Job(with_torch, "loading.py", tmp_path).run(
        {"batch 1": "SIGTERM to all"}, method=method
    )
    assert (attempt.codes, attempt.reached("batch")) == ([0], steps(1, 8))


def test_a_directory_that_it_did_not_complete_is_kept_but_not_resumed(job):
    (job.out / "step-6").mkdir(parents=True)
    (job.out / "step-6/rank-0").write_text("half")
    assert job.run().story == ("done", steps(1, 8))
    assert (job.out / "incomplete-step-6/rank-0").read_text() == "half"


def test_outside_dunscaith_it_only_saves(job):
    job.variables = {}
    attempt = job.run()
    assert (attempt.ending, attempt.journal[-1]) == ("unmarked", "handlers")
    assert sorted(os.listdir(job.directory)) == ["journal", "log", "out"]
    assert job.run({"step 7": "SIGTERM"}).codes == [-signal.SIGTERM]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_sigterm_still_ends_a_pools_worker(tmp_path, method):
    (tmp_path / "pooled.py").write_text("import signal, dunscaith.callbacks\n")
    code = f"""
import multiprocessing, pooled
with multiprocessing.get_context({method!r}).Pool(1) as pool:
    print(pool.apply(eval, ["int(__import__('pooled').signal.getsignal(15))"]))"""
    assert bare(code, PYTHONPATH=f"{CHECKOUT}:{tmp_path}").stdout == "0\n"


def test_a_signal_while_python_unloads_its_modules_is_ignored():
    code = """
import os, dunscaith.callbacks
class Late:
    def __del__(self, kill=os.kill, write=os.write, pid=os.getpid()):
        kill(pid, 15)
        write(1, b"alive")
late = Late()"""
    answer = bare(code)
    assert (answer.returncode, answer.stdout) == (0, "alive")


def test_members_of_a_sweep_share_no_checkpoint(job):
    check_that_members_share_no_checkpoint(job)


def test_the_launchers_sigterm_ends_the_peer_of_a_rank_that_has_crashed(with_torch, tmp_path):
    """torchrun would kill it only after its time-out, which is longer here than the test's."""
    job = Job(with_torch, "under_torchrun.py", tmp_path)
    attempt = job.run(script=str(job.script.with_name("crashing.py")))
    assert attempt.codes == [1]
    assert "ValueError: the first error" in attempt.log
    assert re.search(r"Root Cause.*rank +: 1 ", attempt.log, re.DOTALL)
