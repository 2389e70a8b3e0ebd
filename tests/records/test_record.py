"""The record on a real file system."""

import errno
import json
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

from dunscaith.engine.host import Host
from dunscaith.engine.reconcile_root import reconcile_root
from dunscaith.errors import RecordError
from dunscaith.records import events as e
from dunscaith.records import keys
from dunscaith.records.disk import Disk
from dunscaith.records.root import Root
from dunscaith.submitting.create import key_holder
from tests.records.making import opened, resolved


def reread(directory, record):
    again = Root(directory, "test").open_to_act().record(record.id)
    again.refresh()
    return again


def test_an_event_is_one_json_file_and_no_draft_is_left(tmp_path):
    record = opened(tmp_path)
    assert os.listdir(record.paths.events) == ["000001.json"]
    assert json.loads(record.paths.event(1).read_text())["kind"] == "opened"
    assert os.listdir(tmp_path / "active") == [f"{record.id}.1"]
    assert record.paths.private.stat().st_mode & 0o777 == 0o700


def test_the_loser_of_a_race_learns_what_the_winner_wrote(tmp_path):
    winner = opened(tmp_path)
    loser = reread(tmp_path, winner)
    assert winner.append(e.Cancelled())
    assert not loser.append(e.HoldAsked())
    assert loser.events == winner.events


def insist_fifty_times(directory, job_id):
    record = Root(directory, "test").open_to_act().record(job_id)
    record.refresh()
    for _ in range(50):
        record.insist(e.Found())


def test_racing_processes_lose_no_event(tmp_path):
    record = opened(tmp_path)
    with ProcessPoolExecutor(4) as pool:
        list(pool.map(insist_fifty_times, [tmp_path] * 4, [record.id] * 4))
    assert record.refresh().version == 201
    assert len({event.nonce for event in record.events}) == 201


def test_the_winner_knows_its_link_although_nfs_denies_it(tmp_path):
    class Denying(Disk):
        def link(self, source, target):
            super().link(source, target)
            raise FileExistsError

    record = opened(tmp_path, Denying())
    assert record.append(e.HoldAsked())
    assert record.refresh().version == 2


@pytest.mark.parametrize("call", ["open", "fsync", "link"])
def test_a_full_disk_keeps_the_old_record(tmp_path, monkeypatch, call):
    def full(*arguments):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    record = opened(tmp_path)
    monkeypatch.setattr(os, call, full)
    with pytest.raises(OSError, match="quota"):
        record.append(e.Cancelled())
    assert os.listdir(record.paths.events) == ["000001.json"]
    assert not record.state.finished


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "is damaged"),
        (b"\0" * 100, "is damaged"),
        (b'{"kind": "submitted"}', "is damaged"),
        (b'{"kind": "submitted", "token": "x", "handle": {"id": "1"}}', "does not follow"),
        (None, "is missing"),
    ],
)
def test_damage_is_named_and_never_skipped(tmp_path, content, said):
    record = opened(tmp_path)
    record.append(e.HoldAsked())
    record.append(e.ReleaseAsked())
    record.paths.event(2).unlink()
    if content is not None:
        record.paths.event(2).write_bytes(content)
    with pytest.raises(RecordError, match=f"000002.json {said}"):
        reread(tmp_path, record)


def test_a_newer_root_is_refused(tmp_path):
    (tmp_path / "format").write_text("99\n")
    with pytest.raises(RecordError, match="upgrade dunscaith"):
        Root(tmp_path, "test")


def test_a_key_whose_claimant_died_opens_that_job_and_no_other(tmp_path):
    root, job = Root(tmp_path, "test").open_to_act(), resolved(key="nightly")
    root.record(job.id).create(job, {})
    keys.claim(root, "nightly", None, job.id, 1)
    assert opened(tmp_path, key="nightly").id == job.id
    assert key_holder(root, "nightly")[1].state.state == "pending"


def test_the_loser_of_a_key_leaves_nothing_in_the_root(tmp_path):
    winner = opened(tmp_path, key="nightly")
    assert opened(tmp_path, key="nightly").id == winner.id
    root = Root(tmp_path, "test")
    assert (root.job_ids(), root.markers()) == ([winner.id], {winner.id: [1]})


def test_a_marker_whose_event_never_came_is_voided_only_after_a_wait(tmp_path):
    root, job = Root(tmp_path, "test").open_to_act(), resolved()
    root.mark(job.id, 1)
    reconcile_root(Host(root))
    assert root.markers() == {job.id: [1]}
    os.utime(root.paths.marker(job.id, 1), (0, 0))
    reconcile_root(Host(root))
    assert root.markers() == {}
    assert not root.record(job.id).append(e.Opened())
