"""Turns the lines before the launch into `setup`, which every task of every attempt runs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from dunscaith.spec.shell.literals import may_name_checkpoint
from dunscaith_slurm.importing.builder import DraftBuilder, quoted
from dunscaith_slurm.importing.command import Work
from dunscaith_slurm.importing.expansion import assigned, assignments, mentions
from dunscaith_slurm.importing.launch import Launch, Weight, program_words, weight
from dunscaith_slurm.importing.rendezvous import SUPPLIED
from dunscaith_slurm.importing.shell import Statement

_HOST_LIST = re.compile(r"scontrol\s+show\s+hostname|SLURM_\w*NODELIST")
_FIRST_HOST = re.compile(
    r"""(?is)(?=.*\bhostname\b)((\w*_)?(master|head|main|rdzv)(_\w*|node|host|addr)?="?(\$\(|`)"""
    r"""|\w+="?(\$\(|`)\s*srun\b.* (-w|--nodelist))"""
)
_VARYING = re.compile(r"\bRANDOM\b|\$\{?\$|(?:\$\(|`)\s*(date|mktemp|uuidgen|shuf)\b")
_OWN_JOB = re.compile(r"\$\{?(SLURM_JOB_?ID)\b")
_OWN_HOST = re.compile(r"(?:\$\(|`)\s*hostname\b|\$\{?(HOSTNAME|SLURMD_NODENAME)\b")
# These are in the environment already, so they need no export to reach a program.
_INHERITED = re.compile(r"\w*PATH|CUDA_\w+|OMP_\w+|HOME|TMPDIR")
_RESUBMISSION = r"sbatch\b|scancel\b|scontrol (requeue|update)"
_IDLE = re.compile(
    r"(echo|printf|date|pwd|wait|exit|set|true|cd|popd|sleep|seff|\w* ?deactivate|module)\b[^>]*"
    r"|\[.*"
)
_ONCE = "move it to `prepareJob`, or to `prepareNode` if each node needs it"


@dataclass(frozen=True)
class _Hazard:
    """A command that is unsafe in `setup`. `pattern` matches the start of the command."""

    pattern: str
    remedy: str
    is_left_out: bool = True
    needs_several_tasks: bool = False
    # In a later attempt the command may delete the checkpoints, even with one task.
    destroys: bool = False


_HAZARDS = (
    _Hazard(r"(srun|mpirun|mpiexec)\b", f"a task cannot start tasks; without srun, {_ONCE}"),
    _Hazard(
        _RESUBMISSION,
        "every task would do it; a rule runs the job again, and `submit --after` starts another",
    ),
    _Hazard(
        r"trap (?!.* (EXIT|ERR|0)$)",
        "no shell is left to get the signal; use `stopSignal` to save, and a rule to run again",
    ),
    _Hazard(
        r"trap .* (EXIT|0)$", "every task would run it; use `cleanUpNode`", needs_several_tasks=True
    ),
    _Hazard(r"exit( 0)?$", "leaving setup fails the attempt; move it into `command`", False),
    _Hazard(
        r"(rm|mv)\b|find .*-delete",
        f"every task would do it; {_ONCE}",
        needs_several_tasks=True,
        destroys=True,
    ),
    _Hazard(
        r"(cp|rsync|scp|tar|unzip|wget|curl|make|virtualenv|ln(?! -\w*f)|mkdir(?!.* -\w*p))\b"
        r"|git (clone|pull|checkout)|sed -i|.*\b(pip3?|conda|mamba) (install|create)|uv sync"
        r"|python\S* -m venv|.* [0-9&]?>(?![>&]| ?/dev/)",
        f"it ran once, and now every task of every attempt runs it; {_ONCE}",
        is_left_out=False,
        needs_several_tasks=True,
    ),
)


def read_setup(launch: Launch, work: Work, draft: DraftBuilder) -> list[Statement]:
    """Return the statements to keep in `setup`, with a note on each that is dropped or risky."""
    script = [*launch.before, *launch.in_task]
    script = [kept for each in script if (kept := _without_supplied(each, draft))]
    script = _without_unused(script, launch, work, draft)
    in_task = set(launch.in_task)
    return [each for each in script if each in in_task or _is_safe(each, work, draft)]


