"""The reference's tables say what the code does."""

import re
from typing import get_args

import click
import pytest
import yaml

from dunscaith import __all__ as exported
from dunscaith.cli.main import dunscaith
from dunscaith.engine import describe
from dunscaith.manifest.model import Manifest
from dunscaith.policy.usage import Usage
from dunscaith.records.events import Event
from dunscaith.spec import settings
from dunscaith.spec.extensions import Notify, Resilience
from dunscaith.spec.job import JobFile
from dunscaith.spec.launch import Launch
from dunscaith.spec.rules import Rule
from dunscaith.spec.server import Serving
from dunscaith.spec.sweep import SweepOptions
from dunscaith.spec.words import Action, Cause
from dunscaith_slurm.options import SlurmOptions, SlurmSettings
from tests.manual.pages import code, rows, section

# Said once, above the table.
COMMON_FLAGS = {"--json", "--root"}


def keys(model, prefix=""):
    return {prefix + (field.alias or name) for name, field in model.model_fields.items()}


def first_column(page, heading):
    return {word for row in rows(section(page, heading)) for word in code(row[0])}


def commands(group=dunscaith, prefix=""):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        if isinstance(command, click.Group):
            yield from commands(command, f"{name} ")
        else:
            arguments = command.collect_usage_pieces(click.Context(command))[1:]
            options = [each for each in command.params if isinstance(each, click.Option)]
            flags = {flag for each in options for flag in (each.opts[-1], *each.secondary_opts)}
            yield " ".join([prefix + name, *arguments]), flags - COMMON_FLAGS


def test_the_commands_have_their_arguments_and_flags():
    selectors = " ".join(first_column("commands.md", "Several jobs"))
    written = {}
    for usage, _, flags in rows(section("commands.md", "Commands")):
        spelt = re.sub("[Ss]electors", selectors, flags)
        written[usage.strip("`").replace("\\", "")] = set(re.findall(r"--[a-z-]+", spelt))
    assert written == dict(commands())


@pytest.mark.parametrize(
    ("page", "heading", "expected"),
    [
        ("job-file.md", "Top level", keys(JobFile) | {"extensions"}),
        ("job-file.md", "Rules", keys(Rule)),
        ("job-file.md", "`slurm`", keys(SlurmOptions)),
        ("job-file.md", "`launch`", keys(Launch)),
        ("job-file.md", "`resilience`", keys(Resilience) | keys(Notify, "notify.")),
        ("sweeps.md", "Sweeps and chains", keys(SweepOptions)),
        (
            "settings.md",
            "The site",
            keys(settings._Site) - {"images", "volumes", "share", "serving"},
        ),
        (
            "settings.md",
            "Images and mounts",
            keys(settings.Images, "images.") | {"volumes", "share"},
        ),
        ("settings.md", "Serving", keys(Serving)),
        ("settings.md", "Sections", keys(SlurmSettings) - keys(SlurmOptions)),
        ("usage.md", "How it is measured", keys(Usage)),
        ("recovery.md", "Causes", set(Cause)),
        ("recovery.md", "Actions", set(Action)),
        ("record.md", "Events", {each.model_fields["kind"].default for each in get_args(Event)}),
    ],
)
def test_a_table_has_every_key_and_no_other(page, heading, expected):
    assert first_column(page, heading) == expected


@pytest.mark.parametrize(
    ("page", "heading", "model"),
    [
        ("job-file.md", "`resilience`", Resilience),
        ("sweeps.md", "Sweeps and chains", SweepOptions),
        ("settings.md", "The site", settings._Site),
        ("settings.md", "Serving", Serving),
        ("settings.md", "Sections", SlurmSettings),
    ],
)
def test_a_default_that_is_written_out_is_the_codes(page, heading, model):
    defaults = {
        key.strip("`"): yaml.safe_load(default.strip("`"))
        for key, default, _ in rows(section(page, heading))
        if re.fullmatch(r"`\w+`", key) and re.fullmatch(r"`\w+`|\d+", default)
    }
    # A key that does more by being set at all, as `grace` does, has no default in the model.
    own = model().model_dump(exclude_none=True)
    written = model.model_validate(defaults).model_dump(exclude_none=True)
    assert defaults
    assert {key: written[key] for key in own} == own


def test_the_manifests_keys():
    assert {key.partition(".")[0] for key in first_column("manifest.md", "Keys")} == keys(Manifest)


def test_the_fields_of_status():
    fields = {re.match(r"\w+", each)[0] for each in first_column("commands.md", "status")}
    assert fields == keys(describe.JobStatus)
    within = {row[0]: set(code(row[1])) for row in rows(section("commands.md", "status"))}
    assert within["`attempts[]`"] >= keys(describe.AttemptStatus)
    assert within["`attempts[].ranWith`"] == keys(describe.RanWith)
    assert within["`attempts[].failure`"] == keys(describe.FirstFailure)
    assert within["`budgets[]`"] == keys(describe.Budget)


def test_the_functions_of_the_api():
    functions = {each.partition("(")[0] for each in first_column("python.md", "The Python API")}
    assert functions == {name for name in exported if name.islower()} - {"errors"}
