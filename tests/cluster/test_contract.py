"""Slurm keeps the scheduler's contract, through either transport."""

import shutil

import pytest

from tests.adapters import contract
from tests.cluster.researcher import rule, story, trainer
from tests.cluster.test_causes import preempt


@pytest.fixture(params=["commands", "pyslurm"])
def transport(request, cluster):
    imports = cluster.run("python", "-c", "import pyslurm", check=False).returncode == 0
    if request.param == "pyslurm" and not imports:
        pytest.skip("pyslurm needs Slurm 25.11, which no Debian release has")
    return request.param


def test_the_contract(cluster, home, transport):
    shutil.copy(contract.__file__, home)
    answer = cluster.run("python", "contract.py", "slurm", transport, timeout=300, check=False)
    assert (answer.returncode, answer.stderr) == (0, "")


def test_a_job_recovers_through_the_transport(me, cluster, transport):
    me.configure(f"transport: {transport}")
    shell = me.wrap("squeue", "exit 1") if transport == "pyslurm" else None
    rules = rule("preempted", "resubmit")
    job = me.submit(trainer("train", "done"), rules, slurm={"partition": "spot"}, shell=shell)
    job.await_training()
    preempt(cluster)
    assert story(job.await_end()) == ["succeeded", "preempted resubmit", "none"]
