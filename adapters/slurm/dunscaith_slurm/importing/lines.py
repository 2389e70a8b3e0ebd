"""Reads a script's lines as a setup and one last command, or says which line is neither."""

import re
import shlex
from collections.abc import Iterator, Mapping

from dunscaith.frozen import frozen
from dunscaith.spec.reading.mistakes import Mistake, MistakesError

# These stand for values that only the running script has: its first node, and an arbitrary number.
FIRST_NODE, ANY_ID = "\0first node\0", "\0any id\0"
# In characters. It keeps variables that double each other from filling the memory.
LONGEST_VALUE = 10_000

_NAME = r"[A-Za-z_]\w*"
_VARIABLE = rf"\$(?:{_NAME}\b|\{{{_NAME}\}})"
_PART = rf"""[\w@%+=:,./~-]|{_VARIABLE}|'[^'\n]*'|"(?:[^"$`\\\n]|{_VARIABLE})*\""""
_WORD = rf"(?:{_PART})+"
_COMMENT = r"(?:[ \t]+#.*)?[ \t]*"
_COMMAND = re.compile(rf"({_WORD}(?:[ \t]+{_WORD})*){_COMMENT}", re.ASCII)
_ASSIGNMENT = re.compile(rf"(export +)?({_NAME})=({_WORD})", re.ASCII)
_NODE_LIST = r"""(?: "?\$\{?SLURM_(?:JOB_)?NODELIST\}?"?)?"""
_FIRST_NODE = re.compile(
    rf"(?:export +)?({_NAME})=\$\(scontrol show hostnames?{_NODE_LIST} *\| *head -(?:n ?)?1\)"
    + _COMMENT
)
# The lines that do the same on every node, and that change nothing outside their shell.
_SETS_UP = re.compile(r"(cd|echo|ulimit|umask) .*|set -[eux]+|set -[eux]*o pipefail")
# The same holds for these, but they may assign any variable.
_LOADS = re.compile(
    r"(module|ml) .*|(conda|mamba|micromamba) (de)?activate( .*)?"
    r"|(source|\.) (\S*/)?(activate|conda\.sh)\"?( \S+)?"
)
_CONDA_HOOK = 'eval "$(conda shell.bash hook)"'
# The variables that differ between a batch script and a task, or between two tasks.
_UNSTABLE = re.compile(
    r"(?!SLURM_SUBMIT_DIR$)(SLURMD?|SRUN|PET|BASH)\w*|_|S?RANDOM|HOSTNAME|SECONDS|EPOCH\w+|PPID"
    r"|IFS|LINENO|SHLVL|(LOCAL_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)"
)


@frozen
class Lines:
    setup: list[str]
    # The last command with its variables expanded, and the number of its line.
    argv: list[str]
    line: int


def not_plain(line: int | None, reason: str) -> MistakesError:
    return MistakesError(Mistake(line, reason))


def read_lines(text: str, known: Mapping[str, str]) -> Lines:
    """Split a script. `known` has the variables whose values are certain. Raise MistakesError."""
    *earlier, (number, last) = list(_logical_lines(text)) or [(1, "")]
    values = {**known, "RANDOM": ANY_ID, "SLURM_JOB_ID": ANY_ID, "SLURM_JOBID": ANY_ID}
    setup = [kept for each in earlier if (kept := _set_up(*each, values))]
    command = _COMMAND.fullmatch(last)
    words = re.findall(_WORD, command[1]) if command else []
    argv = [_expand(word, values, is_split=True) for word in words]
    if not argv or None in argv or re.match(f"{_NAME}=", last):
        raise not_plain(number, "the last command needs a shell")
    return Lines(setup, [each for each in argv if each is not None], number)


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line that is no comment with its number, joined to those that continue it."""
    start, parts = 0, list[str]()
    for number, line in enumerate(text.split("\n"), 1):
        if not parts and line.strip(" \t")[:1] in ("", "#"):
            continue
        start = start if parts else number
        if line.endswith("\\") and re.search("[#']", line) and not _is_whole(line[:-1]):
            raise not_plain(number, "a backslash ends this comment or quotation")
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield start, "".join(parts).strip(" \t")
            parts = []
    if parts:
        raise not_plain(start, "this line is never finished")


def _is_whole(text: str) -> bool:
    command = _COMMAND.fullmatch(text.strip(" \t"))
    return command is not None and command[1] == command[0]


def _set_up(number: int, line: str, values: dict[str, str]) -> str | None:
    """Return a line as the setup is to have it, and add to `values` what it assigns."""
    if found := _FIRST_NODE.fullmatch(line):
        if line.startswith("export") and found[1] != "MASTER_ADDR":
            raise not_plain(number, "a program may read this name of the first node")
        values[found[1]] = FIRST_NODE
        return None
    if line == _CONDA_HOOK:
        _forget_assigned(values)
        return line
    line = command[1] if (command := _COMMAND.fullmatch(line)) else ""
    assigned = _ASSIGNMENT.fullmatch(line)
    if _LOADS.fullmatch(line):
        _forget_assigned(values)
    elif not (assigned or _SETS_UP.fullmatch(line)):
        raise not_plain(number, "this line may do more than set up the environment")
    export, name, word = assigned.groups("") if assigned else ("", "", "")
    value = _expand(word, values, is_split=False) if assigned else None
    if value is not None and name in ("MASTER_ADDR", "MASTER_PORT"):
        values[name] = value
        return None
    if _UNSTABLE.fullmatch(name):
        raise not_plain(number, f"${name} means something else in a task")
    if value is not None and "\0" not in value:
        values[name] = value
        return f"{export}{name}={shlex.quote(value)}"
    for read in re.findall(rf"\$\{{?({_NAME})", line):
        if _UNSTABLE.fullmatch(read) or "\0" in values.get(read, ""):
            raise not_plain(number, f"${read} means something else in a task")
    values.pop(name, None)
    return line


def _forget_assigned(values: dict[str, str]) -> None:
    """Keep only the values that come from Slurm, and those of the rendezvous, which is replaced."""
    for name, value in list(values.items()):
        if not (_UNSTABLE.fullmatch(name) or name.startswith("SLURM") or "\0" in value):
            del values[name]


def _expand(word: str, values: Mapping[str, str], is_split: bool) -> str | None:
    """Return what bash makes of a word, or None unless that is certain to be one known argument."""
    text = ""
    for part in re.findall(_PART, word):
        if part == "~":
            return None
        if part.startswith("'"):
            text += part[1:-1]
            continue
        for piece in re.split(f"({_VARIABLE})", part.strip('"')):
            value = values.get(piece.strip("${}")) if piece.startswith("$") else piece
            is_bare = is_split and part.startswith("$") and piece.startswith("$")
            if value is None or (is_bare and not re.fullmatch(r"[\w@%+=:,./-]+|\0.*", value)):
                return None
            if len(text := text + value) > LONGEST_VALUE:
                return None
    return text
