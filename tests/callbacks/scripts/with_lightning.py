import importlib
import os
import shutil
import time

import torch
from plan import PLAN, note_handlers, reach
from torch.utils.data import DataLoader

package = PLAN.get("package", "lightning.pytorch")
pl = importlib.import_module(package)
SaveOnStop = importlib.import_module(f"dunscaith.callbacks.{package.split('.')[0]}").SaveOnStop


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, x):
        reach(f"step {self.global_step + 1}")
        if self.global_step + 1 == PLAN.get("slow"):
            time.sleep(PLAN["options"]["max_time"]["seconds"])
        return self.layer(x).square().mean()

    def validation_step(self, x):
        reach(f"evaluation {self.global_step}")
        self.log("score", 1.0, sync_dist=True)

    def on_train_epoch_end(self):
        reach(f"epoch {self.global_step}")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)


def move_across_file_systems(source, target):
    """What fsspec's move comes to when TMPDIR is on another one."""
    with open(source, "rb") as old, open(target, "wb", buffering=0) as new:
        new.write(old.read(500))
        reach(f"save {trainer.global_step}" + " last" * ("last" in os.path.basename(target)))
        new.write(old.read())
    os.unlink(source)


def build():
    callbacks = [SaveOnStop()]
    if keeper := PLAN.get("keeper", {"every_n_train_steps": 3, "save_last": True}):
        callbacks.append(pl.callbacks.ModelCheckpoint("out", **keeper))
    if "patience" in PLAN:
        callbacks.append(pl.callbacks.EarlyStopping("score", patience=PLAN["patience"]))
    options = {"max_epochs": 2, "logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
    options |= {"num_sanity_val_steps": 0, "use_distributed_sampler": False}
    options |= {"enable_model_summary": False, "num_nodes": int(os.environ.get("WORLD_SIZE", 1))}
    return pl.Trainer(callbacks=callbacks, devices=1, **options | PLAN.get("options", {}))


shutil.move = move_across_file_systems
data = DataLoader(torch.ones(8, 4), batch_size=2, num_workers=PLAN.get("workers", 0))
trainer = build()
reach("start")
trainer.fit(Model(), data, data, ckpt_path=PLAN.get("resume", "last"))
if PLAN.get("twice"):
    reach("again")
    trainer = build()
    trainer.fit(Model(), data, data)
reach("final")
note_handlers()
