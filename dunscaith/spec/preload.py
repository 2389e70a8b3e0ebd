"""Finds the interpreters of a command, which `preload` starts ahead of time."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from dunscaith.spec.launchers import torchrun
from dunscaith.spec.launchers.parser import is_python, parse

_FLAGS = re.compile(r"-([bBdEIOPqRsSuv]*)(?:([mWX])(.*))?", re.DOTALL)
NOT_PYTHON = "the command is not python SCRIPT, python -m MODULE or torchrun"


@dataclass(frozen=True)
class Interpreter:
    """One start of Python. It runs either a script or a module."""

    # The program, unless that is torchrun's own Python, and its flags.
    program: str
    flags: tuple[str, ...]
    arguments: tuple[str, ...]
    script: str = ""
    module: str = ""


def find_interpreters(command: Sequence[str]) -> tuple[Interpreter, Interpreter | None]:
    """The command's, and under torchrun each worker's. Raises ValueError with the reason."""
    is_torchrun = parse(torchrun.GRAMMAR, command) and not is_python(command[0])
    own = Interpreter("", (), (*command[1:],), command[0]) if is_torchrun else _read(command)
    if own is None:
        raise ValueError(NOT_PYTHON)
    if not (call := torchrun.read(command)):
        return own, None
    words = command[call.end :]
    if call.has("run_path"):
        raise ValueError("with --run-path, torchrun forks its workers")
    if not call.has("no_python"):
        target = {"module" if call.has("module") else "script": words[0]}
        return own, Interpreter("", ("-u",), (*words[1:],), **target)
    if worker := _read(words):
        return own, worker
    raise ValueError("torchrun's workers are not python SCRIPT or python -m MODULE")


def _read(command: Sequence[str]) -> Interpreter | None:
    if not is_python(command[0]):
        return None
    words, flags = iter(command[1:]), list[str]()
    for word in words:
        if not word.startswith("-"):
            return Interpreter(command[0], (*flags,), (*words,), script=word)
        if word == "-" or not (found := _FLAGS.fullmatch(word)):
            break
        switches, letter, value = found.groups()
        flags += [f"-{switches}"] * bool(switches)
        value = letter and (value or next(words, ""))
        if letter == "m":
            return Interpreter(command[0], (*flags,), (*words,), module=value) if value else None
        flags += [f"-{letter}", value] * bool(letter)
    return None
