"""Runs the command on a machine with no Slurm."""

import subprocess
import sys

import pytest


@pytest.fixture
def environment(tmp_path):
    return {"PATH": str(tmp_path), "HOME": str(tmp_path), "DUNSCAITH_ROOT": str(tmp_path / "root")}


@pytest.fixture
def run(tmp_path, environment):
    def run(*argv, input=None, **variables):
        argv = [sys.executable, "-m", "dunscaith", *argv]
        options = {"capture_output": True, "text": True, "input": input}
        answer = subprocess.run(argv, cwd=tmp_path, env=environment | variables, **options)
        assert "Traceback" not in answer.stderr
        return answer

    return run
