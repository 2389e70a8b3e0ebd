"""Turns the script's launch into the job's `command`, with its counts of nodes and tasks."""

import re
from dataclasses import dataclass, replace

from dunscaith.spec.reading.mistakes import Mistake, MistakesError
from dunscaith_slurm.importing.allocation import Allocation, read_step
from dunscaith_slurm.importing.builder import DraftBuilder, quoted
from dunscaith_slurm.importing.expansion import HOLE, for_shell, hole
from dunscaith_slurm.importing.keys import AXIS
from dunscaith_slurm.importing.launch import Launch
from dunscaith_slurm.importing.rendezvous import (
    Launcher,
    find_launcher,
    with_rendezvous,
    without_rendezvous,
)

_LOG = re.compile(r"(?is)\|&?\s*tee\b[^|]*|[0-9&]*>.*(log|\.out|\.err|/dev/null).*")
_CLEANS_ENVIRONMENT = {"--cleanenv", "-e", "--containall", "-C", "docker", "podman"}
_ARGUMENTS = {hole(text, kind) for text in ("${@}", "${*}") for kind in "qu"}
_LONGEST_LINE = 80


@dataclass(frozen=True)
class Work:
    """The job's command, as either `argv` or the bash text `shell`, and its tasks per node."""

    nodes: int
    tasks: int
    argv: tuple[str, ...] = ()
    shell: str = ""
    # Set if torchrun has no --nproc-per-node, so ran one worker where dunscaith would run more.
    procs_per_node: int = 0

    @property
    def is_single_task(self) -> bool:
        return self.nodes * self.tasks == 1


def read_work(launch: Launch, job: Allocation, is_sweep: bool, draft: DraftBuilder) -> Work:
    line, launcher = launch.statement.line, find_launcher(launch.argv)
    if not launch.argv:
        return _run_whole_statement(launch, job, draft)
    if launch.srun is None:
        work = Work(_nodes_without_srun(launch, launcher, job, draft), 1)
    else:
        work = Work(*read_step(launch.srun, job, line, draft))
    argv = [_with_axis(argument) if is_sweep else argument for argument in launch.argv]
    _check_program(argv, launcher, line, draft)
    if launcher:
        argv, work = _without_rendezvous(argv, launcher, work, line, draft)
    if _ARGUMENTS.intersection(argv):
        draft.note(line, "give the script's arguments as `dunscaith submit job.yaml -- ARG...`")
    redirections = _kept_redirections(launch, work, draft)
    if launcher and (_holes(argv) or redirections or not launcher.is_recognised):
        argv = _connect_hidden_launcher(argv, launcher, work, job, line, draft)
    elif launcher and launcher.name == "torchrun" and not launcher.call.value("nproc_per_node"):
        work = replace(work, procs_per_node=int(job.gpus > 1))
    if needs := _holes(argv) or redirections:
        draft.note(line, f"the command runs through bash, since {quoted(needs[0])} needs a shell")
        return replace(work, shell=_shell_text(argv, redirections))
    return replace(work, argv=tuple(argument for argument in argv if argument not in _ARGUMENTS))


def _holes(argv: list[str]) -> list[str]:
    """Return the parts of a command that only a shell can expand."""
    return [
        found[0]
        for argument in argv
        if argument not in _ARGUMENTS
        for found in HOLE.finditer(argument)
    ]


def _run_whole_statement(launch: Launch, job: Allocation, draft: DraftBuilder) -> Work:
    """Run the launch's entire statement through bash, since it cannot be taken apart."""
    statement = launch.statement
    if launch.srun is not None:
        raise MistakesError(Mistake(statement.line, "srun has no command here; add one"))
    subject = f"{quoted(statement.text)} cannot be taken apart, so all of it runs through bash"
    if re.search(r"\b(srun|mpirun|mpiexec|ssh)\b", statement.text) or job.nodes > 1:
        remedy = "make `command` the one program that each task runs, with no srun"
        draft.note(statement.line, f"{subject}, once on each node; {remedy}", edit=True)
    else:
        draft.note(statement.line, subject)
    wait = "\nwait" if any(each.then == "&" for each in statement.commands) else ""
    newline = "\n" if "\n" in statement.text else ""
    return Work(job.nodes, 1, shell=statement.text + wait + newline)


