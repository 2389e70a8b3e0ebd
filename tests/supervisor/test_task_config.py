"""The config that a supervisor builds for its shims."""

from contextlib import suppress
from types import SimpleNamespace

import pytest

from dunscaith.engine.host import Host
from dunscaith.records.root import Root
from dunscaith.supervisor.task_config import task_config
from tests.records.making import RUNNING, lived

LIMITS = {"umask": "63", "RLIMIT_NOFILE": "4096"}
HEARTBEAT = SimpleNamespace(port=5000, secret="secret", heirs=())


@pytest.fixture
def record(root):
    record = lived(root, RUNNING)
    record.write_private(record.paths.environment, {})
    return record


def limits_given(root, record):
    host, claim = Host(Root(root, "supervisor")), record.state.attempt.claim
    return task_config(host, record, claim, 0, ["fit"], HEARTBEAT)["limits"]


def test_a_job_that_has_no_limits_file_gets_no_limits(root, record):
    assert limits_given(root, record) == {}


def test_a_root_that_is_away_for_any_one_call_never_drops_the_limits(root, record, monkeypatch):
    record.write_private(record.paths.limits, LIMITS)
    aside, calls, outage_at = root.with_name("aside"), 0, None

    def with_outage(real):
        def call(path):
            nonlocal calls
            if (calls := calls + 1) != outage_at:
                return real(path)
            root.rename(aside)
            try:
                return real(path)
            finally:
                aside.rename(root)

        return call

    for name in ("read", "entries", "modified"):
        monkeypatch.setattr(record.disk, name, with_outage(getattr(record.disk, name)))
    assert limits_given(root, record) == LIMITS
    for outage_at in range(1, calls + 1):
        calls = 0
        with suppress(OSError):  # the supervisor waits for the root, and tries again
            assert limits_given(root, record) == LIMITS, outage_at
