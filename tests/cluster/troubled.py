"""troubled.py KIND [RUNS]: trains with Trainer or Lightning, unedited, until `finish` exists.

A file `PLACE-RANK` holds what befalls that rank when it is next in that place, such as `kill` or
`sleep 25`. With RUNS, it trains so many times, each through the pauses in `pauses.json`.
"""

import ctypes
import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

RANK, KIND = int(os.environ.get("RANK", 0)), sys.argv[1]
PACE = float(os.environ.get("PACE", "0.1 0.1 0.1").split()[RANK])
EVERY, step, pauses = 8, 0, []


def compute(seconds):
    limit = time.monotonic() + seconds
    while time.monotonic() < limit:
        sum(range(200_000))
        time.sleep(0.01)


def crash():
    raise RuntimeError("the loss is not a number")


EVENTS = {
    "crash": crash,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "hold-the-gil": lambda: ctypes.PyDLL(None).sleep(86400),
    "sleep": time.sleep,
    "compute": compute,
}


def reach(place):
    with suppress(FileNotFoundError, ValueError):  # it may be half written
        event, *seconds = (path := Path(f"{place}-{RANK}")).read_text().split()
        path.unlink()
        Path("befell").write_text(str(time.time()))
        EVENTS[event](*map(float, seconds))
    for pause in [each for each in pauses if each[:2] == [place, step] and RANK in each[2]]:
        pauses.remove(pause)
        EVENTS[pause[3]](pause[4])


def end_step(number):
    """Note the step, and return whether it is the last."""
    global step
    step = number
    with open(f"steps-{RANK}", "a") as steps:
        print(os.environ["DISPATCH_ATTEMPT"], number, time.time(), file=steps)
    reach("callback")
    last = int(Path("finish").read_text() or 10**6) if os.path.exists("finish") else 10**6
    return number >= last


class Rows(torch.utils.data.Dataset):
    def __init__(self, count):
        self.rows = torch.randn(count, 16)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        reach("loader")
        return {"numbers": self.rows[index]}


class Model(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Dropout(0.1), torch.nn.Linear(16, 1))

    def forward(self, numbers, return_loss=True):
        reach("forward" if self.training else "evaluation")
        time.sleep(PACE * self.training)
        return {"loss": super().forward(numbers).square().mean()}


def with_trainer(out, **options):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Journal(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= end_step(state.global_step)

    model = Model()
    model.register_state_dict_pre_hook(lambda *_: reach("save"))
    options = {"max_steps": 10**6, "save_steps": 1000, "disable_tqdm": True, **options}
    arguments = TrainingArguments(out, use_cpu=True, **options)
    data = {"train_dataset": Rows(4096), "eval_dataset": Rows(32)}
    Trainer(model, arguments, callbacks=[Journal], **data).train()


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch)

        def on_train_batch_end(self, *_):
            self.trainer.should_stop |= end_step(self.global_step)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    module, nodes = Module(), int(os.environ["GROUP_WORLD_SIZE"])
    module.model = Model()
    options = {"max_epochs": 100, "enable_progress_bar": False, "logger": False, "devices": 1}
    lightning.Trainer(num_nodes=nodes, **options).fit(
        module, torch.utils.data.DataLoader(Rows(4096))
    )


torch.manual_seed(0)
if sys.argv[2:]:
    for run in range(int(sys.argv[2])):
        step, pauses = 0, json.loads(Path("pauses.json").read_text())[run]
        every = {"save_steps": EVERY, "eval_steps": EVERY, "eval_strategy": "steps"}
        with_trainer(f"out-{run}", max_steps=3 * EVERY, **every)
else:
    with_trainer("out") if KIND == "Trainer" else with_lightning()
torch.distributed.destroy_process_group()
