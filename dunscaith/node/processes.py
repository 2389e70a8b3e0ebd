"""Finds a task's processes in /proc, and signals them."""

import os
import re
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

SHELLS = ("sh", "bash", "dash", "zsh", "ksh")

# The first process of an image. Under Pyxis it is not this process's descendant.
adopted: set[int] = set()


def descendants() -> list[int]:
    tree = _children()
    adopted.intersection_update({pid for each in tree.values() for pid in each})
    found = [*tree.get(os.getpid(), []), *adopted]
    for pid in found:
        found += tree.get(pid, [])
    return found


def recipients(number: int, workers: list[int], command: int) -> list[int]:
    """Who is to get a signal: these workers, or with a `command`, those that are found under it."""
    tree = _children()
    if command:
        first = next(iter(adopted), command)
        workers = _topmost(first, _is_worker, tree) or [first]
    below = (_topmost(root, lambda pid: _answers(pid, number), tree) or [root] for root in workers)
    return [found for each in below for found in each]


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def end_all() -> None:
    pause = 0.005
    while pids := descendants():
        send(pids, signal.SIGKILL)
        time.sleep(pause)
        pause = min(pause * 2, 1)


def _children() -> dict[int, list[int]]:
    """The living children of every process."""
    tree: dict[int, list[int]] = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        fields = _about(int(name), "stat").rpartition(")")[2].split()
        # A zombie that still has threads has only lost its first one.
        if fields and (fields[0] != "Z" or fields[17] != "1"):
            tree.setdefault(int(fields[1]), []).append(int(name))
    return tree


def _about(pid: int, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _topmost(pid: int, wanted: Callable[[int], bool], tree: dict[int, list[int]]) -> list[int]:
    if wanted(pid):
        return [pid]
    return [found for child in tree.get(pid, []) for found in _topmost(child, wanted, tree)]


def _is_worker(pid: int) -> bool:
    return "\0TORCHELASTIC_RUN_ID=" in "\0" + _about(pid, "environ")


def _answers(pid: int, number: int) -> bool:
    """False for a shell with no trap, which would die and leave its program running."""
    caught = re.search(r"SigCgt:\s*(\w+)", _about(pid, "status"))
    is_shell = os.path.basename(os.path.realpath(f"/proc/{pid}/exe")) in SHELLS
    return not is_shell or bool(caught and int(caught[1], 16) >> (number - 1) & 1)
