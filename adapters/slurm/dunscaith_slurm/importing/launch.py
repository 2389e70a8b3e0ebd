"""Finds the *launch*, the statement that starts the work, and unwraps it from srun and shells."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import dropwhile, takewhile

from dunscaith.spec.reading.mistakes import Mistake, MistakesError
from dunscaith_slurm.importing.expansion import (
    ASSIGNMENT,
    HOLE,
    Variables,
    for_shell,
    mentions,
    reveal,
)
from dunscaith_slurm.importing.shell import Command, Statement, statements
from dunscaith_slurm.importing.slurm_options import SRUN, Option, Options

_SETTINGS = re.compile(
    r"module|ml|source|\.|export|declare|typeset|readonly|local|set|unset|shopt|ulimit|umask|cd"
    r"|pushd|popd|trap|wait|exit|return|shift|deactivate|spack|alias|for|case|select|read|let|:"
    r"|mapfile|readarray|test|true|break|continue|(conda|mamba|micromamba) (?!run)\S*|\[.*|\(\(.*",
    re.DOTALL,
)
_UTILITIES = re.compile(
    r"echo|printf|date|hostname|pwd|ls|cat|env|printenv|which|sleep|nvidia-smi|rocm-smi|free|df|du"
    r"|mkdir|touch|ln|chmod|cp|mv|rm|rsync|tar|unzip|wget|curl|git|pip3?|tee|grep|sed|awk|head|tail"
    r"|sort|cut|tr|wc|find|kill|scontrol|squeue|sacct|sbatch|scancel|seff|nproc|lscpu|uname|whoami"
    r"|(uv|wandb) (?!run|agent)\S*|python\S* (-c|-m pip|-m venv|-V)|\S+ --version"
)
_LAUNCHER = re.compile(
    r"(?<![\w.-])(torchrun|torch\.distributed\.(run|launch)|accelerate[ -]launch|deepspeed)\s"
)
_PROGRAM_NAME = re.compile(
    r"(?i)^(?!.*(arg|opt|flag)).*(py|exe|bin|cmd|command|launch|script|prog)"
)
MOST_WRAPPERS = 8
_PREFIXES = ("exec", "time", "nohup", "env")


class Weight(IntEnum):
    """How likely a command is to be the job's work."""

    SETTING = 0
    UTILITY = 1
    PROGRAM = 2
    STEP = 3
    LAUNCHER = 4


@dataclass(frozen=True)
class Launch:
    """The script's main command, and the statements around it."""

    statement: Statement
    # Empty where the statement cannot be taken apart, and runs whole in a shell.
    argv: tuple[str, ...] = ()
    srun: Options | None = None
    # What the batch shell ran before the launch, what each task ran before it, and what followed.
    before: tuple[Statement, ...] = ()
    in_task: tuple[Statement, ...] = ()
    after: tuple[Statement, ...] = ()
    # The launch's redirections and what it is piped to, as shell text.
    redirections: tuple[str, ...] = ()


def program_words(words: Sequence[str]) -> list[str]:
    """Drop the assignments and the prefixes such as `time` that come before the program."""
    return list(dropwhile(lambda word: ASSIGNMENT.match(word) or word in _PREFIXES, words))


def weight(words: Sequence[str], level: int = 0) -> Weight:
    if level > MOST_WRAPPERS:
        problem = f"eval or srun is nested too deeply, past the limit of {MOST_WRAPPERS} levels"
        raise MistakesError(Mistake(None, problem))
    if not (words := program_words(words)):
        return Weight.SETTING
    name = words[0].rpartition("/")[2]
    if name == "srun":
        inner = weight(_read_srun(words, 0)[1], level + 1)
        return Weight.PROGRAM if inner < Weight.PROGRAM else max(inner, Weight.STEP)
    if name == "eval":
        # `eval "$(conda shell.bash hook)"` starts nothing, and `eval "$CMD"` may.
        is_hook = reveal("".join(words[1:2])).startswith(("$(", "`"))
        return Weight.SETTING if is_hook else weight(" ".join(words[1:]).split(), level + 1)
    starts = [" ".join([name, *words[1:count]]) for count in (1, 2, 3)]
    for pattern, found in ((_SETTINGS, Weight.SETTING), (_UTILITIES, Weight.UTILITY)):
        if any(map(pattern.fullmatch, starts)):
            return found
    if _LAUNCHER.search(" ".join(words)):
        return Weight.LAUNCHER
    return Weight.STEP if name in ("mpirun", "mpiexec") else Weight.PROGRAM


def find_launch(script: Sequence[Statement], fresh: Callable[[], Variables]) -> Launch:
    """Find the command that is most likely the job's work. Raise MistakesError if there is none.

    `fresh` returns the variables as they are at the start of the script.
    """
    variables, candidates = fresh(), []
    for at, statement in enumerate(script):
        for command in () if statement.function else statement.commands:
            words = variables.expand(command.words) if program_words(command.words) else []
            text, found = reveal(" ".join(words)), weight(words)
            hints = [
                bool(re.search(hint, text)) for hint in (r"train\w*\.(py|sh)", r"\.py\b|python")
            ]
            candidates.append(((found, found > Weight.UTILITY and hints, at), command))
        variables.follow(statement)
    (best, _, at), command = max(
        candidates, key=lambda each: each[0], default=((0, 0, 0), Command())
    )
    if not best:
        raise MistakesError(Mistake(None, "there is no command in it; add the line that runs one"))
    launch = Launch(script[at], before=tuple(script[:at]), after=tuple(script[at + 1 :]))
    functions = {each.function for each in script}
    if not _is_separable(script[at], command) or program_words(command.words)[0] in functions:
        return launch
    variables = fresh()
    for statement in launch.before:
        variables.follow(statement)
    return _unwrap(launch, script[at], command, variables)


