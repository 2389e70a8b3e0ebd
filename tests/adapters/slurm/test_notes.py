"""A note travels in a job's name, through squeue and sacct."""

from urllib.parse import urlencode

import pytest

from dunscaith.engine.observing.notes import note_on
from dunscaith.engine.queue_view import QueueView
from dunscaith.policy.evidence import Note
from dunscaith_slurm.script import job_name, noted_name
from tests import noise
from tests.adapters.slurm.test_answers import TOKEN, accounted, queued, row

NAMES = ["fit", "", "訓" * 80, "é" + "訓" * 80, "a[attempt=1&succeeded=1]", "a|b,c\n", f"a.{TOKEN}"]
FAILURE = {"rank": 999_999_999, "code": 999_999_999, "gpu": True, "at": "2030-01-01T00:00:00Z"}
NOTES = {
    "success": Note(attempt=1, succeeded=True),
    "a lost node": Note(attempt=12, cause="node-lost", node="gpu-01.rack_2"),
    "an odd node": Note(attempt=1, cause="node-lost", node="a|b[1], &="),
    "the longest": Note(attempt=99_999, cause="out-of-memory", node="n" * 64, **FAILURE),
}


def read_back(name):
    return [*queued(row(name=name)), *accounted(f"7|COMPLETED|1893456000|n1|{name}")]


@pytest.mark.parametrize("note", NOTES.values(), ids=NOTES)
def test_a_note_fits_the_accounts_and_comes_back_whole(note):
    text = urlencode(note.model_dump(mode="json", exclude_defaults=True), safe=":")
    token = f"{TOKEN}99999"
    for name in NAMES:
        noted = noted_name(name, token, text)
        assert len(noted.encode()) <= 255
        runs = read_back(noted)
        assert [(run.token, run.note) for run in runs] == [(token, text)] * 2
        assert [note_on(QueueView([run]), note.attempt) for run in runs] == [note] * 2


@pytest.mark.parametrize("name", NAMES)
def test_no_name_that_a_user_gives_passes_for_a_note(name):
    assert [run.note for run in read_back(job_name(name, TOKEN))] == ["", ""]


def test_a_job_may_be_renamed_to_anything():
    words = ("[", "]", f"].{TOKEN}", f".{TOKEN}", "|", "attempt=1", "&", "%ff", "succeeded=", "+")
    for name in noise.random_text(500, words):
        # Slurm takes no name that is longer, and a line of its answer is one job.
        for run in read_back(name.replace("\n", "")[:1024]):
            note = note_on(QueueView([run]), 1)
            assert run.token in name.replace("\n", "")
            assert not (note and note.succeeded) or "succeeded=1" in name
