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
    """Every rank writes, since one may finish a step that a lost node does not."""

    def on_train_begin(self, args, state, control, **_):
        self.first = state.global_step

    def on_step_end(self, args, state, control, **_):
        with open("steps", "a") as steps:
            steps.write(f"{self.first} {state.global_step} {time.time()}\n")
        if self.first and not IS_LONG and state.global_step >= self.first + 5:
            control.should_training_stop = True
            Path("finished").touch()


def meet_faults():
    for fault in map(Path, ("crash", "memory", "hang")):
        if os.environ["RANK"] == "1" and fault.exists():
            fault.unlink()
            Path("fault-time").write_text(str(time.time()))
            if fault.name == "crash":
                raise RuntimeError("the loss is not a number")
            hoard = b"x" * 3_000_000_000 if fault.name == "memory" else time.sleep(86400)
            print(len(hoard))
