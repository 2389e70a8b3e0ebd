"""One host reads at once what another has written to the record, whatever its NFS client cached."""

import os
from datetime import UTC, datetime

import pytest

from dunscaith.engine.observing.checkpoint import last_change
from dunscaith.records import events as e
from dunscaith.records.disk import Disk, publish
from dunscaith.records.root import Root
from dunscaith.records.summary import read_summary
from tests.nfs.mounts import MOUNTS
from tests.records.making import opened

READS = {
    "read": lambda path: Disk().read(path),
    "tail": lambda path: Disk().tail(path, 9),
    "modified": lambda path: Disk().modified(path),
    "owner": lambda path: Disk().owner(path) is not None,
    "entries": lambda path: Disk().entries(path.parent),
}


@pytest.fixture
def here(shared):
    return MOUNTS / "login" / shared


@pytest.fixture
def there(shared):
    return MOUNTS / "n1" / shared


def await_tick(directory):
    """Waits for the server's clock to move. NFS 3 cannot tell two changes in one tick apart."""
    (probe := directory.with_suffix(".clock")).touch()
    start = probe.stat().st_mtime_ns
    while probe.stat().st_mtime_ns == start:
        probe.touch()


@pytest.mark.parametrize("name", ["file", "new/directories/file"])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_file_that_was_absent_is_found(here, there, read, name):
    assert not read(here / name)
    assert not (here / name).exists()
    await_tick(there)
    Disk().make_directory((there / name).parent)
    Disk().write(there / name, b"news")
    assert not (here / name).exists(), "the client has cached nothing, so this test proves nothing"
    assert read(here / name)


def test_a_files_time_and_its_removal_are_seen(here, there):
    disk = Disk()
    disk.touch(there / "pulse")
    assert disk.modified(here / "pulse")
    os.utime(there / "pulse", (7, 7))
    assert disk.modified(here / "pulse").timestamp() == 7
    disk.remove(there / "pulse")
    assert disk.modified(here / "pulse") is None


def test_a_checkpoint_that_another_host_has_rewritten_in_place_is_a_new_save(here, there):
    (there / "model.pt").write_text("first")
    assert last_change(str(here))
    await_tick(there)
    (there / "model.pt").write_text("again")
    saved = datetime.fromtimestamp((there / "model.pt").stat().st_ctime, UTC)
    assert last_change(str(here)) == saved


def test_the_loser_of_a_race_reads_the_winners_file(here, there):
    assert Disk().read(here / "event") is None
    assert publish(Disk(), there / "event", b"theirs")
    assert not publish(Disk(), here / "event", b"mine")
    assert Disk().read(here / "event") == b"theirs"


def test_a_new_root_and_another_hosts_event_are_news_at_once(here, there):
    assert not Root(here / "root", "test").exists
    await_tick(there)
    writer = opened(there / "root")
    assert Root(here / "root", "test").exists
    reader = Root(here / "root", "test").record(writer.id)
    reader.refresh()
    assert read_summary(str(reader.paths.directory)).version == 1
    assert not reader.has_news()
    await_tick(there)
    writer.commit(e.Intended(token=f"{writer.id}-2"))
    assert reader.has_news()
    assert read_summary(str(reader.paths.directory)).version == 2
