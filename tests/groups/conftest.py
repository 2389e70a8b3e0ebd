import pytest

from tests.groups.bench import Bench, WillingScheduler


@pytest.fixture
def bench(tmp_path, monkeypatch, no_fsync):
    for name in ("XDG_STATE_HOME", "XDG_CONFIG_HOME", "DUNSCAITH_ROOT"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.chdir(tmp_path)
    scheduler = WillingScheduler()
    monkeypatch.setattr("dunscaith_local.adapter.LocalAdapter.connect", lambda *_: scheduler)
    return Bench(tmp_path, scheduler)
