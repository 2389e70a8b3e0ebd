"""Whether anything under a checkpoint has changed."""

import os
import time
from datetime import UTC, datetime

import pytest

from dunscaith.engine import checkpoint
from dunscaith.engine.checkpoint import TICK, is_unchanged, last_change


@pytest.fixture
def saves(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "LONGEST_LOOK", 60)
    for name in ("saves/step-1/shards", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "weights").write_text("old")
    links = {"linked": "../elsewhere", "loop": ".", "dangling": "nowhere"}
    for name, target in links.items():
        (tmp_path / "saves" / name).symlink_to(target)
    os.mkfifo(tmp_path / "saves/pipe")
    os.utime(tmp_path / "saves/step-1/shards/weights", (2e9, 4e9))
    return tmp_path / "saves"


def moment():
    time.sleep(2 * TICK)
    return datetime.now(UTC)


def copy_with_its_time(saves):
    (saves / "step-1/shards/weights").write_text("new")
    os.utime(saves / "step-1/shards/weights", (0, 0))


CHANGES = {
    "in place": lambda saves: (saves / "step-1/shards/weights").write_text("new"),
    "a new file": lambda saves: (saves / "last").touch(),
    "a rename": lambda saves: (saves / "step-1").rename(saves / "step-2"),
    "through a link": lambda saves: (saves / "linked/weights").write_text("new"),
    "a copy that keeps its time": copy_with_its_time,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_each_way_to_save_is_seen(saves, change):
    since = moment()
    assert is_unchanged(str(saves), since)
    change(saves)
    assert not is_unchanged(str(saves), since)


def test_making_the_directory_is_no_save(tmp_path):
    since = moment()
    (tmp_path / "new").mkdir()
    assert is_unchanged(str(tmp_path / "new"), since)


def test_what_cannot_be_seen_whole_is_not_called_unchanged(saves, monkeypatch):
    since = moment()
    assert not is_unchanged(str(saves / "absent"), since)
    monkeypatch.setattr(checkpoint, "MOST_ENTRIES", 3)
    assert not is_unchanged(str(saves), since)


def test_a_file_system_that_hangs_is_given_up(saves, monkeypatch):
    monkeypatch.setattr(checkpoint, "LONGEST_LOOK", 0.1)
    monkeypatch.setattr(checkpoint, "_times", lambda *_: (saves / "pipe").read_text())
    assert not is_unchanged(str(saves), moment())
    (saves / "pipe").write_text("")


def test_the_last_change_is_that_of_the_newest_file_however_deep(tmp_path, monkeypatch):
    assert last_change(str(tmp_path)) is None
    (weights := tmp_path / "step-1/rank-0/weights").parent.mkdir(parents=True)
    weights.touch()
    moment()
    weights.write_text("more")
    assert last_change(str(tmp_path)).timestamp() == pytest.approx(
        weights.stat().st_ctime, abs=1e-5
    )
    monkeypatch.setattr(checkpoint, "MOST_ENTRIES", 2)
    assert last_change(str(tmp_path)) is None


def test_logs_under_the_checkpoint_are_no_save(saves):
    since = moment()
    (saves / "logs/fit").mkdir(parents=True)
    (saves / "logs/fit/n1.task-0.log").write_text("step 1")
    assert is_unchanged(str(saves), since, [str(saves / "logs"), str(saves / "absent")])
    assert not is_unchanged(str(saves), since)
