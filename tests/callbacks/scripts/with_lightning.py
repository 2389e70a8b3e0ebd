import importlib
import os
import pickle
import shutil
import time

import torch
from plan import OUT, PLAN, RANK, UNEDITED, note_handlers, note_weights, reach
from torch.utils.data import DataLoader, IterableDataset

package = PLAN.get("package", "lightning.pytorch")
pl = importlib.import_module(package)
if not UNEDITED:
    SaveOnStop = importlib.import_module(f"dunscaith.callbacks.{package.split('.')[0]}").SaveOnStop


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
        if PLAN.get("lazy"):
            self.layer = torch.nn.Sequential(torch.nn.LazyLinear(2), torch.nn.LazyBatchNorm1d())

    def configure_model(self):
        if PLAN.get("sharded"):
            torch.distributed.fsdp.fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

    def training_step(self, x):
        reach(f"step {self.global_step + 1}")
        if self.global_step + 1 == PLAN.get("slow"):
            time.sleep(PLAN["options"]["max_time"]["seconds"])
        if "table" in PLAN:
            self.log("loss", 1.0)
        if PLAN.get("pickles"):  # as a DataLoader's spawned worker may
            pickle.dumps((self.trainer.callbacks, self.trainer.strategy.save_checkpoint))
        return self.layer(x).square().mean()

    def validation_step(self, x):
        reach(f"evaluation {self.global_step}")
        self.log("score", 1.0, sync_dist=True)

    def on_train_epoch_end(self):
        reach(f"epoch {self.global_step}")

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=PLAN.get("rate", 0.1), momentum=0.5)
        schedulers = torch.optim.lr_scheduler
        if PLAN.get("plateau"):
            plateau = schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return [optimizer], [{"scheduler": plateau, "monitor": "score"}]
        return [optimizer], [schedulers.ExponentialLR(optimizer, 0.5)]


class SlowState(pl.Callback):
    def state_dict(self):
        reach("state")
        limit = time.thread_time() + 0.05
        while RANK == 0 and time.thread_time() < limit:
            pass
        return {}


class ByHand(Model):
    """Steps its optimizer in every other batch, and then updates an average."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.average = torch.nn.Parameter(torch.zeros(1), requires_grad=False)

    def training_step(self, x, batch_idx):
        self.manual_backward(super().training_step(x))
        if batch_idx % 2 and (RANK, batch_idx) != (1, PLAN.get("skips")):
            self.optimizers().step()
            self.optimizers().zero_grad()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        reach(f"batch {self.current_epoch * 4 + batch_idx + 1}")
        if batch_idx % 2:
            self.average.data.lerp_(self.layer[1].bias.detach(), 0.1)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows)


def move_across_file_systems(source, target):
    """What fsspec's move comes to when TMPDIR is on another one."""
    with open(source, "rb") as old, open(target, "wb", buffering=0) as new:
        new.write(old.read(500))
        reach(f"save {trainer.global_step}" + " last" * ("last" in os.path.basename(target)))
        new.write(old.read())
    os.unlink(source)


def save_last_file(checkpoint, path, save=torch.save):
    """A sharded checkpoint's last file comes after the shards."""
    if str(path).endswith("meta.pt"):
        reach(f"shards {trainer.global_step}")
    save(checkpoint, path)


def build(with_callback=True):
    callbacks = [SaveOnStop()] if with_callback and not UNEDITED else []
    if keeper := PLAN.get("keeper", {"every_n_train_steps": 3, "save_last": True}):
        callbacks.append(pl.callbacks.ModelCheckpoint(OUT, **keeper))
    if PLAN.get("slow_state"):
        callbacks.append(SlowState())
    if "patience" in PLAN:
        callbacks.append(pl.callbacks.EarlyStopping("score", patience=PLAN["patience"]))
    options = {"max_epochs": 2, "logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
    options |= {"num_sanity_val_steps": 0, "use_distributed_sampler": False}
    options |= {"enable_model_summary": False, "num_nodes": int(os.environ.get("WORLD_SIZE", 1))}
    if "table" in PLAN:
        options |= {"logger": pl.loggers.CSVLogger("logs", PLAN["table"]), "log_every_n_steps": 1}
    if PLAN.get("sharded"):
        torch.save = save_last_file
        options["strategy"] = pl.strategies.ModelParallelStrategy()
    return pl.Trainer(callbacks=callbacks, devices=1, **options | PLAN.get("options", {}))


print("Lightning", pl.__version__, flush=True)
shutil.move = move_across_file_systems
torch.manual_seed(RANK)
rows = torch.randn(8 * PLAN.get("shares", 1), 4)
loading = {"batch_size": 2, "num_workers": PLAN.get("workers", 0), **PLAN.get("loader", {})}
if PLAN.get("generator"):
    loading["generator"] = torch.Generator().manual_seed(1)
data = (
    DataLoader(Stream(), **loading)
    if PLAN.get("stream")
    else DataLoader(rows, shuffle=True, **loading)
)
held_out = DataLoader(rows, batch_size=2)
trainer = build()
reach("start")
trainer.fit(
    model := ByHand() if PLAN.get("by_hand") else Model(),
    data,
    held_out,
    ckpt_path=PLAN.get("resume", None if UNEDITED else "last"),
)
if PLAN.get("twice"):
    reach("again")
    if without := PLAN["twice"] == "without the callback":
        PLAN["at"] = {"step 2": "SIGTERM"}
    trainer = build(not without)
    trainer.fit(Model(), data, held_out)
reach("final")
note_handlers()
note_weights(model)
