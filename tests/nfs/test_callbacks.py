"""The callbacks save and resume on two hosts that share the checkpoints over real NFS.

Each function that a rank runs imports the callbacks itself, after its variables are set.
"""

import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from tests.nfs.mounts import EXPORT
from tests.nfs.ranks import on_two_hosts

LAST_STEP = 6


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


def ask_to_stop():
    """Creates the stop file as each node's shim does, and sends the signal."""
    Path(os.environ["DISPATCH_STOP_FILE"]).touch()
    signal.raise_signal(signal.SIGTERM)


def train_by_hand(rank, until):
    """Returns the step that it resumed from, and the shards that it found there."""
    import torch.distributed

    from dunscaith.callbacks import last_checkpoint, saving

    torch.distributed.init_process_group("gloo")
    last = last_checkpoint("runs/out")
    shards = last and [(last.path / f"shard-{each}").read_text() for each in range(2)]
    torch.distributed.barrier()
    for step in range(last.step + 1 if last else 1, until + 1):
        with saving("runs/out", step) as directory:
            (directory / f"shard-{rank}").write_text(f"{rank} at {step}")
    return last and (last.step, shards)


def test_a_loop_saves_where_it_has_just_found_nothing_and_resumes_from_there(shared):
    pytest.importorskip("torch")
    assert on_two_hosts(shared, train_by_hand, until=2) == [None, None]
    assert on_two_hosts(shared, train_by_hand, until=3) == [(2, ["0 at 2", "1 at 2"])] * 2
    assert on_two_hosts(shared, train_by_hand, until=3) == [(3, ["0 at 3", "1 at 3"])] * 2


def train_with_trainer(rank, out, stop_at=None):
    """Returns the steps that it trained, and its weight at the end, or None if it was stopped."""
    import torch
    from transformers import Trainer, TrainingArguments, set_seed

    from dunscaith.callbacks.transformers import SaveOnStop

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            if self.training:
                steps.append(trainer.state.global_step + 1)
                if steps[-1] == stop_at:
                    ask_to_stop()
            return {"loss": (super().forward(x) - labels).square().mean()}

    set_seed(0)
    steps, data = [], [{"x": x, "labels": 3 * x} for x in torch.randn(24, 1)]
    options = {"max_steps": LAST_STEP, "learning_rate": 0.1, "per_device_train_batch_size": 2}
    options |= {"save_steps": 2, "eval_steps": 2, "eval_strategy": "steps", "use_cpu": True}
    # The loss falls, so the first save counts as the best.
    options |= {"load_best_model_at_end": True, "greater_is_better": True}
    options |= {"metric_for_best_model": "loss", "disable_tqdm": True, "report_to": []}
    arguments = TrainingArguments(out, **options)
    datasets = {"train_dataset": data, "eval_dataset": data}
    trainer = Trainer(Model(1, 1), arguments, callbacks=[SaveOnStop()], **datasets)
    with suppress(SystemExit):
        trainer.train(resume_from_checkpoint=True)
        return steps, trainer.model.weight.item()
    return steps, None


@pytest.fixture
def saved_weight(shared):
    assert pytest.importorskip("transformers").Trainer  # which is imported on first use
    from safetensors.torch import load_file

    return lambda name: load_file(EXPORT / shared / name / "model.safetensors")["weight"].item()


def test_both_ranks_of_a_trainer_end_with_the_best_model(shared, saved_weight):
    results = on_two_hosts(shared, train_with_trainer, out="out")
    best = saved_weight("out/checkpoint-2")
    assert best != saved_weight(f"out/checkpoint-{LAST_STEP}")
    assert results == [([1, 2, 3, 4, 5, 6], best)] * 2


def test_both_ranks_of_a_trainer_resume_from_a_stop(shared, saved_weight):
    assert on_two_hosts(shared, train_with_trainer, out="out", stop_at=3) == [([1, 2, 3], None)] * 2
    results = on_two_hosts(shared, train_with_trainer, out="out")
    assert results == [([4, 5, 6], saved_weight("out/checkpoint-2"))] * 2


def train_with_lightning(rank, stop_at=None):
    """Returns the steps that it trained."""
    import lightning.pytorch as pl
    import torch

    from dunscaith.callbacks.lightning import SaveOnStop

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, x):
            steps.append(self.global_step + 1)
            if steps[-1] == stop_at:
                ask_to_stop()
            return self.layer(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    steps, callbacks = [], [SaveOnStop(), pl.callbacks.ModelCheckpoint("out", save_last=True)]
    options = {"num_nodes": 2, "devices": 1, "accelerator": "cpu", "max_steps": LAST_STEP}
    options |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    data = torch.utils.data.DataLoader(torch.ones(2 * LAST_STEP, 1))
    with suppress(SystemExit):
        pl.Trainer(callbacks=callbacks, **options).fit(Model(), data, ckpt_path="last")
    return steps


def test_both_ranks_of_lightning_resume_from_a_stop(shared):
    pytest.importorskip("lightning.pytorch")
    assert on_two_hosts(shared, train_with_lightning, stop_at=3) == [[1, 2, 3]] * 2
    assert on_two_hosts(shared, train_with_lightning) == [[4, 5, 6]] * 2
