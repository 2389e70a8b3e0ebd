"""stand_in.py TERMS COMMAND...: takes a Python's place, and gives the go to one that waits.

It starts where the command would, so it has the variables, the directory and the files that the
command would have. The waiting process takes those on, and this one then shares its fate. If that
cannot be, this process becomes the command.

A worker's runs in the job's own Python, which may be as old as 3.9.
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

# Seconds for the answer, which a process that is well gives at once.
PATIENCE = 10
FORWARDED = ("HUP", "INT", "QUIT", "ABRT", "USR1", "USR2", "ALRM", "TERM", "URG", "WINCH")


def main(terms: dict[str, Any], argv: list[str]) -> NoReturn:
    with open("/proc/self/environ", "rb") as file:  # Python may have added to os.environ
        pairs = (os.fsdecode(each).partition("=") for each in file.read().split(b"\0") if each)
        environment = {name: value for name, _, value in pairs}
    if terms.get("setUp"):
        del environment["LD_LIBRARY_PATH"]
        if libraries := environment.pop("DISPATCH_LIBRARIES"):
            environment["LD_LIBRARY_PATH"] = libraries[1:]
        with suppress(OSError):
            describe_setup(environment, *terms["setUp"])
    try:
        reason = terms.get("cold") or give_the_go(terms, argv, environment)
    except (OSError, ValueError):
        reason = "the waiting process is gone"
    rank = f"rank {environment['RANK']} " if terms.get("worker") else ""
    write(terms["coldNote"], f"{rank}on {terms['node']}: {reason}\n")
    observe(terms, environment)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], argv, environment)
    except OSError as error:
        write(terms["pipe"], "absent 0 0\n")
        sys.exit(f"{argv[0]} cannot be run: {error.strerror}")


def observe(terms: dict[str, Any], environment: dict[str, str]) -> None:
    """Make the command's Python run sitecustomize.py. At an image's door, enter.sh goes on."""
    notes = terms["observed"]
    path = os.path.join(notes["attempts"], str(notes["attempt"]), notes["name"])
    environment["DISPATCH_OBSERVE"] = "\n".join([notes["who"], " ".join(notes["modules"]), path])
    if terms.get("worker") or not terms["entersImage"]:
        folders = (os.path.dirname(__file__), environment.get("PYTHONPATH"))
        environment["PYTHONPATH"] = ":".join(filter(None, folders))


def describe_setup(environment: dict[str, str], source: str, *targets: str) -> None:
    """What the setup has changed, so that the next to wait can start without running it."""
    with open(source) as file:
        before = json.load(file)
    names = (name for name in {*before, *environment} if before.get(name) != environment.get(name))
    changes = {"variables": {name: environment.get(name) for name in names}, "cwd": os.getcwd()}
    for target in targets:
        write(target, json.dumps(changes), 0o600)


def give_the_go(terms: dict[str, Any], argv: list[str], environment: dict[str, str]) -> str:
    """Returns only if it was refused, with the reason."""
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
        "terms": terms,
    }
    slot = environment["LOCAL_RANK"] if terms.get("worker") else ""
    with socket.socket(socket.AF_UNIX) as line, line.makefile() as answers:
        line.settimeout(PATIENCE)
        line.connect(f"\0{terms['address']}{slot}")
        peer = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        keeper, owner, _ = struct.unpack("3i", peer)
        if owner != os.getuid():
            return "another user holds its socket"
        socket.send_fds(line, [b" "], files)
        line.sendall(json.dumps(request).encode() + b"\n")
        answer = json.loads(answers.readline())
        if "cold" in answer:
            return str(answer["cold"])
        line.sendall(b"\n")
        # From here on the program may be running, so nothing may lead to a second start.
        code = -signal.SIGKILL
        try:
            line.settimeout(None)
            announce(terms, keeper, answer["pid"])
            code = json.loads(answers.readline())
        finally:
            leave(code)


def announce(terms: dict[str, Any], keeper: int, pid: int) -> None:
    def forward(number: int, frame: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(pid, number)

    for name in FORWARDED:
        signal.signal(getattr(signal, f"SIG{name}"), forward)
    if terms.get("worker"):
        write(terms["pipe"], f"start {os.environ['RANK']} {pid}\n")
    else:
        write(terms["pipe"], f"adopt 0 {keeper}\nentered 0 {pid}\n")
        write(terms["warmNote"], "")


def leave(code: int) -> NoReturn:
    """A negative code is a signal's number."""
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
