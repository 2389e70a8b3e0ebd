"""Finds torchrun in a command, and reads its flags as its own parser does."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dunscaith.spec.reading.spelling import closest

MODULE = "torch.distributed.run"

# The flags of torch 2.13. Each can be spelt with underscores too.
SWITCHES = frozenset({"module", "no-python", "run-path", "standalone", "virtual-local-rank"})
VALUED = frozenset(
    {
        "duplicate-stderr-filters",
        "duplicate-stdout-filters",
        "event-log-handler",
        "local-addr",
        "local-ranks-filter",
        "log-dir",
        "logs-specs",
        "master-addr",
        "master-port",
        "max-restarts",
        "monitor-interval",
        "nnodes",
        "node-rank",
        "nproc-per-node",
        "numa-binding",
        "rdzv-backend",
        "rdzv-conf",
        "rdzv-endpoint",
        "rdzv-id",
        "redirects",
        "role",
        "shutdown-timeout",
        "signals-to-handle",
        "start-method",
        "tee",
    }
)
SHORT = {"m": "module", "r": "redirects", "t": "tee"}

_PYTHON = re.compile(r"python(3(\.[0-9]+t?)?)?")
_PYTHON_FLAGS = re.compile(r"-[bBdEiIOPqRsSuvx]*(?:([mWX])(.*))?", re.DOTALL)
_FLAG = re.compile(r"-(?![0-9]*\.?[0-9]+\Z)[^ =]+(=.*)?", re.DOTALL)


class CommandError(ValueError):
    """The command cannot run as written. Holds a remedy for each argument at fault."""

    def __init__(self, remedies: Mapping[int, str]) -> None:
        super().__init__(remedies)
        self.remedies = remedies


@dataclass(frozen=True)
class Flag:
    at: int
    value: str


@dataclass(frozen=True)
class Arguments:
    """`flags` has the last use of each flag, by its full name with hyphens."""

    flags: Mapping[str, Flag]
    script_at: int


def is_python(program: str) -> bool:
    return bool(_PYTHON.fullmatch(program.rpartition("/")[2]))


def read_number(text: str) -> int | None:
    return int(text) if re.fullmatch("[0-9]{1,10}", text) else None


def find_arguments(command: Sequence[str]) -> int | None:
    """Where torchrun's arguments start, or None for a command that is not torchrun."""
    if command[0].rpartition("/")[2] == "torchrun":
        return 1
    module, start = find_module(command) or ("", 0)
    return start if module == MODULE else None


def find_module(command: Sequence[str]) -> tuple[str, int] | None:
    """What `python -m` runs, and where its arguments start."""
    if not is_python(command[0]):
        return None
    words = enumerate(command[1:], start=1)
    for at, word in words:
        if word == "-" or not (flags := _PYTHON_FLAGS.fullmatch(word)):
            break
        letter, value = flags.groups()
        if letter and not value:
            at, value = next(words, (at, ""))
        if letter == "m":
            return value, at + 1
    return None


def read_arguments(command: Sequence[str], start: int) -> Arguments:
    """Stops at the script, whose own flags are no concern of torchrun's."""
    flags: dict[str, Flag] = {}
    at = start
    while at < len(command) and command[at] != "--" and _FLAG.fullmatch(command[at]):
        word = command[at]
        if re.match("-m[mrt]", word):
            flags["module"] = Flag(at, "")
            word = "-" + word[2:]
        name, value = _split(word, at)
        separate = name in VALUED and value is None
        flags[name] = Flag(at, _value_after(command, at) if separate else value or "")
        at += 2 if separate else 1
    if at < len(command) and command[at] == "--":
        at += 1
    if at == len(command):
        raise CommandError({at - 1: "add the script for torchrun to run, such as train.py"})
    return Arguments(flags, at)


def _split(word: str, at: int) -> tuple[str, str | None]:
    """A flag's full name, and the value that is joined to it."""
    value: str | None
    if word.startswith("--"):
        spelt, equals, value = word[2:].partition("=")
        name, value = _full_name(spelt, at), value if equals else None
    else:
        name, value = SHORT.get(word[1], word), word[2:].removeprefix("=") or None
    if name in SWITCHES and value is not None:
        raise CommandError({at: f"write --{name}, which takes no value"})
    # --flag=value may be a newer torch's. In any other form, a value looks like the script.
    if name not in SWITCHES | VALUED and (value is None or not word.startswith("--")):
        raise CommandError({at: _unknown_flag(word)})
    return name, value


def _full_name(spelt: str, at: int) -> str:
    name = spelt.replace("_", "-")
    matches = sorted(known for known in SWITCHES | VALUED if known.startswith(name))
    if len(matches) > 1:
        raise CommandError({at: f"write it in full, since it could be --{' or --'.join(matches)}"})
    return matches[0] if matches else name


def _unknown_flag(word: str) -> str:
    if meant := closest(word.lstrip("-").partition("=")[0], SWITCHES | VALUED):
        return f"torchrun has no such flag; did you mean --{meant}?"
    return "torchrun has no such flag; put the script's own flags after the script"


def _value_after(command: Sequence[str], at: int) -> str:
    if at + 1 == len(command) or _FLAG.fullmatch(command[at + 1]):
        raise CommandError({at: "give this flag of torchrun a value"})
    return command[at + 1]
