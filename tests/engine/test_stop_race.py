"""Whether an exit 0 may have been the answer to a signal that only the worker had."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from dunscaith.adapter import Handle, Phase, Run
from dunscaith.engine.observing import stop_race
from dunscaith.policy.evidence import Evidence, Outcome, SupervisorReport, TaskReport

EXIT = datetime(2030, 1, 1, tzinfo=UTC)
TASKS = (TaskReport(task=0, node="n1", outcome=Outcome.EXITED_ZERO, exited_at=EXIT),)


@pytest.mark.parametrize("is_reported", [False, True])
@pytest.mark.parametrize(
    ("has_cgroups", "in_queue", "seconds_later", "expected"),
    [
        (False, True, 0, None),
        (False, True, 9, False),
        # The accounts cannot show that no grace had begun.
        (False, False, 9, True),
        (True, False, 0, False),
    ],
)
def test_an_exit_before_the_jobs_end(
    monkeypatch, is_reported, has_cgroups, in_queue, seconds_later, expected
):
    monkeypatch.setattr(stop_race, "signals_every_process", lambda *_: not has_cgroups)
    view = SimpleNamespace(error=None)
    context = SimpleNamespace(view=view, is_witness=False, host=None, record=None)
    report = SupervisorReport(at=EXIT, tasks=TASKS, tasks_dead=True) if is_reported else None
    evidence = Evidence(tasks=TASKS, supervisor=report, in_queue=in_queue)
    end = EXIT + timedelta(seconds=seconds_later)
    run = Run(Handle(id="1"), "token", Phase.ENDED, "FAILED", end=end)
    # Within the same second, only the supervisor's report can tell.
    expected = not is_reported if expected is None else expected
    assert stop_race.is_overtaken(context, evidence, run) is expected
