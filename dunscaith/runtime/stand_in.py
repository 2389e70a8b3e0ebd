"""stand_in.py SETTINGS COMMAND...: starts in the command's place, and hands over to `waiting.py`.

It starts where the command would, so it has the variables, the directory and the open files that
the command would have. The waiting process takes those over. This process then forwards signals to
it, and exits as it does. If no warm start is possible, this process becomes the command.

For a torchrun worker it runs in the job's own Python, which may be as old as 3.9.
"""

from __future__ import annotations

import json
import os
import resource
import signal
import socket
import struct
import sys
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

# Seconds for the keeper's answer, which normally comes at once.
ANSWER_TIMEOUT = 10
FORWARDED = ("HUP", "INT", "QUIT", "ABRT", "USR1", "USR2", "ALRM", "TERM", "URG", "WINCH")


def main(settings: dict[str, Any], argv: list[str]) -> NoReturn:
    with open("/proc/self/environ", "rb") as file:  # Python may have added to os.environ
        pairs = (os.fsdecode(each).partition("=") for each in file.read().split(b"\0") if each)
        environment = {name: value for name, _, value in pairs}
    if settings.get("setUp"):
        del environment["LD_LIBRARY_PATH"]
        if libraries := environment.pop("DISPATCH_LIBRARIES"):
            environment["LD_LIBRARY_PATH"] = libraries[1:]
        with suppress(OSError):
            save_setup_changes(environment, *settings["setUp"])
    try:
        reason = settings.get("cold") or hand_over(settings, argv, environment)
    except (OSError, ValueError):
        reason = "the waiting process is gone"
    rank = f"rank {environment['RANK']} " if settings.get("worker") else ""
    write(settings["coldNote"], f"{rank}on {settings['node']}: {reason}\n")
    if "observed" in settings:  # a shim of release 0.2 gives none, on a root that is noexec
        enable_observer(settings, environment)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], argv, environment)
    except OSError as error:
        write(settings["pipe"], "absent 0 0\n")
        sys.exit(f"{argv[0]} cannot be run: {error.strerror}")


def enable_observer(settings: dict[str, Any], environment: dict[str, str]) -> None:
    """Make the command's Python run sitecustomize.py. In an image, enter.sh sets PYTHONPATH."""
    notes = settings["observed"]
    path = os.path.join(notes["attempts"], str(notes["attempt"]), notes["name"])
    environment["DISPATCH_OBSERVE"] = "\n".join([notes["who"], " ".join(notes["modules"]), path])
    if settings.get("worker") or not settings["entersImage"]:
        folders = (os.path.dirname(__file__), environment.get("PYTHONPATH"))
        environment["PYTHONPATH"] = ":".join(filter(None, folders))


def save_setup_changes(environment: dict[str, str], source: str, *targets: str) -> None:
    """Record what the setup has changed, so that the next standby need not run the setup."""
    with open(source) as file:
        before = json.load(file)
    names = (name for name in {*before, *environment} if before.get(name) != environment.get(name))
    changes = {"variables": {name: environment.get(name) for name in names}, "cwd": os.getcwd()}
    for target in targets:
        write(target, json.dumps(changes), 0o600)


def hand_over(settings: dict[str, Any], argv: list[str], environment: dict[str, str]) -> str:
    """Ask the keeper for a warm start, and exit when the program does.

    Return only if the keeper refuses, with its reason.
    """
    files = [n for n in map(int, os.listdir("/proc/self/fd")) if os.path.exists(f"/dev/fd/{n}")]
    kinds = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]
    os.umask(umask := os.umask(0))
    request = {
        "argv": argv,
        "variables": environment,
        "cwd": os.getcwd(),
        "files": files,
        "umask": umask,
        "limits": [(kind, resource.getrlimit(kind)) for kind in kinds],
        "cpus": sorted(os.sched_getaffinity(0)),
        "terms": settings,
    }
    slot = environment["LOCAL_RANK"] if settings.get("worker") else ""
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile() as answers:
        connection.settimeout(ANSWER_TIMEOUT)
        connection.connect(f"\0{settings['address']}{slot}")
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        keeper, owner, _ = struct.unpack("3i", peer)
        if owner != os.getuid():
            return "another user holds its socket"
        socket.send_fds(connection, [b" "], files)
        connection.sendall(json.dumps(request).encode() + b"\n")
        answer = json.loads(answers.readline())
        if "cold" in answer:
            return str(answer["cold"])
        connection.sendall(b"\n")
        # From here on the program may be running, so nothing may lead to a second start.
        code = -signal.SIGKILL
        try:
            connection.settimeout(None)
            adopt_program(settings, keeper, answer["pid"])
            code = json.loads(answers.readline())
        finally:
            exit_like_program(code)


def adopt_program(settings: dict[str, Any], keeper: int, pid: int) -> None:
    """Forward this process's signals to the program, and tell the shim the program's id."""

    def forward(number: int, frame: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(pid, number)

    for name in FORWARDED:
        signal.signal(getattr(signal, f"SIG{name}"), forward)
    if settings.get("worker"):
        write(settings["pipe"], f"start {os.environ['RANK']} {pid}\n")
    else:
        write(settings["pipe"], f"adopt 0 {keeper}\nentered 0 {pid}\n")
        write(settings["warmNote"], "")


def exit_like_program(code: int) -> NoReturn:
    """Exit with the program's code or, if that is negative, die of the same signal."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def write(path: str, text: str, mode: int = 0o666) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK
    with suppress(OSError), open(os.open(path, flags, mode), "w", errors="replace") as file:
        file.write(text)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2:])
