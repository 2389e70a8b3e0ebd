"""Tells from /proc what a process would do with the stop signal: save, serve or die."""

import os
import re
import signal
from contextlib import suppress

from dunscaith.node.processes import read, readlink
from dunscaith.node.shell import BOURNE_SHELLS
from dunscaith.node.stop_sequence import Kind

# Programs that catch a signal only to pass it on.
FORWARDERS = ("timeout", "uv", "pixi", "mpirun", "mpiexec", "tini", "dumb-init")
# The thread name of a DataLoader's worker, whose handler is only there to die quietly.
DATA_LOADER = "pt_data_worker"
# The threads of a torch process group, whose ranks all listen on ports.
TORCH_DISTRIBUTED_THREADS = re.compile("gloo|nccl|tcpstore", re.IGNORECASE)
# The file that the callbacks keep open from the first time that they are asked whether to stop.
CALLBACKS_FILE = "/memfd:dunscaith-saves"
# In a row of /proc/net/tcp, the positions of the state and the inode, and the state of a listener.
STATE, INODE, LISTENING = 3, 9, "0A"


def kind_of(pid: int, number: int, is_rank: bool = False) -> Kind:
    """Return what a process would do with the signal `number`.

    `is_rank` says that a launcher started the process, so a port does not make it a server.
    """
    if not handles(pid, number) or has_exit_trap(pid) or read(pid, "comm").strip() in FORWARDERS:
        return Kind.NO_HANDLER
    files = {readlink(pid, f"fd/{name}") for name in _list_proc(pid, "fd")}
    if any(name.startswith(CALLBACKS_FILE) for name in files):
        return Kind.SAVES
    serves = not is_rank and _listens(pid, files) and not _uses_torch_distributed(pid)
    return Kind.SERVES if serves else Kind.MAY_SAVE


def handles(pid: int, number: int) -> bool:
    """Return whether a process has a handler for the signal, and is no DataLoader worker."""
    return _catches(pid, number) and read(pid, "comm").strip() != DATA_LOADER


def is_shell(pid: int) -> bool:
    return os.path.basename(readlink(pid, "exe")) in BOURNE_SHELLS


def has_exit_trap(pid: int) -> bool:
    """Return whether a process is a shell with an EXIT trap.

    Such a shell catches every signal that could kill it, and then still dies.
    """
    return is_shell(pid) and _catches(pid, signal.SIGSYS)


def _catches(pid: int, number: int) -> bool:
    caught = re.search(r"SigCgt:\s*(\w+)", read(pid, "status"))
    return bool(caught and int(caught[1], 16) >> (number - 1) & 1)


def _listens(pid: int, files: set[str]) -> bool:
    """Return whether one of a process's open `files` is a listening TCP socket."""
    if not any(name.startswith("socket:") for name in files):
        return False
    rows = map(str.split, (read(pid, "net/tcp") + read(pid, "net/tcp6")).splitlines())
    listeners = (row[INODE] for row in rows if len(row) > INODE and row[STATE] == LISTENING)
    return any(f"socket:[{inode}]" in files for inode in listeners)


def _uses_torch_distributed(pid: int) -> bool:
    threads = (read(pid, f"task/{thread}/comm") for thread in _list_proc(pid, "task"))
    return any(map(TORCH_DISTRIBUTED_THREADS.search, threads))


def _list_proc(pid: int, directory: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(f"/proc/{pid}/{directory}")
    return []
