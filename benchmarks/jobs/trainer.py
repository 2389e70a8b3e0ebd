"""The one trainer that every launcher runs: two gloo workers, half a second a step.

It saves every ten steps and when told to stop. Once it has resumed it finishes in five more steps,
unless a file named `endless` exists.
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


def heartbeat():
    """What a step calls, so that ft_launcher can tell a hang."""
    if "FT_RANK_MONITOR_IPC_SOCKET" not in os.environ:
        return lambda: None
    from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

    client = RankMonitorClient()
    client.init_workload_monitoring()
    return client.send_heartbeat


def meet_faults():
    for fault in ("crash", "memory", "hang"):
        if befalls(fault):
            (HERE / "fault-time").write_text(str(time.time()))
            if fault == "crash":
                raise RuntimeError("the loss is not a number")
            hoard = b"x" * 3_000_000_000 if fault == "memory" else time.sleep(86400)
            print(len(hoard))


class Trainer:
    model = optimizer = step = None

    def save(self):
        if dist.get_rank() == 0:
            parts = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
            torch.save({**parts, "step": self.step}, HERE / "partial.pt")
            (HERE / "partial.pt").replace(HERE / "latest.pt")

    def __call__(self):
        """Returns whether training is complete."""
        dist.init_process_group("gloo")
        self.model = model = nn.parallel.DistributedDataParallel(nn.Linear(16, 1))
        self.optimizer = optimizer = torch.optim.AdamW(model.parameters())
        first, beat = 0, heartbeat()
        if (HERE / "latest.pt").exists():
            state = torch.load(HERE / "latest.pt")
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            first = state["step"]
        last = first + 5 if first and not (HERE / "endless").exists() else 10**6
        for step in range(first + 1, last + 1):
            optimizer.zero_grad()
            model(torch.randn(64, 16)).square().mean().backward()
            optimizer.step()
            beat()
            self.step = step
            if dist.get_rank() == 0:
                print(f"step {step}", flush=True)
                with open(HERE / "steps", "a") as steps:
                    steps.write(f"{first} {step} {time.time()}\n")
            votes = torch.tensor(len(stop_signals))
            dist.all_reduce(votes)
            if votes or step % 10 == 0:
                self.save()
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
