"""What the ranks of torch's default process group do together. Without one, a process is alone."""

from __future__ import annotations

import sys
from typing import Any


def is_first() -> bool:
    distributed = _distributed()
    return not distributed or distributed.get_rank() == 0


def is_alone() -> bool:
    distributed = _distributed()
    return not distributed or distributed.get_world_size() == 1


def largest(number: int) -> int:
    """Every rank must call it."""
    if is_alone():
        return number
    distributed = _distributed()
    tensor = sys.modules["torch"].tensor([number], device=_device(distributed.get_backend()))
    distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
    return int(tensor.item())


def wait_for_all() -> None:
    largest(0)


def disband() -> None:
    if distributed := _distributed():
        distributed.destroy_process_group()


def _distributed() -> Any:
    """Never imports torch: a script that has a process group has done so."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def _device(backend: str) -> Any:
    """A device with no index is this rank's current one."""
    if "gloo" in backend or backend == "mpi":
        return "cpu"
    accelerator = getattr(sys.modules["torch"], "accelerator", None)
    if not accelerator:
        return "cuda"
    return accelerator.current_accelerator() if accelerator.is_available() else "cpu"
