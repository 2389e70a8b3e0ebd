"""Every attempt of a member is the job that was submitted. These run on the local adapter."""

import json
import os
import pickle
import subprocess
import sys

import pytest

import dunscaith

pytest.importorskip("hydra")

APP = """
import json, multiprocessing, os, pathlib, sys
import hydra

class Box:
    def __init__(self, value):
        self.value = value

def boxed(x):
    return Box(x * x)

def only_the_config_names_this():
    return "found"

@hydra.main(version_base=None, config_path=".", config_name="config")
def main(config):
    seen = {"x": config.x, "word": config.word, "size": config.model.size, "out": config.out}
    with open("seen", "a") as file:
        print(json.dumps(seen | {"checkpoint": os.environ["DISPATCH_CHECKPOINT"]}), file=file)
    for path in map(pathlib.Path, ("config.yaml", "model/a.yaml", "model/b.yaml")):
        path.write_text(path.read_text().replace("submitted", "edited"))
    if config.x == 1 and os.environ["DISPATCH_ATTEMPT"] == "1":
        sys.exit(9)
    for method in config.pools:
        with multiprocessing.get_context(method).Pool(1) as pool:
            [box] = pool.map(boxed, [3])
        assert (type(box), box.value) == (Box, 9)
    if config.pools:
        assert hydra.utils.get_method("__main__.only_the_config_names_this")() == "found"
    return config.x

if __name__ == "__main__":
    main()
"""
CONFIG = """
defaults: [_self_, {model: a}, {override hydra/launcher: dunscaith}]
x: 0
word: submitted
pools: []
out: ${now:%H%M%S.%f}
hydra:
  launcher:
    adapter: local
    checkpoint: ${oc.env:HOME}/runs/${x}
    recovery: {rules: [{"on": [non-zero-exit], action: restart, budget: 1}]}
"""


@pytest.fixture
def multirun(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "config.yaml").write_text(CONFIG)
    (tmp_path / "model").mkdir()
    for name in "ab":
        (tmp_path / f"model/{name}.yaml").write_text(f"size: {name} submitted")
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}

    def multirun(*overrides):
        argv, environment = (sys.executable, "app.py", "-m", *overrides), {"HOME": str(tmp_path)}
        done = subprocess.run(
            argv, cwd=tmp_path, env=kept | environment, capture_output=True, text=True
        )
        return done, [json.loads(line) for line in (tmp_path / "seen").read_text().splitlines()]

    return multirun


def test_an_edit_and_the_clock_change_no_attempt_and_no_later_batch(multirun):
    checkpoint = "hydra.launcher.checkpoint='${oc.env:HOME}/${now:%f}/${oc.select:hydra.job.num}'"
    done, seen = multirun("x=1", "model=a,b", "hydra.sweeper.max_batch_size=1", checkpoint)
    assert done.returncode == 0, done.stderr
    assert [(each["word"], each["size"]) for each in seen[::2]] == [
        ("submitted", f"{name} submitted") for name in "ab"
    ]
    assert seen[::2] == seen[1::2]
    assert seen[0]["out"][:6] != seen[2]["out"][:6]


def test_a_pool_runs_a_function_of_the_tasks_own_file(multirun):
    done, seen = multirun("x=2", "pools=[fork,spawn,forkserver]")
    assert (done.returncode, len(seen)) == (0, 1), done.stderr


STRUCTURED = """
import dataclasses, os, hydra, omegaconf
SCALE, UNUSED = 1, os.urandom(5_000_000)

def unused():
    return UNUSED

@dataclasses.dataclass
class Config:
    x: int = 0
    def scaled(self):
        return self.x * SCALE

hydra.core.config_store.ConfigStore.instance().store("structured", Config)

@hydra.main(version_base=None, config_name="structured")
def main(config):
    global SCALE
    SCALE = 10
    print(omegaconf.OmegaConf.to_object(config).scaled(), file=open("seen", "a"), flush=True)

main()
"""


def test_a_structured_config_shares_the_tasks_globals_and_unused_ones_stay(multirun, tmp_path):
    (tmp_path / "app.py").write_text(STRUCTURED)
    done, seen = multirun("hydra/launcher=dunscaith", "hydra.launcher.adapter=local", "x=2")
    assert (done.returncode, seen) == (0, [20]), done.stderr
    [archive] = tmp_path.glob(".local/state/dunscaith/jobs/*/private/function.zip")
    assert archive.stat().st_size < 1_000_000


def test_a_point_that_comes_again_shares_the_first_result(multirun):
    done, seen = multirun("x=2,2,3,2,3", "hydra.sweeper.max_batch_size=3")
    assert (done.returncode, sorted(each["x"] for each in seen)) == (0, [2, 3]), done.stderr


def test_another_point_does_not_resume_from_an_earlier_batch(multirun):
    done, seen = multirun("x=2", "word=a,b", "hydra.sweeper.max_batch_size=1")
    assert (done.returncode, len(seen), "put ${word} or" in done.stderr) == (1, 1, True)


def test_a_member_takes_an_override_that_a_resubmit_has_changed(multirun, tmp_path):
    multirun("x=2", "word=a")
    root = tmp_path / ".local/state/dunscaith"
    [member] = dunscaith.results("app", root=root)
    dunscaith.resubmit(member, root=root, set={"command.6": "word=b"})
    assert dunscaith.future(member, root=root).result().cfg.word == "b"
    assert dunscaith.wait("app", root=root).state == "succeeded"


# What the launcher of release 0.2 wrote for its members.
AS_RELEASE_0_2 = """
import pickle, cloudpickle
from hydra.core.singleton import Singleton
from hydra_plugins.dunscaith_launcher import _batch, launcher

def launch(self, job_overrides, initial_job_idx):
    rest = cloudpickle.dumps((_batch.Batch(*self._program, 0), Singleton.get_state()))
    pathlib.Path("batch.pickle").write_bytes(pickle.dumps(sys.path) + rest)
    pathlib.Path("seen").touch()
    return []

hydra.core.plugins.Plugins.instance().class_name_to_class[
    launcher.DunscaithConfig._target_
].launch = launch
main()
"""


def test_a_member_that_release_0_2_submitted_goes_on_and_keeps_its_config(multirun, tmp_path):
    (tmp_path / "app.py").write_text(APP.partition("if __name__")[0] + AS_RELEASE_0_2)
    multirun("x=2")
    argv = (sys.executable, "-m", "hydra_plugins.dunscaith_launcher._member", tmp_path, "x=2")
    names = ("JOB_ID", "SWEEP_INDEX", "ATTEMPT", "CHECKPOINT", "RESULT_FILE")
    environment = os.environ | {f"DISPATCH_{name}": "0" for name in names}
    for word in ("first", "second"):
        (tmp_path / "config.yaml").write_text(CONFIG.replace("submitted", word))
        subprocess.run(argv, cwd=tmp_path, env=environment, check=True)
    first, second = (tmp_path / "seen").read_text().splitlines()
    assert (first, json.loads(first)["word"]) == (second, "first")
    assert pickle.loads((tmp_path / "0.pickle").read_bytes()).return_value == 2


@pytest.mark.extras
def test_optuna_goes_on_after_it_has_suggested_a_point_twice(multirun, tmp_path):
    sweeper = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=9", "hydra.sweeper.n_jobs=3")
    done, seen = multirun(*sweeper, "x=choice(2,3)")
    assert done.returncode == 0, done.stderr
    points = [each["x"] for each in seen]
    [best] = tmp_path.glob("multirun/*/*/optimization_results.yaml")
    assert len(points) == len(set(points))
    assert f"best_value: {min(points)}" in best.read_text()
