"""The `python` setting names a wrapper that prints a banner, at a path that only the nodes have."""

import pytest

from tests.cluster.handle import NODES, PYTHON
from tests.cluster.researcher import rule, story, trainer

# Each host has a /dev/shm of its own, but Docker's cannot hold a program.
pytestmark = pytest.mark.native
WRAPPER = "/dev/shm/site-python"
SCRIPT = f"""#!/bin/sh
echo 'Welcome. You have'; echo 4242; printf 'hours left'
exec {PYTHON} "$@"
"""


def test_a_job_of_a_later_format_runs_and_can_be_changed_and_visited(me, cluster):
    for node in NODES:
        cluster.admin("install", "/dev/stdin", WRAPPER, host=node, input=SCRIPT)
    me.configure(python=WRAPPER)
    launch = {"prepareNode": ["echo prepared"]}
    job = me.submit(trainer("crash:3", "train"), rule("non-zero-exit", "restart"), launch=launch)
    assert (job.record.job.python, job.record.format >= 2) == (WRAPPER, True)
    job.await_training(2)

    visit = job.run("exec", "--", "sh", "-c", "cat; echo $DISPATCH_ATTEMPT", input="in\n")
    assert (visit.stdout, "Welcome" in visit.stderr) == ("in\n2\n", True)
    job.run("exec", "--", "sh", "-c", "echo weights >/dev/shm/model")
    me.run("cp", f"{job.id}:/dev/shm/model", "copy")
    assert (me.home / "copy").read_text() == "weights\n"

    me.tell("finish")
    assert story(job.await_end()) == ["succeeded", "non-zero-exit restart", "none"]
    job.run("resubmit", "--env=A=1")
    assert story(job.await_end())[0] == "succeeded"
    assert job.marks(3, "started")[0]["env"]["A"] == "1"
