"""Whether anything under a checkpoint has changed."""

import os
import time
from datetime import UTC, datetime

import pytest

from dunscaith.engine.observing import checkpoint
from dunscaith.engine.observing.checkpoint import TICK, is_unchanged, last_change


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
    (saves / "logs/fit/stacks").write_text("step 1")
    assert is_unchanged(str(saves), since, [str(saves / "logs"), str(saves / "absent")])
    assert not is_unchanged(str(saves), since)


WANDB, MLFLOW = "wandb/run-20300101_120000-ab12cd34", f"mlruns/1/{'0af3' * 8}"
NO_SAVES = f"""
    .saving/step-2/weights run/.saving/last.ckpt incomplete-checkpoint-2/model.safetensors
    incomplete1-last.ckpt tmp-checkpoint-2/optimizer.pt last.pt.tmp step-2.tmp/weights
    model.pt.partial model.pt.tmp.4711 tmpk3_9x0ab 2.orbax-checkpoint-tmp-1/state/d
    checkpoint-2/checkpoint-is-incomplete.txt .sweep-01KB3V.2 .nfs000000000123abcd
    _incomplete-checkpoint-2/optimizer.pt step-1/.dunscaith.json
    train.log step-1/train.log.1 log.txt logs/rank0.txt slurm-7.out stderr trainer_log.jsonl
    runs/Jan01_n1/events.out.tfevents.1893456000.n1.7.0 lightning_logs/version_1/hparams.yaml
    lightning_logs/version_1/metrics.csv progress.csv .hydra/config.yaml wandb/debug.log
    {WANDB}/run-ab12cd34.wandb {WANDB}/files/wandb-summary.json {WANDB}/files/config.yaml
    {WANDB}/files/media/images/a.png {MLFLOW}/metrics/train/loss {MLFLOW}/meta.yaml mlflow.db
""".split()
SAVES = f"""
    weights state.json step.txt weights.csv config.yaml catalog.pt logits.pt events.pt metrics.pt
    .hidden.pt tmp_model.pt tmp_weights tmp/model.pt temp_0.7/model.pt template.pt part-00000
    model.part-0 partial_fit.pkl incomplete-data.pt logs/model.pt logs/state.json run.log/model.pt
    results.jsonl output.txt state.out
    runs/a/model.pt lightning_logs/version_1/checkpoints/last.ckpt wandb/model.pt
    {WANDB}/files/model.pt {MLFLOW}/artifacts/model.pth {MLFLOW}/checkpoints/last.ckpt
""".split()


def write(path, content=b"1"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


@pytest.mark.parametrize("name", NO_SAVES + SAVES)
def test_half_a_save_a_log_and_a_trackers_file_are_no_save_and_all_else_is_one(saves, name):
    before, since = last_change(str(saves)), moment()
    write(saves / name)
    assert is_unchanged(str(saves), since) == (name in NO_SAVES)
    assert (last_change(str(saves)) == before) == (name in NO_SAVES)


@pytest.mark.parametrize("content", [b"PK\3\4\0\0", b"\x80\x02K\x01."], ids=["zip", "pickle"])
def test_weights_are_a_save_under_a_logs_name(saves, content):
    since = moment()
    write(saves / "model.log", content)
    assert not is_unchanged(str(saves), since)


def test_a_save_counts_from_when_it_gets_its_name_wherever_the_checkpoint_is(saves):
    write((saves := saves / "run.tmp") / ".saving/step-2/shards/weights")
    since = moment()
    (saves / ".saving/step-2").rename(saves / "step-2")
    assert not is_unchanged(str(saves), since)
