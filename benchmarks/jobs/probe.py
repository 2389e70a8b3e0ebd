"""The benchmark's part in the trainer: it records the steps and brings faults about.

A file named after a fault asks for that fault. The file `long-run` has the steps between saves.
Without it the trainer saves every ten steps, and finishes five steps after a resume.
"""

import os
import time
from pathlib import Path

from transformers import TrainerCallback

IS_LONG = Path("long-run").exists()
SAVE_STEPS = int(Path("long-run").read_text()) if IS_LONG else 10


class Journal(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        self.first = state.global_step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= end_step(self.first, state.global_step)


def end_step(first, step):
    """Return whether this step is the last. Every rank writes, since a lost node may not."""
    with open("steps", "a") as steps:
        steps.write(f"{first} {step} {time.time()}\n")
    if is_last := bool(first) and not IS_LONG and step >= first + 5:
        Path("finished").touch()
    return is_last


def meet_faults():
    for fault in map(Path, ("crash", "memory", "hang")):
        if os.environ["RANK"] == "1" and fault.exists():
            fault.unlink()
            Path("fault-time").write_text(str(time.time()))
            if fault.name == "crash":
                raise RuntimeError("the loss is not a number")
            hoard = b"x" * 3_000_000_000 if fault.name == "memory" else time.sleep(86400)
            print(len(hoard))
