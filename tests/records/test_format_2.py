"""A root that release 0.2.0 wrote is read as that release read it.

Commit a8645bf wrote `format-2/` on the tests' real cluster, and the root was copied while some of
its jobs still ran. `grid` is a sweep with a snapshot, whose second member failed and was
resubmitted, and `chained` came after it. `changed` began in format 1 and was resubmitted with a
change. `taken-over` was prepared, and lost its first node. `queued` has the keys that are new in
`resilience`, and `waiting` comes after it. `open` is a sweep whose second member has not had its
turn, and `chat-0` is a service's replica.

In the copy, the machine's paths became neutral ones, PATH lost the directories that could hold a
real Slurm, and each secret became "placeholder". The batch scripts, the copies of the code and all
logs but the tasks' were left out. `format-2.json` is what `answers` returned under that commit.

Neither is ever written again: if this test fails, a user's existing root reads differently.
"""

import json
import shutil
from pathlib import Path
from typing import get_args

import pytest

from dunscaith.records.events import Event
from dunscaith.records.format import encode, encode_job
from dunscaith.records.root import Root
from tests.records.making import contents
from tests.records.stored_roots import answers, as_known, ids_by_name, stored_events

FIXTURE = Path(__file__).with_name("format-2")
IDS = ids_by_name(FIXTURE)
FINISHED = ("grid", "grid-0", "grid-1", "chained", "changed", "taken-over")
COMMANDS = [
    *("list", "report", "doctor", "status chat", " ".join(("report", *FINISHED[1:]))),
    *(f"{command} {name}" for command in ("status", "logs") for name in IDS),
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return shutil.copytree(FIXTURE, tmp_path_factory.mktemp("format-2").resolve() / "root")


def test_the_commands_say_what_they_said_and_change_no_file(root):
    before, expected = contents(root), json.loads(FIXTURE.with_suffix(".json").read_text())
    given = answers(root, COMMANDS)
    assert list(expected) == COMMANDS
    for command, known in expected.items():
        assert as_known(given[command], known) == known, command
    assert contents(root) == before


def test_the_fixture_has_every_kind_of_event_that_is_new_in_format_2():
    new = {each.model_fields["kind"].default for each in get_args(Event) if each.FORMAT == 2}
    stored = {event["kind"] for job in IDS.values() for event in stored_events(FIXTURE, job)}
    assert {*new, "format-raised"} <= stored


@pytest.mark.parametrize("name", IDS)
def test_a_record_is_read_whole_and_written_again_with_no_key_lost_or_gained(root, name):
    record, stored = Root(root, "test").record(IDS[name]), stored_events(FIXTURE, IDS[name])
    assert record.refresh().version == len(stored)
    assert (record.job.name, record.format, record.state.finished) == (name, 2, name in FINISHED)
    assert [json.loads(encode(event)) for event in record.events] == stored
    assert json.loads(encode_job(record.job_at(0))) == json.loads(record.paths.job.read_text())
