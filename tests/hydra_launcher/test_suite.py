"""Hydra's own tests of a launcher. tests/cluster runs this file on Slurm too."""

import os

import pytest

common = pytest.importorskip("hydra.test_utils.launcher_common_tests")

ADAPTER = f"hydra.launcher.adapter={os.environ.get('ADAPTER', 'local')}"


@pytest.fixture(autouse=True)
def own_root(tmp_path_factory, monkeypatch):
    for name in ("XDG_STATE_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path_factory.mktemp("home")))
    monkeypatch.delenv("DUNSCAITH_ROOT", raising=False)
    monkeypatch.chdir(os.getcwd())  # some of Hydra's tests leave it
    # Before Hydra's fixture saves the singletons, or it would restore them without the plugins.
    pytest.importorskip("hydra.core.plugins").Plugins.instance()


@pytest.mark.parametrize(("launcher_name", "overrides"), [("dunscaith", [ADAPTER])])
class TestLauncher(common.LauncherTestSuite):
    def test_a_failure_keeps_its_config_and_its_traceback(
        self, hydra_sweep_runner, launcher_name, overrides, tmpdir, monkeypatch
    ):
        # The sweeper would raise the error, and hand back nothing.
        monkeypatch.setattr("hydra.core.utils.JobReturn.return_value", property(lambda self: None))
        overrides = [f"hydra/launcher={launcher_name}", *overrides, "+x=0"]
        place = (None, "hydra.test_utils.a_module", lambda config: 1 / config.x, "configs")
        with hydra_sweep_runner(*place, "compose.yaml", overrides, temp_dir=tmpdir) as sweep:
            [[returned]] = sweep.returns
        assert (returned.cfg.x, type(error := returned._return_value)) == (0, ZeroDivisionError)
        assert "1 / config.x" in str(error.__cause__)


@pytest.mark.parametrize(
    ("task_launcher_cfg", "extra_flags"), [({}, ["-m", "hydra/launcher=dunscaith", ADAPTER])]
)
class TestIntegration(common.IntegrationTestSuite):
    pass


@pytest.mark.parametrize(
    ("launcher_name", "overrides"),
    [("dunscaith", [ADAPTER, "hydra/sweeper=basic", "hydra.sweeper.max_batch_size=2"])],
)
class TestBatches(common.BatchedSweeperTestSuite):
    pass
