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
from pathlib import Path

import pytest

from dunscaith.records.root import Root
from tests.records.making import contents
from tests.records.stored_roots import answers, as_known, ids_by_name, stored_events

FIXTURE = Path(__file__).with_name("format-1")
EXPECTED = FIXTURE.with_suffix(".json")
IDS = ids_by_name(FIXTURE)
FINISHED = ("restarted", "roles", "uploading", "escalated", "lapsed", "cancelled", "half-pruned")
COMMANDS = [
    *("list", "report", "doctor", "status chat", " ".join(("report", *FINISHED))),
    *(f"{command} {name}" for command in ("status", "logs", "events") for name in IDS),
    "logs running --attempt 1",
]
# That release charged a hold to the cause before it.
CORRECTED = {
    "lapsed": {"lostSeconds": {"queued": 5.389, "held": 1.378}},
    "cancelled": {"lostSeconds": {"queued": 1.303, "held": 0.382, "cancelled": 0.375}},
    "total": {
        "wallSeconds": 18.859,
        "lostSeconds": {"queued": 13.262, "held": 1.76, "non-zero-exit": 0.947, "cancelled": 0.375},
    },
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return shutil.copytree(FIXTURE, tmp_path_factory.mktemp("format-1").resolve() / "root")


@pytest.fixture(scope="module")
def untouched(root):
    return contents(root)


@pytest.fixture(scope="module")
def given(root, untouched):
    given = answers(root, COMMANDS)
    del given["status chat-0"]["said"]["attempts"][0]["downtimeSeconds"]  # until attempt 2 starts
    return given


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
        events = [
            {"number": n, **event} for n, event in enumerate(stored_events(FIXTURE, IDS[name]), 1)
        ]
        known = {"code": 0, "said": events}
        assert as_known(given[f"events {name}"], known) == known, name


@pytest.mark.usefixtures("given")
def test_reading_changes_no_file(root, untouched):
    assert contents(root) == untouched


def test_the_fixture_has_every_kind_of_event():
    assert len({event["kind"] for name in IDS for event in stored_events(FIXTURE, IDS[name])}) == 24


@pytest.mark.parametrize("name", IDS)
def test_a_record_is_read_whole(root, name):
    record, stored = Root(root, "test").record(IDS[name]), stored_events(FIXTURE, IDS[name])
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
