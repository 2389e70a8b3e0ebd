"""A service that cannot be read stops no command for the rest of the root."""

import pytest


@pytest.mark.parametrize(("command", "code"), [("list", 0), ("status fit-a", 0), ("reconcile", 1)])
def test_a_service_that_cannot_be_read_hides_no_job(run, root, scheduler, jobs, command, code):
    loop = root / "services" / ("1" * 26)
    loop.parent.mkdir()
    loop.symlink_to(loop)
    answer = run(*command.split())
    assert answer.returncode == code
    assert any(record.id in answer.stdout for record in jobs.values())
    assert (loop.name in answer.stderr) == bool(code)
