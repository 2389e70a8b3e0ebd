"""Turns the launch into `command`, and says on how many nodes and tasks that runs."""

import re
from dataclasses import dataclass, replace

from dunscaith.spec.reading.mistakes import Mistake, MistakesError
from dunscaith_slurm.importing.allocation import Allocation, read_step
from dunscaith_slurm.importing.expansion import HOLE, for_shell, hole
from dunscaith_slurm.importing.keys import AXIS
from dunscaith_slurm.importing.launch import Launch
from dunscaith_slurm.importing.rendezvous import (
    Launcher,
    find_launcher,
    with_rendezvous,
    without_rendezvous,
)
from dunscaith_slurm.importing.sheet import Sheet, quoted

_LOG = re.compile(r"(?is)\|&?\s*tee\b[^|]*|[0-9&]*>.*(log|\.out|\.err|/dev/null).*")
_CLEANS_ENVIRONMENT = {"--cleanenv", "-e", "--containall", "-C", "docker", "podman"}
_ARGUMENTS = {hole(text, kind) for text in ("${@}", "${*}") for kind in "qu"}
_LONGEST_LINE = 80


@dataclass(frozen=True)
class Work:
    """It has either `words`, or `shell`, which is text for bash."""

    nodes: int
    tasks: int
    words: tuple[str, ...] = ()
    shell: str = ""
    # Where the command has no count of its own, and dunscaith's would be another.
    procs_per_node: int = 0

    @property
    def is_alone(self) -> bool:
        return self.nodes * self.tasks == 1


def read_work(launch: Launch, job: Allocation, is_sweep: bool, sheet: Sheet) -> Work:
    line, launcher = launch.statement.line, find_launcher(launch.words)
    if not launch.words:
        return _whole(launch, job, sheet)
    if launch.srun is None:
        work = Work(_nodes_without_srun(launch, launcher, job, sheet), 1)
    else:
        work = Work(*read_step(launch.srun, job, line, sheet))
    words = [_with_axis(word) if is_sweep else word for word in launch.words]
    _check_program(words, launcher, line, sheet)
    if launcher:
        words, work = _without_rendezvous(words, launcher, work, line, sheet)
    if _ARGUMENTS.intersection(words):
        sheet.note(line, "give the script's arguments as `dunscaith submit job.yaml -- ARG...`")
    plumbing = _plumbing(launch, work, sheet)
    if launcher and (_holes(words) or plumbing or not launcher.is_recognised):
        words = _behind_another(words, launcher, work, job, line, sheet)
    elif launcher and launcher.name == "torchrun" and not launcher.call.value("nproc_per_node"):
        work = replace(work, procs_per_node=int(job.gpus > 1))
    if needs := _holes(words) or plumbing:
        sheet.note(line, f"the command runs through bash, since {quoted(needs[0])} needs a shell")
        return replace(work, shell=_shell_text(words, plumbing))
    return replace(work, words=tuple(word for word in words if word not in _ARGUMENTS))


def _holes(words: list[str]) -> list[str]:
    return [found[0] for word in words if word not in _ARGUMENTS for found in HOLE.finditer(word)]


def _whole(launch: Launch, job: Allocation, sheet: Sheet) -> Work:
    statement = launch.statement
    if launch.srun is not None:
        raise MistakesError(Mistake(statement.line, "srun has no command here; add one"))
    said = f"{quoted(statement.text)} cannot be taken apart, so all of it runs through bash"
    if re.search(r"\b(srun|mpirun|mpiexec|ssh)\b", statement.text) or job.nodes > 1:
        remedy = "make `command` the one program that each task runs, with no srun"
        sheet.note(statement.line, f"{said}, once on each node; {remedy}", edit=True)
    else:
        sheet.note(statement.line, said)
    waits = "\nwait" * any(each.then == "&" for each in statement.commands)
    return Work(job.nodes, 1, shell=statement.text + waits + "\n" * ("\n" in statement.text))


def _nodes_without_srun(
    launch: Launch, launcher: Launcher | None, job: Allocation, sheet: Sheet
) -> int:
    line, said = launch.statement.line, "with no srun, sbatch ran this once"
    if job.nodes == 1:
        if job.tasks > 1 and not launcher:
            sheet.note(line, f"{said}, and so does the job; `procsPerNode` would run several")
        return 1
    if launcher and (launcher.name == "deepspeed" or launcher.call.value("nnodes", "num_machines")):
        is_own_way = launcher.name == "deepspeed" or "pdsh" in launch.words
        sheet.note(line, f"{said}; now it starts on each of {job.nodes} nodes", edit=not is_own_way)
        return job.nodes
    remedy = f"write {job.nodes} there if it should run on every node"
    sheet.note(line, f"{said}, on the first node, so `nodes` is 1; {remedy}", edit=True)
    return 1


