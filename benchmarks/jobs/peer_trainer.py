"""trainer.py with what the users of the other launchers would add.

It resumes from the last whole checkpoint, saves on SIGTERM by `enable_jit_checkpoint`, sends
ft_launcher a heartbeat, and exits 75 if it was stopped, so that it is run again.
"""

import os
import sys
from pathlib import Path

from saves import last_whole_step
from trainer import make_trainer
from transformers import TrainerCallback


class Heartbeat(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

        self.client = RankMonitorClient()
        self.client.init_workload_monitoring()

    def on_step_end(self, args, state, control, **_):
        self.client.send_heartbeat()


def train():
    trainer = make_trainer(enable_jit_checkpoint=True)
    if "FT_RANK_MONITOR_IPC_SOCKET" in os.environ:
        trainer.add_callback(Heartbeat())
    step = last_whole_step(Path("saves"))
    trainer.train(f"saves/checkpoint-{step}" if step else None)
    trainer.accelerator.end_training()


if __name__ == "__main__":
    train()
    sys.exit(0 if Path("finished").exists() else 75)