def note_trailing_statements(launch: Launch, draft: DraftBuilder) -> None:
    """Add a note for each statement after the launch, since all of them are left out."""
    for statement in (each for each in launch.after if not re.fullmatch(r"wait( \S+)?", each.text)):
        commands = list(filter(None, _commands(statement)))
        subject = f"{quoted(statement.text)} comes after the launch, and is left out"
        if all(map(_IDLE.fullmatch, commands)):
            draft.note(statement.line, subject)
        elif any(re.match(_RESUBMISSION, each) for each in commands):
            draft.note(
                statement.line, f"{subject}; a rule on time-limit runs the job again", edit=True
            )
        else:
            remedy = "make it a job of its own with `submit --after`, or use `cleanUpNode`"
            draft.note(statement.line, f"{subject}; {remedy}", edit=True)


def check_values(line: int, text: str, work: Work, draft: DraftBuilder) -> None:
    """Add a note for each expansion that has another value in a task than in the batch shell."""
    code = "" if re.fullmatch("echo [^>]*", text) else re.sub(r"'[^'\n]*'", "", text)
    if found := re.search(r"\$\{?([0-9@*#]|BASH_SOURCE)(?!\w)(:?-)?", code):
        problem = f"a job file has no script and no arguments, so ${found[1]} has no value"
        draft.note(line, f"{problem}; write it out, or read a variable", edit=not found[2])
    if not work.is_single_task and (found := _VARYING.search(code)):
        problem = f"each task now gets its own value from `{found[1] or found[0]}`"
        draft.note(line, f"{problem}; use $DISPATCH_JOB_ID, which they all share", edit=True)
    elif found := _VARYING.search(code) or _OWN_JOB.search(code):
        problem = f"a later attempt may get another value from `{found[1] or found[0]}`"
        remedy = "to find its checkpoint again, use $DISPATCH_JOB_ID"
        lines = (each for each in code.split("\n") if found[0] in each)
        draft.note(line, f"{problem}; {remedy}", edit=any(map(may_name_checkpoint, lines)))
    if work.nodes > 1 and _OWN_HOST.search(code):
        problem = "each node now finds its own name here"
        draft.note(line, f"{problem}; if you mean the first node, use $MASTER_ADDR", edit=True)


def _commands(statement: Statement) -> Iterator[str]:
    """Yield a statement's commands from the program on, and srun or sbatch in a substitution."""
    for command in statement.commands:
        words = program_words(command.words)
        text = " ".join([*words[:1], *(word.replace(">", "") for word in words[1:])])
        yield " ".join([re.sub(r"^\S*/", "", text), *command.redirections])
        yield from re.findall(r"(?:\$\(|`)\s*((?:srun|sbatch)\b)", " ".join(command.words))


def _without_supplied(statement: Statement, draft: DraftBuilder) -> Statement | None:
    """Remove assignments to the address, the port and the rank that dunscaith sets."""
    found, line = assignments(statement), statement.line
    names = set(SUPPLIED) & set[str]().union(*map(assigned, statement.commands))
    reason = f"dunscaith sets {' and '.join(sorted(names))}"
    if names and not found:
        draft.note(line, f"{reason}; take that out of {quoted(statement.text)}", edit=True)
    elif names:
        draft.note(line, f"{quoted(statement.text)} is left out, since {reason}")
        removed = {each[0] for each in found if each[1] in SUPPLIED}
        words = tuple(word for word in statement.commands[0].words if word not in removed)
        commands = (replace(statement.commands[0], words=words),)
        return (
            replace(statement, text=" ".join(words), commands=commands)
            if found[len(removed) :]
            else None
        )
    return statement


