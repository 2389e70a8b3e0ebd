"""A root that release 0.1.0 wrote is read as that release read it.

Commit 93fadff wrote `format-1/` on the tests' real cluster, and the root was copied while some of
its jobs still ran. Each job is named for what happened to it, and together they have all 24 kinds
of event. `running` has every key of `resilience`, and `chat-0` is the replica of a service that
was stopped and scaled again. Wrappers around Slurm's commands provoked the unclear submission, the
missing job and the refused requeue. A stale marker provoked `voided`, and an unwritable trash
stopped a prune halfway.

In the copy, the machine's paths became neutral ones, PATH lost the directories that could hold a
real Slurm, and each secret became "placeholder". The batch scripts, batch.log, step.log and the
empty logs were left out. `format-1.json` is what `answers` returned for it under that commit.

Neither is ever written again: if this test fails, a user's existing root reads differently.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dunscaith.records.root import Root
from tests.records.making import contents

FIXTURE = Path(__file__).with_name("format-1")
EXPECTED = FIXTURE.with_suffix(".json")
IDS = {
    json.loads(path.read_text())["name"]: path.parent.name
    for path in sorted(FIXTURE.glob("jobs/*/job.json"))
}
FINISHED = ("restarted", "roles", "uploading", "escalated", "lapsed", "cancelled", "half-pruned")
COMMANDS = [
    *("list", "report", "doctor", "status chat", " ".join(("report", *FINISHED))),
    *(f"{command} {name}" for command in ("status", "logs", "events") for name in IDS),
    "logs running --attempt 1",
]
# These change with the time of asking. In a report, so do the times of an unfinished job.
CLOCKED = {"at", "warning", "secondsSinceOutput"}
TIMELESS = ("id", "name", "root", "state", "opened", "failures")
# That release charged a hold to the cause before it.
CORRECTED = {
    "lapsed": {"lostSeconds": {"queued": 5.389, "held": 1.378}},
    "cancelled": {"lostSeconds": {"queued": 1.303, "held": 0.382, "cancelled": 0.375}},
    "total": {
        "wallSeconds": 18.859,
        "lostSeconds": {"queued": 13.262, "held": 1.76, "non-zero-exit": 0.947, "cancelled": 0.375},
    },
}

# One process runs every command, since a start of Python costs far more than any of them.
DRIVER = """
import io, json, sys
from contextlib import redirect_stdout
from importlib.metadata import entry_points
[script] = entry_points(group="console_scripts", name="dunscaith")
main, printed = script.load(), {}
for command in sys.argv[1:]:
    sys.argv = ["dunscaith", *command.split(), "--json"]
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), write_through=True)) as out:
        try:
            main()
        except SystemExit as end:
            printed[command] = (end.code or 0, out.buffer.getvalue().decode())
print(json.dumps(printed))
"""


def answers(root):
    """What each command says of the root with no Slurm, less what depends on the time or place."""
    nowhere = str(root.with_name("empty"))
    environment = {"PATH": nowhere, "HOME": nowhere, "DUNSCAITH_ROOT": str(root)}
    argv = [sys.executable, "-P", "-c", DRIVER, *COMMANDS]
    driver = subprocess.run(argv, env=environment, capture_output=True, text=True)
    assert driver.returncode == 0, driver.stderr
    return {
        command: steady(command, code, text.replace(str(root), "ROOT"))
        for command, (code, text) in json.loads(driver.stdout).items()
    }


def steady(command, code, text):
    if command == "doctor":  # which fails for want of Slurm
        return [check for check in json.loads(text) if check["name"] == "records"]
    if command.startswith("logs"):
        said = [json.loads(line) for line in text.splitlines()]
    elif command.startswith("events"):
        said = json.loads(text)
    else:
        said = json.loads(text, object_hook=lambda o: {k: o[k] for k in o if k not in CLOCKED})
    if command == "status chat-0":
        del said["attempts"][0]["downtimeSeconds"]  # which grows until attempt 2 starts
    if command == "report":
        jobs = [{key: job[key] for key in TIMELESS} for job in said["jobs"]]
        said = {"nodes": said["nodes"], "jobs": jobs}
    return {"code": code, "said": said}


def as_known(found, known):
    """`found` without the fields that `known` lacks, since a later release may add some."""
    if isinstance(found, dict) and isinstance(known, dict):
        return {key: as_known(found[key], known[key]) for key in found if key in known}
    if isinstance(found, list) and isinstance(known, list) and len(found) == len(known):
        return list(map(as_known, found, known))
    return found


def stored_events(name):
    paths = sorted(FIXTURE.glob(f"jobs/{IDS[name]}/events/*.json"))
    return [json.loads(path.read_text()) for path in paths]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return shutil.copytree(FIXTURE, tmp_path_factory.mktemp("format-1").resolve() / "root")


@pytest.fixture(scope="module")
def untouched(root):
    return contents(root)


@pytest.fixture(scope="module")
def given(root, untouched):
    return answers(root)


def test_the_commands_say_what_they_said(given):
    expected = json.loads(EXPECTED.read_text())
    assert list(expected) == [each for each in COMMANDS if not each.startswith("events")]
    report = expected[" ".join(("report", *FINISHED))]["said"]
    for times in (report["total"], *report["jobs"]):
        times |= CORRECTED.get(times.get("name", "total"), {})
    for command, known in expected.items():
        assert as_known(given[command], known) == known, command


def test_events_shows_each_event_as_it_is_stored(given):
    for name in IDS:
        events = [{"number": n, **event} for n, event in enumerate(stored_events(name), 1)]
        known = {"code": 0, "said": events}
        assert as_known(given[f"events {name}"], known) == known, name


@pytest.mark.usefixtures("given")
def test_reading_changes_no_file(root, untouched):
    assert contents(root) == untouched


def test_the_fixture_has_every_kind_of_event():
    assert len({event["kind"] for name in IDS for event in stored_events(name)}) == 24


@pytest.mark.parametrize("name", IDS)
def test_a_record_is_read_whole(root, name):
    record, stored = Root(root, "test").record(IDS[name]), stored_events(name)
    assert record.refresh().version == len(stored)
    assert (record.job.id, record.job.name) == (IDS[name], name)
    assert record.state.finished == (name in FINISHED)
    assert as_known([event.model_dump(mode="json") for event in record.events], stored) == stored


@pytest.mark.parametrize("name", IDS)
def test_the_same_job_is_written_again_with_no_key_lost_or_gained(root, tmp_path, name):
    """Release 0.1.0 must be able to read a job that needs nothing newer."""
    old = Root(root, "test").record(IDS[name])
    new = Root(tmp_path, "test").open_to_act().record(IDS[name])
    new.create(old.job, {})
    assert json.loads(new.paths.job.read_text()) == json.loads(old.paths.job.read_text())
