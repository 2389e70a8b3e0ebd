"""The one trainer that every launcher runs: two gloo workers, half a second a step.

It saves every ten steps and when told to stop. Once it has resumed it finishes in five more steps.
The benchmark reads `steps`, and makes a file named after a fault to bring that fault about.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

HERE = Path(__file__).resolve().parent
stop_signals = []


def befalls(fault):
    try:
        (HERE / fault).unlink()
    except FileNotFoundError:
        return False
    return True


def save(model, step):
    if dist.get_rank() == 0:
        torch.save({"model": model.state_dict(), "step": step}, HERE / "partial.pt")
        (HERE / "partial.pt").replace(HERE / "latest.pt")


def meet_faults():
    for fault in ("crash", "memory", "hang"):
        if befalls(fault):
            (HERE / "fault-time").write_text(str(time.time()))
            if fault == "crash":
                raise RuntimeError("the loss is not a number")
            hoard = b"x" * 3_000_000_000 if fault == "memory" else time.sleep(86400)
            print(len(hoard))


class Trainer:
    model = step = None

    def __call__(self):
        """Returns whether training is complete."""
        dist.init_process_group("gloo")
        self.model = model = nn.parallel.DistributedDataParallel(nn.Linear(16, 1))
        first = 0
        if (HERE / "latest.pt").exists():
            state = torch.load(HERE / "latest.pt")
            model.load_state_dict(state["model"])
            first = state["step"]
        for step in range(first + 1, first + 6 if first else 10**6):
            model(torch.randn(64, 16)).square().mean().backward()
            self.step = step
            if dist.get_rank() == 0:
                print(f"step {step}", flush=True)
                with open(HERE / "steps", "a") as steps:
                    steps.write(f"{first} {step} {time.time()}\n")
            votes = torch.tensor(len(stop_signals))
            dist.all_reduce(votes)
            if votes or step % 10 == 0:
                save(model, step)
                dist.barrier()
            if votes:
                return False
            if dist.get_rank() == 1:
                meet_faults()
            time.sleep(0.5)
        (HERE / "finished").touch()
        dist.destroy_process_group()
        return True


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, frame: stop_signals.append(number))
    complete = Trainer()()
    if complete and "DISPATCH_DONE_FILE" in os.environ:
        Path(os.environ["DISPATCH_DONE_FILE"]).touch()
    sys.exit(0 if complete else 75)
