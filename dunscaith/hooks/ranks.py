"""Collectives over torch's default process group. Without a group, a process is the only rank."""

from __future__ import annotations

import os
import pickle
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from dunscaith.hooks.wrapping import wrapped

T = TypeVar("T")

# Seconds for which an exit waits for a thread of gloo's that is still busy.
LONGEST_EXIT = 10

# A thread of gloo's needs the GIL to free a tensor that Python has dropped, and PyTorch 2.7 holds
# the GIL while `destroy_process_group` waits for that thread. So the latest tensors stay here,
# and the callbacks use no collective that hides its tensors, such as `all_gather_object`.
_kept: deque[Any] = deque(maxlen=16)


def rank() -> int:
    distributed = _distributed()
    return int(distributed.get_rank()) if distributed else 0


def launched_rank() -> int:
    """Return the rank, or without a process group the rank that the launcher has given."""
    given = os.environ.get("RANK", "")
    return int(given) if given.isdecimal() and not _distributed() else rank()


def count() -> int:
    distributed = _distributed()
    return int(distributed.get_world_size()) if distributed else 1


def is_first() -> bool:
    return rank() == 0


def is_alone() -> bool:
    return count() == 1


def largest(number: int) -> int:
    """Return the largest of all ranks' numbers. Every rank must call this."""
    if is_alone():
        return number
    distributed = _distributed()
    tensor = sys.modules["torch"].tensor([number], device=_device(distributed.get_backend()))
    _kept.append(tensor)
    distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
    return int(tensor.item())


def wait_for_all() -> None:
    largest(0)


def gather(value: T) -> list[T]:
    """Return every rank's value, in the order of the ranks. Every rank must call it."""
    if is_alone():
        return [value]
    distributed, torch, data = _distributed(), sys.modules["torch"], pickle.dumps(value)
    padded = list(data.ljust(largest(len(data))))  # pickle ignores what follows a value
    own = torch.tensor(padded, dtype=torch.uint8, device=_device(distributed.get_backend()))
    tensors = [torch.empty_like(own) for _ in range(count())]
    _kept.append((own, tensors))
    distributed.all_gather(tensors, own)
    return [pickle.loads(bytes(each.tolist())) for each in tensors]


def share(data: bytes, size: int, votes: int) -> tuple[Sequence[Any], list[int]]:
    """Give every rank's bytes to all, and return the largest of each of the first `votes` too.

    The others' bytes stay on the device, until `as_bytes` reads them. They are cut to `size`.
    """
    if is_alone():
        return [data], list(data[:votes])
    distributed, torch = _distributed(), sys.modules["torch"]
    own = torch.frombuffer(bytearray(data[:size].ljust(size)), dtype=torch.uint8)
    own = own.to(_device(distributed.get_backend()))
    rows = (table := own.new_empty((count(), size))).unbind()
    _kept.append((own, rows))
    distributed.all_gather(list(rows), own)
    return rows, table[:, :votes].amax(0).tolist()


def as_bytes(shared: Any) -> bytes:
    return shared if isinstance(shared, bytes) else bytes(shared.tolist())


def use_cpu() -> bool:
    """Tell whether the ranks meet on the CPU alone, where a collective fails if a peer has died."""
    return is_alone() or _distributed().get_backend() in ("gloo", "mpi")


def collectives() -> int:
    """Return how many collectives this rank has begun. Another thread may call this."""
    with suppress(Exception):
        return int(_distributed().group.WORLD._get_sequence_number_for_group())
    return 0


@contextmanager
def alone() -> Iterator[None]:
    """Make the calling thread, and no other, take itself for the only rank."""
    thread, distributed = threading.get_ident(), _distributed()
    answers = {"is_initialized": False, "get_rank": 0, "get_world_size": 1, "barrier": None}

    def answering(answer: object) -> Any:
        def call(ask: Any, *args: Any, **kwargs: Any) -> Any:
            return answer if threading.get_ident() == thread else ask(*args, **kwargs)

        return call

    with ExitStack() as stack:
        for name, answer in answers.items() if distributed else ():
            stack.enter_context(wrapped(distributed, name, answering(answer)))
        yield


def all_come(seconds: float) -> bool:
    """Tell whether every rank makes this call in time.

    All callers get the same answer. This uses the group's store and no collective, so a rank may
    call it alone. Only calls from the same place in the program meet.
    """
    if is_alone():
        return True
    try:
        store = _distributed().distributed_c10d._get_default_store()
        # The store counts the calls, since it can outlive the workers that torchrun restarts.
        place = f"dunscaith/{_call_site()}"
        call = f"{place}/call-{store.add(f'{place}/rank-{rank()}', 1)}"
        come, limit = store.add(call, 1), time.monotonic() + seconds
        while come < count() and time.monotonic() < limit:
            time.sleep(0.05)
            come = store.add(call, 0)
        return bool(store.compare_set(f"{call}/all", "", str(come >= count())) == b"True")
    except RuntimeError:  # the rank that kept the store has left
        return False


def _call_site() -> int:
    """Return a hash of the line numbers on the stack, up to the module that is running."""
    lines = []
    for frame, line in traceback.walk_stack(sys._getframe()):
        lines.append(line)
        if frame.f_code.co_name == "<module>":
            break
    return hash(tuple(lines))


def disband() -> None:
    if distributed := _distributed():
        distributed.destroy_process_group()


def await_gloo() -> None:
    """Wait at exit until gloo's threads are idle.

    A thread that frees a collective's tensor needs the GIL, and aborts the process if Python is by
    then shutting down.
    """
    limit, idle_polls = time.monotonic() + LONGEST_EXIT, 0
    while idle_polls < 2 and time.monotonic() < limit and (states := _gloo_states()):
        idle_polls = 0 if "R" in states else idle_polls + 1
        time.sleep(0.01)


def _gloo_states() -> set[str]:
    """Return the states of gloo's threads.

    PyTorch 2.7 gives them no name, so there each thread counts that Python has not started. That
    would not do on a GPU, where NCCL's threads may spin for good.
    """
    named, native = set(), set()
    # After a fork, `enumerate` has the parent's id for this thread.
    own = {threading.get_native_id(), *(each.native_id for each in threading.enumerate())}
    for path in Path("/proc/self/task").glob("*/stat"):
        with suppress(OSError):
            name, _, fields = path.read_text(errors="replace").rpartition(") ")
            if name.endswith("gloo_runloop"):
                named.add(fields[:1])
            elif int(path.parent.name) not in own:
                native.add(fields[:1])
    cuda = sys.modules.get("torch.cuda")
    is_cpu_rank = "WORLD_SIZE" in os.environ and cuda and not cuda.is_initialized()
    return named or (native if is_cpu_rank else set())


def _distributed() -> Any:
    """Return `torch.distributed` if it has a process group. This never imports torch."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def _device(backend: str) -> Any:
    """Return the device for a backend's tensors. With no index it is this rank's current one."""
    if "gloo" in backend or backend == "mpi":
        return "cpu"
    accelerator = getattr(sys.modules["torch"], "accelerator", None)
    if not accelerator:
        return "cuda"
    return accelerator.current_accelerator() if accelerator.is_available() else "cpu"
