import os
import pwd
import subprocess
import sys
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import pytest

from dunscaith.errors import BadInputError
from dunscaith.spec.settings import Settings, load_settings
from dunscaith_slurm.options import SlurmSettings
from tests.spec.reading import SLURM, SMALLEST, extension, read


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def load(tmp_path: Path, monkeypatch) -> Callable[..., Settings]:
    monkeypatch.setattr("dunscaith.spec.settings_files.SITE_FILE", str(tmp_path / "site.yaml"))

    def load(user: str, site: str = "", **environ: str) -> Settings:
        write(tmp_path / "site.yaml", site)
        write(tmp_path / ".config/dunscaith/config.yaml", user)
        return load_settings([SLURM], {"HOME": str(tmp_path), **environ})

    return load


def test_empty_files_change_nothing(load):
    assert read(SMALLEST, settings=load("# nothing\n", "slurm:\n")) == read(SMALLEST)


def test_the_user_overrides_the_site_key_by_key(load):
    settings = load(
        site="followUps: false\npython: /a/python\nrendezvousHost: '{node}-ib'\n"
        "slurm: {partition: batch, qos: low, gpuRequest: none}",
        user="python: /b/python\nsubmitFromCompute: false\nslurm: {qos: high}",
    )
    assert (settings.follow_ups, settings.submit_from_compute) == (False, False)
    assert (settings.python, settings.rendezvous_host) == ("/b/python", "{node}-ib")
    assert settings.section(SLURM) == SlurmSettings(
        partition="batch", qos="high", gpu_request="none"
    )


def test_the_job_overrides_the_settings_key_by_key(load):
    settings = load("slurm: {qos: low, account: lab, exclusive: true, exclude: n1, keepEnv: [A]}")
    job = read(
        extension("slurm", "qos: high, account: , exclusive: false, exclude: n2"), "j", settings
    )
    assert job.options["slurm"] == SlurmSettings(
        qos="high", account="lab", exclude=("n2",), keep_env=("A",)
    )


def test_defaults_reach_a_job_with_no_extensions(load):
    settings = load("launch: {launcher: torchrun}\nresilience: {grace: 5m, stallAfter: 1h}")
    job = read(SMALLEST, settings=settings)
    assert job.plan.torchrun
    assert job.resilience.stall_after == timedelta(hours=1)
    for limit, seconds in {"4m": 120, "6m": 180, "1h": 300}.items():
        grace = read(f"{SMALLEST}timeLimit: {limit}", settings=settings).resilience.grace
        assert grace == timedelta(seconds=seconds)
    assert (
        read(extension("resilience", "stallAfter: 0s"), "j", settings).resilience.stall_after
        is None
    )


def test_the_root_is_expanded(load, tmp_path):
    user = pwd.getpwuid(os.getuid()).pw_name
    assert load("root: /scratch/{user}/jobs", USER="other").root == f"/scratch/{user}/jobs"
    assert load("root: ~/jobs").root == f"{tmp_path}/jobs"
    assert load("root: '~'").root == str(tmp_path)


def test_xdg_config_home_counts_only_when_absolute(load, tmp_path):
    write(tmp_path / "xdg/dunscaith/config.yaml", "root: /xdg")
    assert load("root: /home", XDG_CONFIG_HOME=str(tmp_path / "xdg")).root == "/xdg"
    assert load("root: /home", XDG_CONFIG_HOME="xdg").root == "/home"


BAD_SETTINGS = {
    "root: jobs": '/root is "jobs"; write an absolute path',
    "root: ~": "YAML reads that as no value",
    "root: /scratch/$USER": "only {user} and a leading ~ are expanded",
    "root: /scratch/{name}": "only {user}",
    "python: python3": "write an absolute path",
    "followUps: no": "write true or false",
    "follow_ups: false": 'did you mean "followUps"?',
    "rendezvousHost: '{host}'": "in which {node} is expanded",
    "partition: gpu": "move it under slurm",
    "pbs: {}": 'unknown object member name "pbs"',
    "slurm: [a]": "/slurm is a list; write a mapping",
    "slurm: {gpuRequest: tres}": "write 'gres', 'gpus-per-node' or 'none'",
    "slurm: {qos: a, qos: b}": "/slurm/qos is given twice",
    "resilience: {grace: 60}": "/resilience/grace is 60",
    "- a": "the file is a list",
    "a: b: c": "not valid YAML",
}


@pytest.mark.parametrize(("text", "message"), BAD_SETTINGS.items(), ids=BAD_SETTINGS)
def test_bad_settings(load, tmp_path, text, message):
    with pytest.raises(BadInputError) as caught:
        load("", site=text)
    said = str(caught.value).splitlines()[0]
    assert said.startswith(f"settings file {tmp_path}/site.yaml: line 1: ")
    assert message in said


def test_without_a_file_neither_yaml_nor_an_adapter_is_loaded(tmp_path):
    code = f"""
import sys
import dunscaith.spec.load, dunscaith_slurm.options
from dunscaith.spec import settings, settings_files
settings_files.SITE_FILE = {str(tmp_path / "site.yaml")!r}
namespaces = iter(["untouched"])
print(settings.load_settings(namespaces) == settings.Settings(), *namespaces, "yaml" in sys.modules)
"""
    environ = {"HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output(
        [sys.executable, "-c", code], env=environ, text=True, timeout=60
    )
    assert printed == "True untouched False\n"
