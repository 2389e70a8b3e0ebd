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
    ("typed", "offered"), [("re", "resubmit release results report reconcile"), ("status f", "fit")]
)
def test_completion(run, tmp_path, typed, offered):
    for name in ("fit", "f; rm x"):
        opened(tmp_path / "root", name=name)
    words = {"COMP_WORDS": f"dunscaith {typed}", "COMP_CWORD": str(len(typed.split()))}
    answer = run(_DUNSCAITH_COMPLETE="bash_complete", **words)
    assert answer.stdout.replace("plain,", "").split() == offered.split()
    assert "_DUNSCAITH_COMPLETE" in run("completion", "zsh").stdout


def test_every_help_has_an_example_and_explains_each_flag():
    commands = [dunscaith]
    for command in commands:
        assert "Example: " in command.help, command.name
        assert all(each.help for each in command.params if isinstance(each, click.Option))
        if isinstance(command, click.Group):
            commands += [command.get_command(None, name) for name in command.list_commands(None)]


def test_help_groups_every_command_on_one_whole_line(run):
    text = run("--help", COLUMNS="80").stdout
    groups = re.findall(r"(?m)^(\S.*):\n((?:  [a-z]+  .*\n)+)", text)
    listed = [line.split(None, 1) for _, lines in groups for line in lines.splitlines()]
    assert [name for name, _ in listed] == dunscaith.list_commands(None)
    assert [name for name, about in listed if not re.search(r"[^.]\.$", about)] == []
    assert (listed[0][0], groups[-1][0].startswith("Manifests")) == ("submit", True)
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize(("typed", "meant"), [("sumbit", "submit"), ("scancel", "cancel")])
def test_a_misspelt_command_is_refused_with_the_right_one(run, typed, meant):
    refused = run(typed, "job.yaml")
    assert refused.returncode == 2
    assert f"Did you mean '{meant}'?" in refused.stderr


def test_version(run):
    assert re.fullmatch(r"dunscaith \d+\.\d+\.\d+\n", run("--version").stdout)
