"""What jobs write in their snapshots, under the local adapter."""

import os
import sys

import pytest

import dunscaith
from tests.cluster.handle import wait_for
from tests.commands import run_command

FIT = """
import os, sys, helper
with open("model.pt", "a") as model, open("notes", "a") as notes:
    model.write(sys.argv[1]), notes.write(sys.argv[1])
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    for name in ("XDG_STATE_HOME", "XDG_CONFIG_HOME", "DUNSCAITH_ROOT"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "src").mkdir()
    for name, text in {"fit.py": FIT, "helper.py": "", "notes": "-"}.items():
        (tmp_path / "src" / name).write_text(text)
    return lambda *argv: run_command(argv, tmp_path, dict(os.environ))


def finished(*command, **sweep):
    keys = {"command": [sys.executable, *command], "nodes": 1, "workDir": "src"}
    keys["extensions"] = [{"namespace": "launch", "snapshot": True}]
    job = dunscaith.submit(dunscaith.load(keys, sweep=sweep), adapter="local")
    return dunscaith.wait(job.id, timeout=120)


def test_each_member_has_its_own_files_and_prune_keeps_them(run, tmp_path):
    sweep = finished("fit.py", "${x}", x=["a", "b"])
    dunscaith.resubmit(sweep.jobs[1].id)
    assert dunscaith.wait(sweep.id, timeout=120).state == "succeeded"
    for member, text in zip(sweep.jobs, ["a", "bb"], strict=True):
        assert run("pull", member.id, text).returncode == 0
        pulled = {path.name: path.read_text() for path in (tmp_path / text).iterdir()}
        assert pulled == {"model.pt": text, "notes": f"-{text}"}

    copy = tmp_path / f"DUNSCAITH_ROOT/jobs/{sweep.jobs[0].id}/private/snapshot"
    wait_for(lambda: not (copy / "fit.py").exists(), "the unchanged files to be removed")

    untouched = finished("-c", "import helper  # ${x}", x=["a"])
    run("reconcile")
    answer = run("prune", "--older-than", "0s")
    assert (answer.stdout.split(), "see pull" in answer.stderr) == ([untouched.id], True)
    assert run("prune", sweep.id, "--with-outputs").stdout.split() == [sweep.id]
