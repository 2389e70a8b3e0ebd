"""`stallAfter` also covers what comes before the command."""

import pytest

from tests.cluster.researcher import story, trainer


@pytest.mark.parametrize("stage", ["prolog", "healthCheck"])
def test_a_launch_that_hangs_is_ended(me, home, stage):
    (hang := home / "hang").write_text("#!/bin/sh\nexec sleep 600\n")
    hang.chmod(0o755)
    slurm = {"srunArgs": [f"--task-prolog={hang}"]} if stage == "prolog" else {}
    check = {"healthCheck": [str(hang)]} if stage == "healthCheck" else {}
    job = me.submit(trainer("done"), slurm=slurm, resilience={"stallAfter": "5s", **check})
    status = job.await_end(90)
    assert story(status) == ["failed", "launch-failed"]
    assert "stallAfter" in status["attempts"][0]["detail"]
    assert job.marks(1, "started") == []
    me.await_empty_queue()