def _check_program(words: list[str], launcher: Launcher | None, line: int, sheet: Sheet) -> None:
    if found := re.search(r"(?<![\w.=-])(mpirun|mpiexec|srun)\s", " ".join(words)):
        remedy = "take it out and set `procsPerNode`; for MPI, give `srunArgs` your --mpi"
        sheet.note(line, f"{found[1]} cannot start tasks from inside a task; {remedy}", edit=True)
    elif ":" in words:
        sheet.note(line, "write each command of a heterogeneous step as one of `roles`", edit=True)
    elif not launcher and re.search(r"--(rdzv|node.rank|machine.rank)", " ".join(words)):
        sheet.note(line, "the rendezvous flags stay, since they belong to no launcher in sight")


def _without_rendezvous(
    words: list[str], launcher: Launcher, work: Work, line: int, sheet: Sheet
) -> tuple[list[str], Work]:
    own = launcher.call.value("nnodes", "num_machines", "num_nodes")
    own = "1" if launcher.call.has("standalone") else own
    if re.fullmatch("[0-9:]+", own) and set(own.split(":")) != {str(work.nodes)}:
        problem = f"{launcher.name}'s count of nodes was {own}, and is now the job's {work.nodes}"
        sheet.note(line, f"{problem}; check `nodes`", edit=True)
    if work.tasks > 1:
        problem = f"srun started {launcher.name} {work.tasks} times on each node"
        sheet.note(line, f"{problem}, and now it starts once; check its workers", edit=True)
    words, gone = without_rendezvous(words, launcher)
    if gone:
        sheet.note(line, f"dunscaith connects the nodes itself, so these go: {', '.join(gone)}")
    return words, replace(work, tasks=1)


def _behind_another(
    words: list[str], launcher: Launcher, work: Work, job: Allocation, line: int, sheet: Sheet
) -> list[str]:
    """dunscaith adds no flag to a launcher that is not the command itself."""
    if launcher.name == "torchrun":
        is_cut_off = _CLEANS_ENVIRONMENT.intersection(words[: launcher.flags_at])
        return with_rendezvous(words, launcher, work.nodes) if is_cut_off else words
    if work.nodes == 1:
        return words
    if launcher.name == "deepspeed":
        remedy = "make `command` a list that starts with deepspeed, with each value written out"
        sheet.note(line, f"deepspeed finds no other node from here; {remedy}", edit=True)
        return words
    if not launcher.call.value("num_processes", "config_file"):
        words = [*words]
        words.insert(launcher.flags_at, f"--num_processes={work.nodes * (job.gpus or 1)}")
    return with_rendezvous(words, launcher, work.nodes)


def _plumbing(launch: Launch, work: Work, sheet: Sheet) -> list[str]:
    """Several tasks would write over each other, where srun had gathered their output."""
    kept = [each for each in launch.plumbing if work.is_alone or each.startswith("<")]
    for each in launch.plumbing:
        if each not in kept and each != "2>&1":
            said = f"{quoted(each)} is left out, since every task would write there"
            is_log = bool(_LOG.fullmatch(each))
            sheet.note(launch.statement.line, f"{said}; see `dunscaith logs`", edit=not is_log)
    return [] if kept == ["2>&1"] else kept


def _with_axis(word: str) -> str:
    """The sweep fills its axis in, with no shell."""
    text = f"${{{AXIS}}}"
    return word.replace(hole(text), text).replace(hole(text, "u"), text)


def _shell_text(words: list[str], plumbing: list[str]) -> str:
    is_piped = any(each.startswith("|") for each in plumbing)
    # The arguments after `submit FILE --` reach the program too.
    added = [] if _ARGUMENTS.intersection(words) else ['"$@"']
    parts = ["set -o pipefail;" if is_piped else "exec", *map(for_shell, words), *added, *plumbing]
    if len(text := " ".join(parts)) <= _LONGEST_LINE:
        return text
    return " ".join("\\\n  " * part.startswith("--") + part for part in parts) + "\n"
