"""A small DistributedDataParallel trainer that can be stopped and resumed. Start it with torchrun.

It does the three things that let a job recover, and needs no import for any of them:

- it resumes from $DISPATCH_CHECKPOINT, and saves there atomically;
- on SIGTERM or SIGUSR1 it saves and exits;
- it creates $DISPATCH_DONE_FILE when training is complete, which tells that exit from the other.
"""

import argparse
import os
import signal
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FEATURES = 16


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a small model on made-up data.")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--step-seconds", type=float, default=0.5, help="time to idle in a step")
    parser.add_argument("--save-every", type=int, default=10, help="steps between checkpoints")
    return parser.parse_args()


def say(message: str) -> None:
    # One write, so that the lines of ranks that share a stream do not mix.
    sys.stdout.write(f"rank {dist.get_rank()} on {socket.gethostname()}: {message}\n")
    sys.stdout.flush()


def checkpoint_file() -> Path:
    job = os.environ.get("DISPATCH_JOB_ID", "local")
    beside_this_script = Path(__file__).resolve().parent / "checkpoints" / job
    return Path(os.environ.get("DISPATCH_CHECKPOINT") or beside_this_script) / "latest.pt"


def load(model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Restore the checkpoint, if there is one, and return the number of steps already done."""
    if not checkpoint_file().exists():
        return 0
    state = torch.load(checkpoint_file())
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return int(state["step"])


def save(model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> None:
    """Replace the checkpoint, so that a kill at any moment leaves a whole one."""
    if dist.get_rank() == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        partial = checkpoint_file().with_suffix(".partial")
        partial.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(checkpoint_file())
    dist.barrier()


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> float:
    """Learn to add numbers. The batch depends on step and rank, so a resumed run sees the same."""
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    inputs = torch.randn(64, FEATURES, generator=generator)
    loss = nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def on_any_rank(condition: bool) -> bool:
    """A signal reaches each rank at another moment, and they must all stop at the same step."""
    votes = torch.tensor(int(condition))
    dist.all_reduce(votes)
    return bool(votes)


def train(arguments: argparse.Namespace, signals: list[int]) -> None:
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Linear(FEATURES, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)
    step = load(model, optimizer)
    say(f"resuming after step {step}" if step else f"starting, one of {dist.get_world_size()}")

    while step < arguments.steps:
        if on_any_rank(bool(signals)):
            save(model, optimizer, step)
            say(f"told to stop, saved step {step}")
            return
        step += 1
        loss = train_step(model, optimizer, step)
        time.sleep(arguments.step_seconds)
        if dist.get_rank() == 0:
            say(f"step {step}/{arguments.steps} loss {loss:.4f}")
        if step % arguments.save_every == 0 or step == arguments.steps:
            save(model, optimizer, step)

    if done_file := os.environ.get("DISPATCH_DONE_FILE"):
        Path(done_file).touch()
    say(f"finished {step} steps")


def main() -> None:
    arguments = parse_arguments()
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda received, _: signals.append(received))
    dist.init_process_group("gloo")
    train(arguments, signals)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
