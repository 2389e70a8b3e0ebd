"""init, completion and help."""

import re

import click
import pytest

from dunscaith.cli.main import dunscaith
from tests.records.making import opened
from tests.spec.reading import read


def test_init_never_overwrites(run, tmp_path):
    assert run("init").returncode == 0
    assert run("check", "job.yaml").returncode == 0
    (tmp_path / "job.yaml").write_text("mine")
    assert run("init").returncode == 2
    assert (tmp_path / "job.yaml").read_text() == "mine"


def test_all_that_init_comments_out_is_valid(run):
    text = re.sub(r"(?m)^( *)# (?=[a-z -])", r"\1", run("init", "-").stdout)
    job = read(text)
    assert (len(job.file.recovery.rules), job.options["slurm"].partition) == (3, "gpu")


@pytest.mark.parametrize(
    ("typed", "offered"), [("re", "results release resubmit reconcile report"), ("status f", "fit")]
)
def test_completion(run, tmp_path, typed, offered):
    for name in ("fit", "f; rm x"):
        opened(tmp_path / "root", name=name)
    words = {"COMP_WORDS": f"dunscaith {typed}", "COMP_CWORD": str(len(typed.split()))}
    answer = run(_DUNSCAITH_COMPLETE="bash_complete", **words)
    assert answer.stdout.replace("plain,", "").split() == offered.split()
    assert "_DUNSCAITH_COMPLETE" in run("completion", "zsh").stdout


def test_every_help_has_an_example():
    commands = [dunscaith]
    for command in commands:
        assert "Example: " in command.help, command.name
        if isinstance(command, click.Group):
            commands += [command.get_command(None, name) for name in command.list_commands(None)]


def test_version(run):
    assert re.fullmatch(r"dunscaith \d+\.\d+\.\d+\n", run("--version").stdout)
