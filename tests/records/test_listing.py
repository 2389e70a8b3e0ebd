"""A directory is empty only if it is seen to be, and never because the root is unmounted."""

import os
import shutil
import time

import pytest

from dunscaith.records.reports import read_reports
from dunscaith.records.root import Root
from tests.records.making import RUNNING, contents, lived, opened


@pytest.fixture
def record(root):
    return lived(root, RUNNING)


@pytest.fixture(params=["gone", "a bare mount point"])
def away(request, root, record):
    root.rename(root.with_name("away"))
    if request.param != "gone":
        root.mkdir()


def test_a_directory_that_is_seen_not_to_be_there_is_empty(root):
    record = opened(root)
    assert record.listing(record.paths.attempt(1).ends) == []
    shutil.rmtree(record.paths.directory)
    assert record.listing(record.paths.attempt(1).ends) == []


def test_a_new_root_in_the_place_of_one_that_is_away_is_an_outage_too(root, record):
    root.rename(root.with_name("away"))
    made = Root(root, "cron").open_to_act().paths.format
    os.utime(made, (later := time.time() + 1, later))
    with pytest.raises(OSError, match="the record root is out of reach"):
        record.refresh()


def test_a_file_that_is_still_being_written_is_not_listed(record):
    record.make_directory(ends := record.paths.attempt(1).ends)
    for name in ("task-0.json", ".task-1.json"):
        (ends / name).touch()
    assert record.listing(ends) == ["task-0.json"]


READERS = {
    "listing": lambda record: record.listing(record.paths.attempt(1).ends),
    "reports": lambda record: read_reports(record, 1),
    "a report's time": lambda record: record.written_at(record.paths.attempt(1).task_report(0)),
    "events": lambda record: record.refresh(),
    "a private file": lambda record: record.read_private(record.paths.connection),
    "a new directory": lambda record: record.make_directory(record.paths.attempt(1).ends),
}


@pytest.mark.usefixtures("away")
@pytest.mark.parametrize("use", READERS.values(), ids=READERS)
def test_a_root_that_is_away_is_an_outage_and_nothing_is_made_in_its_place(root, record, use):
    with pytest.raises(OSError, match="the record root is out of reach"):
        use(record)
    assert (record.is_writable(), contents(root)) == (False, {})


def test_a_root_that_comes_back_between_two_looks_is_read(record, monkeypatch):
    record.make_directory(ends := record.paths.attempt(1).ends)
    (ends / "task-0.json").touch()
    entries, blind = record.disk.entries, [None]
    monkeypatch.setattr(
        record.disk, "entries", lambda path: blind.pop() if blind else entries(path)
    )
    assert record.listing(ends) == ["task-0.json"]
