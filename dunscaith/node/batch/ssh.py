"""Marks what a script starts on its own nodes through ssh, so that the monitors can find it.

The scheduler knows nothing of such processes, which would otherwise run on beside the next
attempt. The mark is a variable that the remote shell sets, and that its descendants inherit.
"""

from __future__ import annotations

import getopt
import os
import pwd
import re
import socket
from contextlib import suppress

from dunscaith.node import processes

MARK = "SLURM_DUNSCAITH_SSH"
# ssh's options, less those with which it runs no command: -G, -N, -O, -Q, -s, -V and -W.
OPTIONS = "246AaCfgKkMnqTtvXxYyB:b:c:D:E:e:F:I:i:J:L:l:m:o:P:p:R:S:w:"
LOGIN_SHELL = 'exec "$SHELL" -l'


def with_mark(arguments: list[str], nodes: list[str], attempt: str) -> list[str]:
    """Return ssh's arguments, with the mark before the command if that runs on one of `nodes`."""
    with suppress(getopt.GetoptError, ValueError):
        destination, *rest = getopt.getopt(arguments, OPTIONS)[1]
        command = getopt.getopt(rest, OPTIONS)[1]
        if _is_one_of(destination.rpartition("@")[2], nodes):
            is_csh = pwd.getpwuid(os.getuid()).pw_shell.endswith("csh")
            mark = f"setenv {MARK} {attempt};" if is_csh else f"export {MARK}={attempt};"
            options = arguments[: len(arguments) - len(command)]
            return [*options, mark, *(command or [LOGIN_SHELL])]
    return arguments


def is_client(pid: int) -> bool:
    """Return whether a process is an ssh that waits for a marked command."""
    return processes.read(pid, "comm") == "ssh\n" and MARK in processes.read(pid, "cmdline")


def is_marked(pid: int, attempt: str) -> bool:
    """Return whether a process is a remote shell of the attempt, or comes from one."""
    shell = rf"[^\0]*\0-c\0\w+ {MARK}[ =]{attempt};"
    is_shell = re.match(shell, processes.read(pid, "cmdline")) is not None
    return is_shell or processes.variable(pid, MARK) == attempt


def _is_one_of(host: str, nodes: list[str]) -> bool:
    """Accept a node's name with a domain or a fast network's suffix too, and its address."""
    name = socket.getfqdn(host) if re.fullmatch(r"[\d.]+|.*:.*", host) else host
    pattern = rf"(localhost|{'|'.join(map(re.escape, nodes))})($|[-._]|(?<=\d)\D)"
    return re.match(pattern, name) is not None