def _without_unused(
    script: Sequence[Statement], launch: Launch, work: Work, draft: DraftBuilder
) -> list[Statement]:
    """Drop the statements that served only the rendezvous, or whose values are in `command`."""
    hosts, consumed, lists = _classify_variables(script, launch)
    exported = _exported(script, hosts | consumed)
    live = mentions("\n".join([work.shell, *(each.text for each in script if each.function)]))
    kept, removable = list[Statement](), lists | (hosts | consumed) - exported
    for statement in reversed(script):
        names, text = {each[1] for each in assignments(statement)}, statement.text
        if (
            re.fullmatch("(echo|printf) [^>|&]*", text)
            and mentions(text) & (hosts | lists) & removable - live
        ):
            draft.note(statement.line, f"{quoted(text)} is left out, with the variable it shows")
        elif names and names <= removable and not names & live:
            reason = (
                "dunscaith connects the nodes"
                if names & hosts - lists
                else "`command` no longer reads it"
            )
            draft.note(statement.line, f"{quoted(text)} is left out, since {reason}")
        else:
            kept.append(statement := _use_master_addr(statement, draft))
            live |= mentions(statement.text)
            if re.search(r"(^|\s)(source|\.) ", text):
                removable &= hosts | lists  # the file may read any other
    return kept[::-1]


def _classify_variables(
    script: Sequence[Statement], launch: Launch
) -> tuple[set[str], set[str], set[str]]:
    """Return the variables that name hosts, that the launch reads, and that list its arguments."""
    hosts, consumed, lists = set[str](), mentions(launch.statement.text), set[str]()
    for statement in reversed(launch.before):
        if {each[1] for each in assignments(statement)} & consumed:
            consumed |= mentions(statement.text)
    for found in (each for statement in script for each in assignments(statement)):
        name, value = found[1], found[4]
        has_flags = re.search(r"[\s\"'(]--\w", value) and not re.match(r'"?(\$\(|`)', value)
        if name in consumed and (has_flags or mentions(value) & lists):
            lists.add(name)
        elif _HOST_LIST.search(value) or _FIRST_HOST.match(found[0]) or mentions(value) & hosts:
            hosts.add(name)
    return hosts, consumed, lists


def _exported(script: Sequence[Statement], names: set[str]) -> set[str]:
    """Return the variables that a program may find in its environment. `set -a` exports `names`."""
    commands = [" ".join(each.words) for statement in script for each in statement.commands]
    if any(re.match(r"set (-\w*a|-o allexport)", each) for each in commands):
        return names
    exports = " ".join(each for each in commands if re.match(r"export|declare -\w*x", each))
    return {*re.findall(r" (\w+)", exports), *filter(_INHERITED.fullmatch, names)}


def _use_master_addr(statement: Statement, draft: DraftBuilder) -> Statement:
    """Set a variable for the first host to $MASTER_ADDR, or each task would name its own host."""
    found = assignments(statement)
    if len(found) != 1 or not _FIRST_HOST.match(found[0][0]) or "scontrol" in found[0][4]:
        return statement
    word = f"{found[0][1]}=$MASTER_ADDR"
    draft.note(statement.line, f"{quoted(statement.text)} becomes `{word}`")
    command = replace(statement.commands[0], words=(word,))
    return replace(statement, text=statement.text.replace(found[0][0], word), commands=(command,))


def _is_safe(statement: Statement, work: Work, draft: DraftBuilder) -> bool:
    """Tell whether a statement may stay in `setup`, with a note if it behaves differently there."""
    line, subject, commands = statement.line, quoted(statement.text), list(_commands(statement))
    for hazard in _HAZARDS:
        if not any(re.match(hazard.pattern, each, re.DOTALL) for each in commands):
            continue
        if hazard.needs_several_tasks and work.is_single_task:
            again = "runs again at every attempt; `prepareJob` runs only once"
            draft.note(line, f"{subject} {again}", edit=hazard.destroys)
            return True
        is_kept = not hazard.is_left_out or bool(statement.function)
        fate = "is kept in setup, but" if is_kept else "is left out:"
        draft.note(line, f"{subject} {fate} {hazard.remedy}", edit=True)
        return is_kept
    heaviest = max((weight(each.words) for each in statement.commands), default=Weight.SETTING)
    if heaviest >= Weight.PROGRAM and not statement.function:
        is_work = heaviest > Weight.PROGRAM or ".py" in statement.text
        change = "runs in setup, before every task of every attempt, and gets no stop signal"
        is_changed = not work.is_single_task or statement.text.endswith("&")
        draft.note(line, f"{subject} {change}; {_ONCE}", edit=is_work and is_changed)
    return True
