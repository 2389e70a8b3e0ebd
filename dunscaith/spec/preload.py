"""Finds the Python interpreters that a command starts, so that `preload` can start them early."""

import re
from collections.abc import Sequence

from dunscaith.frozen import frozen
from dunscaith.spec.launchers import torchrun
from dunscaith.spec.launchers.parser import is_python, parse

_FLAGS = re.compile(r"-([bBdEIOPqRsSuv]*)(?:([mWX])(.*))?", re.DOTALL)
NOT_PYTHON = "the command is not python SCRIPT, python -m MODULE or torchrun"


@frozen
class Interpreter:
    """One invocation of Python, which runs either a script or a module."""

    # Empty for the Python that torchrun itself runs in.
    program: str
    flags: tuple[str, ...]
    arguments: tuple[str, ...]
    script: str = ""
    module: str = ""


def find_interpreters(command: Sequence[str]) -> tuple[Interpreter, Interpreter | None]:
    """Return the command's own interpreter, and that of its workers if it runs torchrun.

    Raise ValueError, with the reason, for a command that cannot be preloaded.
    """
    is_torchrun = parse(torchrun.GRAMMAR, command) and not is_python(command[0])
    program, *rest = command
    own = Interpreter("", (), (*rest,), program) if is_torchrun else _parse_python(command)
    if own is None:
        raise ValueError(NOT_PYTHON)
    if not (call := torchrun.read(command)):
        return own, None
    argv = command[call.end :]
    if call.has("run_path"):
        raise ValueError("with --run-path, torchrun forks its workers")
    if not call.has("no_python"):
        target = {"module" if call.has("module") else "script": argv[0]}
        return own, Interpreter("", ("-u",), (*argv[1:],), **target)
    if worker := _parse_python(argv):
        return own, worker
    raise ValueError("torchrun's workers are not python SCRIPT or python -m MODULE")


def _parse_python(command: Sequence[str]) -> Interpreter | None:
    """Parse `python [FLAGS] SCRIPT` or `python [FLAGS] -m MODULE`. Return None for all else."""
    if not is_python(command[0]):
        return None
    argv, flags = iter(command[1:]), list[str]()
    for argument in argv:
        if not argument.startswith("-"):
            return Interpreter(command[0], (*flags,), (*argv,), script=argument)
        if argument == "-" or not (found := _FLAGS.fullmatch(argument)):
            break
        switches, letter, value = found.groups()
        if switches:
            flags.append(f"-{switches}")
        value = letter and (value or next(argv, ""))
        if letter == "m":
            return Interpreter(command[0], (*flags,), (*argv,), module=value) if value else None
        if letter:
            flags += [f"-{letter}", value]
    return None