def _is_separable(statement: Statement, command: Command) -> bool:
    """Tell whether a command does the same outside its statement, if all before it succeeded."""
    given = {each[1] for each in takewhile(bool, map(ASSIGNMENT.match, command.words)) if each}
    if given & mentions(" ".join(command.words[len(given) :])):
        return False  # its words are expanded before these are set
    if statement.is_block:
        return not command.start and command.then in ("&&", "||") and "<<" not in statement.text
    return all(each.then == "&&" for each in _leading(statement, command))


def _leading(statement: Statement, command: Command) -> tuple[Command, ...]:
    return statement.commands[: statement.commands.index(command)]


def _unwrap(launch: Launch, statement: Statement, command: Command, variables: Variables) -> Launch:
    """Take `command` as the launch, and move the rest of its statement before and after it."""
    line, text = launch.statement.line, statement.text
    earlier = [text[each.start : each.end] for each in _leading(statement, command)]
    launch = _add_before(launch, earlier, variables)
    pipeline = statement.commands[len(earlier) :]
    last = next((each for each in pipeline if each.then not in ("|", "|&")), pipeline[-1])
    rest = statements(re.sub(r"^[\s\\]*(&&|\|\||&)?", "", text[last.end :]), line)
    redirections = (*command.redirections, text[command.end : last.end].strip(" \\\n"))
    redirections = (*map(reveal, filter(None, redirections)), *launch.redirections)
    launch = replace(launch, redirections=redirections, after=(*rest, *launch.after))
    given = list(takewhile(ASSIGNMENT.match, command.words))
    words = variables.expand(command.words[len(given) :])
    launch = _add_before(launch, [f"export {each}" for each in given], variables)
    return _strip_wrappers(launch, words, variables)


def _strip_wrappers(launch: Launch, words: list[str], variables: Variables) -> Launch:
    """Strip assignments, srun, `bash -c` and eval from the front of the launch's words."""
    if (program := program_words(words)) and not program[0].startswith("-"):
        given = filter(None, map(ASSIGNMENT.fullmatch, words[: -len(program)]))
        lines = [f"export {each[1]}={for_shell(each[4])}" for each in given]
        launch, words = _add_before(launch, lines, variables), program
    name = words[0].rpartition("/")[2] if words else ""
    if name == "srun" and launch.srun is None:
        options, words = _read_srun(words, launch.statement.line)
        return _strip_wrappers(replace(launch, srun=options), words, variables)
    is_shell = name in ("bash", "sh") and len(words) == 3 and words[1] == "-c"
    code = words[2:] if is_shell else words[1:]
    inner = _inner_statements(" ".join(code)) if is_shell or name == "eval" else []
    if not inner:
        return replace(launch, argv=tuple(words))
    launch = _add_before(launch, [each.text for each in inner[:-1]], variables)
    return _unwrap(launch, inner[-1], _heaviest(inner[-1]), variables)


def _heaviest(statement: Statement) -> Command:
    return max(reversed(statement.commands), key=lambda each: weight(each.words))


def _inner_statements(code: str) -> list[Statement]:
    """Split the code of `bash -c` or eval into statements, if that shell can be dropped.

    Return none unless the work is the last command, and means the same without that shell.
    """
    try:
        *earlier, last = statements(code)
        command = _heaviest(last)
    except (MistakesError, ValueError):
        return []
    weights = [weight(each.words) for statement in earlier for each in statement.commands]
    is_last = not {"&&", "||"} & {
        each.then for each in last.commands if each.start >= command.start
    }
    is_hidden = HOLE.fullmatch("".join(command.words[:1])) or re.search(
        "'[^']*\0[^']*'", code[: len(code) - len(last.text) + command.start]
    )
    is_work = weight(command.words) >= max([Weight.PROGRAM, *weights])
    return (
        [*earlier, last]
        if _is_separable(last, command) and is_last and is_work and not is_hidden
        else []
    )


def _add_before(launch: Launch, lines: Sequence[str], variables: Variables) -> Launch:
    """Add lines before the launch: to the batch shell's, or inside srun to each task's."""
    found = statements(reveal("\n".join(lines)))
    added = tuple(replace(each, line=launch.statement.line) for each in found)
    for statement in added:
        variables.follow(statement)
    if launch.srun is None:
        return replace(launch, before=launch.before + added)
    return replace(launch, in_task=launch.in_task + added)


def _read_srun(words: Sequence[str], line: int) -> tuple[Options, list[str]]:
    """Split an srun command into its options and the command that it runs.

    A variable with an unknown value is taken for options, unless its name suggests a program.
    """
    numbered, options, at = [(line, word) for word in words], Options(), 0
    while not at or (at + 1 < len(words) and _may_be_options(words[at])):
        unknown = {words[at]: Option(line, words[at], None)} if at else {}
        found, at = SRUN.read(numbered, at + 1)
        options |= unknown | found
    command = list(words[at:])
    return options, command[1:] if command[:1] == ["--"] else command


def _may_be_options(word: str) -> bool:
    return bool(HOLE.fullmatch(word)) and not _PROGRAM_NAME.search(reveal(word))
