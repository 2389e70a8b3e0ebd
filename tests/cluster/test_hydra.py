"""The Hydra launcher on Slurm."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from tests.cluster.handle import PYTHON

pytestmark = pytest.mark.native

SUITE = Path(__file__).parents[1] / "hydra_launcher/test_suite.py"
APP = """
import os
import hydra
from helper import square

@hydra.main(version_base=None, config_path=".", config_name="config")
def main(config):
    if config.x == 2 and os.environ["DISPATCH_ATTEMPT"] == "1":
        os._exit(9)
    if config.x == 4:
        raise KeyError("no fourth")
    return square(config.x) + int(os.environ["WORLD_SIZE"])

main()
"""
KEYS = {
    "procsPerNode": 2,
    "checkpoint": "'${oc.env:HOME}/runs/${x}'",
    "recovery.rules": "[{on:[non-zero-exit],action:restart,budget:1}]",
    "extensions": "[{namespace:sweep,maxRunning:2},{namespace:slurm,partition:grace}]",
}


def test_hydras_own_suite(cluster, home):
    shutil.copy(SUITE, home)
    argv = (PYTHON, "-m", "pytest", "-q", f"--basetemp={home}/tmp", SUITE.name)
    answer = cluster.run(*argv, env={"ADAPTER": "slurm"}, timeout=900)
    assert answer.stdout.splitlines()[-1].startswith("22 passed")


def test_a_multirun_is_a_sweep_with_its_rules_and_its_results(me, cluster, home):
    (home / "app.py").write_text(APP)
    (home / "config.yaml").write_text("x: 1")
    (home / "helper.py").write_text("def square(x): return x * x")
    keys = [f"hydra.launcher.{key}={value}" for key, value in KEYS.items()]
    argv = (PYTHON, "app.py", "-m", "hydra/launcher=dunscaith", "x=2,3,4", *keys)
    answer = cluster.run(*argv, check=False, timeout=300)
    assert (answer.returncode, "KeyError: 'no fourth'" in answer.stderr) == (1, True), answer.stderr

    status = json.loads(me.run("status", "app", "--json").stdout)
    assert status["maxRunning"] == 2
    assert [(each["params"], each["state"], each["result"]) for each in status["jobs"]] == [
        ({"x": "2"}, "succeeded", {"return": 6}),
        ({"x": "3"}, "succeeded", {"return": 11}),
        ({"x": "4"}, "escalated", None),
    ]
    assert sorted(path.name for path in home.glob("runs/*")) == ["2", "3", "4"]


@pytest.mark.extras
def test_optuna_is_handed_the_return_values(me, cluster, home):
    (home / "app.py").write_text(APP)
    (home / "config.yaml").write_text("x: 1")
    (home / "helper.py").write_text("def square(x): return x * x")
    sweeper = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=4", "hydra.sweeper.n_jobs=2")
    argv = ("app.py", "-m", "hydra/launcher=dunscaith", *sweeper, "x=interval(5,9)")
    cluster.run(PYTHON, *argv, timeout=300)

    sweeps = [row["id"] for row in json.loads(me.run("list", "--json").stdout)]
    rows = [row for each in sweeps for row in json.loads(me.run("results", each, "--json").stdout)]
    [best] = home.glob("multirun/*/*/optimization_results.yaml")
    assert (len(sweeps), len(rows)) == (2, 4)
    assert yaml.safe_load(best.read_text())["best_value"] == min(
        r["result"]["return"] for r in rows
    )
