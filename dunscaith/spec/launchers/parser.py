"""Parses a launcher's command line as the launcher's own argparse does, given its grammar."""

import re
from collections.abc import Iterator, Mapping, Sequence

from dunscaith.frozen import frozen
from dunscaith.spec.spelling import closest

_PYTHON = re.compile(r"python(3(\.[0-9]+t?)?)?")
_PYTHON_FLAGS = re.compile(r"-[bBdEiIOPqRsSuvx]*(?:([mWX])(.*))?", re.DOTALL)


class CommandError(ValueError):
    """A command that cannot run as written. `remedies` is keyed by position in the command."""

    def __init__(self, remedies: Mapping[int, str]) -> None:
        super().__init__(remedies)
        self.remedies = remedies


@frozen
class Grammar:
    """How a launcher is invoked, and which flags it has. Every name here has underscores."""

    launcher: str
    # The launcher's programs and `python -m` modules, each with the subcommand that must follow.
    programs: Mapping[str, tuple[str, ...]]
    modules: Mapping[str, tuple[str, ...]]
    switches: frozenset[str]
    # The flags that take a value. Left empty for a launcher that accepts no abbreviations.
    valued: frozenset[str]
    # Short flags and synonyms, each with its full name.
    aliases: Mapping[str, str]
    # What the launcher's own manual writes between the parts of a flag's name.
    separator: str = "_"
    # The arguments that begin with a dash and yet end the flags.
    terminators: tuple[str, ...] = ("-", "--")
    # If True, a flag outside the tables is a mistake. If False, it is assumed to take a value.
    is_strict: bool = False

    def spell(self, name: str) -> str:
        return "--" + name.replace("_", self.separator)

    def expansions(self, name: str) -> set[str]:
        """Return a long flag's full name, or every candidate if a strict launcher has several."""
        known = self.switches | self.valued if self.valued else frozenset()
        matches = [] if name in known else [each for each in known if each.startswith(name)]
        full = {self.aliases.get(each, each) for each in matches}
        is_settled = len(full) == 1 or (full and self.is_strict)
        return full if is_settled else {self.aliases.get(name, name)}


@frozen
class Flag:
    name: str
    value: str
    # The positions in the command of the flag, and of its value if that is a separate argument.
    span: range
    # Why a strict launcher would refuse the flag.
    mistake: str | None = None

    @property
    def at(self) -> int:
        return self.span.start


@frozen
class Call:
    """A command that runs a launcher. The launcher's flags are `argv[start:end]`."""

    grammar: Grammar
    argv: tuple[str, ...]
    start: int
    end: int
    flags: tuple[Flag, ...]

    def find(self, *names: str) -> Flag | None:
        """Return the last flag that has one of these names, since argparse obeys the last."""
        return next((flag for flag in reversed(self.flags) if flag.name in names), None)

    def has(self, *names: str) -> bool:
        return self.find(*names) is not None

    def value(self, *names: str) -> str:
        return flag.value if (flag := self.find(*names)) else ""

    def with_flags(self, defaults: Mapping[str, object]) -> tuple[str, ...]:
        """Return the command, with each of these flags added unless the user has given it."""
        spell = self.grammar.spell
        added = (f"{spell(name)}={value}" for name, value in defaults.items() if not self.has(name))
        return (*self.argv[: self.start], *added, *self.argv[self.start :])


def parse(grammar: Grammar, argv: Sequence[str]) -> Call | None:
    """Read a launcher's flags, up to the script. Return None if `argv` runs something else."""
    if (start := _flags_start(grammar, argv)) is None:
        return None
    flags, at = list[Flag](), start
    while at < len(argv) and argv[at].startswith("-") and argv[at] not in grammar.terminators:
        flags += _read_argument(grammar, argv, at)
        at = flags[-1].span.stop
    return Call(grammar, tuple(argv), start, at, tuple(flags))


def is_python(program: str) -> bool:
    return bool(_PYTHON.fullmatch(program.rpartition("/")[2]))


def read_number(text: str) -> int | None:
    return int(text) if re.fullmatch("[0-9]{1,10}", text) else None


def _flags_start(grammar: Grammar, argv: Sequence[str]) -> int | None:
    if found := _find_module(argv):
        subcommand, start = grammar.modules.get(found[0]), found[1]
    else:
        subcommand, start = grammar.programs.get(argv[0].rpartition("/")[2]), 1
    if subcommand is None or tuple(argv[start : start + len(subcommand)]) != subcommand:
        return None
    return start + len(subcommand)


def _find_module(argv: Sequence[str]) -> tuple[str, int] | None:
    """Return the module that `python -m` runs, and the position of its first argument."""
    if not is_python(argv[0]):
        return None
    arguments = enumerate(argv[1:], start=1)
    for at, argument in arguments:
        if argument == "-" or not (flags := _PYTHON_FLAGS.fullmatch(argument)):
            break
        letter, value = flags.groups()
        if letter and not value:
            at, value = next(arguments, (at, ""))
        if letter == "m":
            return value, at + 1
    return None


def _read_argument(grammar: Grammar, argv: Sequence[str], at: int) -> Iterator[Flag]:
    """Yield the flag at this position, or both flags of a pair such as torchrun's `-mt`."""
    argument, alone = argv[at], range(at, at + 1)
    first = grammar.aliases.get(argument[1:2], "")
    if grammar.is_strict and first in grammar.switches and argument[2:3] in grammar.aliases:
        yield Flag(first, "", alone)
        argument = "-" + argument[2:]
    names, joined = _split(grammar, argument)
    if grammar.is_strict and (mistake := _mistake(grammar, argument, names, joined)):
        yield Flag(argument, "", alone, mistake)
    elif (name := min(names)) in grammar.switches or joined is not None:
        yield Flag(name, joined or "", alone)
    else:
        yield Flag(name, "".join(argv[at + 1 : at + 2]), range(at, at + 2))


def _split(grammar: Grammar, argument: str) -> tuple[set[str], str | None]:
    """Return the full names that a flag may stand for, and the value that is joined to it."""
    if not argument.startswith("--"):
        name = grammar.aliases.get(argument[1:2], argument)
        return {name}, argument[2:].removeprefix("=") or None
    name, equals, value = argument[2:].partition("=")
    return grammar.expansions(name.replace("-", "_")), value if equals else None


def _mistake(grammar: Grammar, argument: str, names: set[str], joined: str | None) -> str | None:
    spellings, known = sorted(map(grammar.spell, names)), grammar.switches | grammar.valued
    if len(names) > 1:
        return f"write it in full, since it could be {' or '.join(spellings)}"
    if names <= grammar.switches and joined is not None:
        return f"write {spellings[0]}, which takes no value"
    # --flag=value may be a newer release's. In any other form, a value looks like the script.
    if names <= known or (joined is not None and argument.startswith("--")):
        return None
    written = argument.lstrip("-").partition("=")[0]
    if meant := closest(written, [grammar.spell(name)[2:] for name in known]):
        return f"{grammar.launcher} has no such flag; did you mean --{meant}?"
    return f"{grammar.launcher} has no such flag; put the script's own flags after the script"
