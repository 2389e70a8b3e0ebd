"""Warns of variables in a job file that will not expand to what its author expects."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import PurePosixPath

from dunscaith.node.shell import BOURNE_SHELLS, C_SHELLS
from dunscaith.spec.job import Job
from dunscaith.spec.words import Action

# These programs run the argument after -c as code, and interpret its dollar signs themselves.
_INTERPRETER = re.compile("|".join([*BOURNE_SHELLS, *C_SHELLS, "fish", "python[0-9.]*"]))
_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)(?:[:%#/][^}]*)?\}|\$([A-Za-z_]\w*)", re.ASCII)
# A task has these, though the submitter's shell has not: ours, the scheduler's and the launcher's.
_SET_AT_LAUNCH = re.compile(
    r"(DISPATCH|SLURMD?|PET|LWS|TORCHELASTIC|CUDA|MASTER)_\w+"
    r"|(LOCAL_|NODE_|GROUP_)?RANK|(LOCAL_)?WORLD_SIZE|PORT|HOSTNAME|TMPDIR"
)
_OTHER = re.compile(r"\$\(.*\)|^(?:--?[\w.-]+=)?~(?:/|$)")
_JOB_ID = re.compile(r"\$\{?SLURM_JOB_?ID\b")
_NOT_A_CHECKPOINT = re.compile(
    r"(?i)^\s*(echo|printf) |(?<![a-z])(port|logs?\b)|rdzv|tmp|local|cache"
)
_SHELL_REMEDY = "write its value, or run the command in a shell: [bash, -c, '...']"


def literal_warnings(job: Job, variables: Collection[str]) -> Iterator[str]:
    """Yield a warning for each suspect variable. `variables` are the submitting shell's."""
    known = {*variables, *job.file.env, *job.launch.secrets}
    for command in (job.file.command, *(role.command or () for role, _ in job.roles)):
        for found in filter(
            None, (_find_expansion(argument, known) for argument in _literal_arguments(command))
        ):
            yield f"{found} in command stays as it is, since no shell reads it; {_SHELL_REMEDY}"
    places = {"workDir": job.file.work_dir, "checkpoint": job.file.checkpoint}
    for key, path in (places | {"logDir": job.launch.log_dir}).items():
        if text := _find_expansion(path or "", known):
            yield f"{text} in {key} stays as it is, since no shell reads it; write the full path"
    lines = "\n".join([*job.launch.setup, *job.file.command]).split("\n")
    actions = {rule.action for rule in job.file.recovery.rules if rule.action.has_budget}
    changes_id = Action.RESUBMIT in actions if job.launch.is_batch else bool(actions)
    if changes_id and any(
        _JOB_ID.search(line) and not _NOT_A_CHECKPOINT.search(line) for line in lines
    ):
        yield (
            "$SLURM_JOB_ID changes when the job is resubmitted, so a checkpoint that is named by "
            "it is not found again; use $DISPATCH_JOB_ID"
        )
    for env in (job.file.env, *(role.env for role, _ in job.roles)):
        for name, value in env.items():
            # A value may be a password, so none of it is shown, and a capital proves nothing.
            named = (one or other for one, other in _VARIABLE.findall(value))
            if any(each in known or _SET_AT_LAUNCH.fullmatch(each) for each in named):
                yield (
                    f"the variable in the value of env {name} stays as it is, since no shell reads "
                    f"it; write its value, or export {name} in setup"
                )


def _literal_arguments(command: Sequence[str]) -> Iterator[str]:
    """Yield the command's arguments, except any that is the code of a `-c` option."""
    is_interpreted = False
    for before, argument in zip(("", *command), command, strict=False):
        if not (is_interpreted and re.fullmatch("-[a-z]*c", before)):
            yield argument
        is_program = bool(_INTERPRETER.fullmatch(PurePosixPath(argument).name))
        is_option = argument.startswith("-") or bool(re.fullmatch("-[a-z]*o", before))
        is_interpreted = is_program or (is_interpreted and is_option)


def _find_expansion(argument: str, known: Collection[str]) -> str | None:
    """Return the first thing in a text that only a shell would expand.

    A lower-case ${name} that is not `known` is left for the program to expand, as Hydra does.
    """
    for match in _VARIABLE.finditer(argument):
        if (name := match[1] or match[2]).isupper() or name in known:
            return f"${name}"
    found = _OTHER.search(argument)
    return found and ("$(...)" if found[0].startswith("$") else "~")