def _nodes_without_srun(
    launch: Launch, launcher: Launcher | None, job: Allocation, draft: DraftBuilder
) -> int:
    """Choose `nodes` for a command that the script ran without srun, and note the choice."""
    line, subject = launch.statement.line, "with no srun, sbatch ran this once"
    if job.nodes == 1:
        if job.tasks > 1 and not launcher:
            draft.note(line, f"{subject}, and so does the job; `procsPerNode` would run several")
        return 1
    if launcher and (launcher.name == "deepspeed" or launcher.call.value("nnodes", "num_machines")):
        starts_own_nodes = launcher.name == "deepspeed" or "pdsh" in launch.argv
        draft.note(
            line,
            f"{subject}; now it starts on each of {job.nodes} nodes",
            edit=not starts_own_nodes,
        )
        return job.nodes
    remedy = f"write {job.nodes} there if it should run on every node"
    draft.note(line, f"{subject}, on the first node, so `nodes` is 1; {remedy}", edit=True)
    return 1


def _check_program(
    argv: list[str], launcher: Launcher | None, line: int, draft: DraftBuilder
) -> None:
    if found := re.search(r"(?<![\w.=-])(mpirun|mpiexec|srun)\s", " ".join(argv)):
        remedy = "take it out and set `procsPerNode`; for MPI, give `srunArgs` your --mpi"
        draft.note(line, f"{found[1]} cannot start tasks from inside a task; {remedy}", edit=True)
    elif ":" in argv:
        draft.note(line, "write each command of a heterogeneous step as one of `roles`", edit=True)
    elif not launcher and re.search(r"--(rdzv|node.rank|machine.rank)", " ".join(argv)):
        draft.note(line, "the rendezvous flags stay, since they belong to no launcher in sight")


def _without_rendezvous(
    argv: list[str], launcher: Launcher, work: Work, line: int, draft: DraftBuilder
) -> tuple[list[str], Work]:
    own = launcher.call.value("nnodes", "num_machines", "num_nodes")
    own = "1" if launcher.call.has("standalone") else own
    if re.fullmatch("[0-9:]+", own) and set(own.split(":")) != {str(work.nodes)}:
        problem = f"{launcher.name}'s count of nodes was {own}, and is now the job's {work.nodes}"
        draft.note(line, f"{problem}; check `nodes`", edit=True)
    if work.tasks > 1:
        problem = f"srun started {launcher.name} {work.tasks} times on each node"
        draft.note(line, f"{problem}, and now it starts once; check its workers", edit=True)
    argv, removed = without_rendezvous(argv, launcher)
    if removed:
        draft.note(line, f"dunscaith connects the nodes itself, so these go: {', '.join(removed)}")
    return argv, replace(work, tasks=1)


def _connect_hidden_launcher(
    argv: list[str], launcher: Launcher, work: Work, job: Allocation, line: int, draft: DraftBuilder
) -> list[str]:
    """Add rendezvous flags to a launcher that runs behind a shell or another program.

    `submit` adds flags only to a launcher that is the command itself.
    """
    if launcher.name == "torchrun":
        is_cut_off = _CLEANS_ENVIRONMENT.intersection(argv[: launcher.flags_at])
        return with_rendezvous(argv, launcher, work.nodes) if is_cut_off else argv
    if work.nodes == 1:
        return argv
    if launcher.name == "deepspeed":
        remedy = "make `command` a list that starts with deepspeed, with each value written out"
        draft.note(line, f"deepspeed finds no other node from here; {remedy}", edit=True)
        return argv
    if not launcher.call.value("num_processes", "config_file"):
        argv = [*argv]
        argv.insert(launcher.flags_at, f"--num_processes={work.nodes * (job.gpus or 1)}")
    return with_rendezvous(argv, launcher, work.nodes)


def _kept_redirections(launch: Launch, work: Work, draft: DraftBuilder) -> list[str]:
    """Return the redirections and pipes to keep.

    With several tasks only input is kept: they would overwrite the output that srun had gathered.
    """
    kept = [each for each in launch.redirections if work.is_single_task or each.startswith("<")]
    for each in launch.redirections:
        if each not in kept and each != "2>&1":
            subject = f"{quoted(each)} is left out, since every task would write there"
            is_log = bool(_LOG.fullmatch(each))
            draft.note(launch.statement.line, f"{subject}; see `dunscaith logs`", edit=not is_log)
    return [] if kept == ["2>&1"] else kept


def _with_axis(argument: str) -> str:
    """Turn the array index into the sweep's placeholder, which needs no shell."""
    text = f"${{{AXIS}}}"
    return argument.replace(hole(text), text).replace(hole(text, "u"), text)


def _shell_text(argv: list[str], redirections: list[str]) -> str:
    is_piped = any(each.startswith("|") for each in redirections)
    # The arguments after `submit FILE --` reach the program too.
    added = [] if _ARGUMENTS.intersection(argv) else ['"$@"']
    parts = [
        "set -o pipefail;" if is_piped else "exec",
        *map(for_shell, argv),
        *added,
        *redirections,
    ]
    if len(text := " ".join(parts)) <= _LONGEST_LINE:
        return text
    return " ".join(f"\\\n  {part}" if part.startswith("--") else part for part in parts) + "\n"
