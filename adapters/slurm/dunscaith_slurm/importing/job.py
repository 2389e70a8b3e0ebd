"""Assembles a job file from a script's #SBATCH lines, its launch and the lines before that."""

import re
from collections.abc import Sequence
from functools import partial

from dunscaith.adapter import Shape
from dunscaith.spec.draft import Draft
from dunscaith.spec.reading.mistakes import Mistake, MistakesError
from dunscaith_slurm.importing.allocation import Allocation, read_allocation
from dunscaith_slurm.importing.builder import DraftBuilder, quoted
from dunscaith_slurm.importing.command import Work, read_work
from dunscaith_slurm.importing.expansion import Variables, assignments, mentions
from dunscaith_slurm.importing.keys import convert_options, pass_on
from dunscaith_slurm.importing.launch import Launch, find_launch
from dunscaith_slurm.importing.rendezvous import SUPPLIED
from dunscaith_slurm.importing.setup import check_values, note_trailing_statements, read_setup
from dunscaith_slurm.importing.shell import TOO_DEEP, Statement, statements
from dunscaith_slurm.importing.slurm_options import Option, Options, read_directives

# With one of these, srun takes a share of the allocation. dunscaith's tasks get all of it.
_SHARES = re.compile(
    r"cpus-per-.*|mem|mem-per-.*|gres|gpus|gpus-per-node|cpu-bind|exact|exclusive|overlap"
)
_ARGUMENTS = re.compile(r"\$\{?[@*]")
_ALWAYS_EXPORTED = re.compile(r"(SLURM|DISPATCH)\w*|HOME|USER|PWD|PATH|RANDOM|HOSTNAME")


def read_script(text: str) -> Draft:
    """Draft a job file from an sbatch script, without running it or reading the environment.

    Raise MistakesError for a script that cannot be read.
    """
    try:
        return _read(text)
    except RecursionError:
        raise MistakesError(Mistake(None, TOO_DEEP)) from None


def _read(text: str) -> Draft:
    draft = DraftBuilder()
    _check_text(text, draft)
    options = read_directives(text, draft)
    per_node = options.get("gpus-per-node")
    draft.slurm_variables |= {"SLURM_GPUS_PER_NODE": per_node.value or ""} if per_node else {}
    job = read_allocation(options, draft)
    convert_options(options, draft)
    known = _slurm_variables(job, draft)
    launch = find_launch(statements(text), partial(Variables, known, SUPPLIED))
    work = read_work(launch, job, bool(draft.section("sweep")), draft)
    if (work.nodes, work.tasks) != (job.nodes, job.tasks):
        draft.slurm_variables |= {name: value for name, value in known.items() if "TASK" in name}
    _set_shape(job, work, options, launch, draft)
    _set_setup_and_command(read_setup(launch, work, draft), launch, work, draft)
    note_trailing_statements(launch, draft)
    return draft.build()


def _check_text(text: str, draft: DraftBuilder) -> None:
    first = text.partition("\n")[0]
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise MistakesError(Mistake(line, "this is no sbatch script, since it has a NUL byte"))
    for number, each in enumerate(text.split("\n"), 1):
        if re.match("(#SBATCH)?[^#]*\N{NO-BREAK SPACE}", each):
            draft.note(number, "a no-break space parts no words; type a plain space", edit=True)
    if not (first.startswith("#!") or re.search("(?m)^#SBATCH", text)):
        problem = "this is no sbatch script; one starts with a line such as #!/bin/bash"
        raise MistakesError(Mistake(None, problem))
    if first.startswith("#!") and not re.search(r"\b(ba|da|z|k)?sh\b", first):
        remedy = "put its #SBATCH lines in a bash script that runs it, and import that"
        raise MistakesError(Mistake(1, f"only a bash or sh script can be read; {remedy}"))
    if re.match(r"#!.*(\b[zk]sh\b| -[a-z]*l| --login)", first):
        change = "setup runs in a plain bash, with your shell's variables"
        draft.note(1, f"in place of {quoted(first)}, {change}; source any profile that it needs")


def _slurm_variables(job: Allocation, draft: DraftBuilder) -> dict[str, str]:
    """Return the values that Slurm's variables would have had in the batch script."""
    counts = {"NTASKS": job.nodes * job.tasks, "NPROCS": job.nodes * job.tasks}
    counts |= {"NTASKS_PER_NODE": job.tasks, "CPUS_PER_TASK": job.cpus_per_task}
    counts |= {"NNODES": job.nodes, "JOB_NUM_NODES": job.nodes, "GPUS_ON_NODE": job.gpus}
    if name := draft.section("").get("name"):
        draft.slurm_variables["SLURM_JOB_NAME"] = str(name)
    return {
        f"SLURM_{key}": str(count) for key, count in counts.items() if count
    } | draft.slurm_variables


def _set_shape(
    job: Allocation, work: Work, options: Options, launch: Launch, draft: DraftBuilder
) -> None:
    draft.set("nodes", work.nodes)
    draft.set("gpusPerNode", job.gpus)
    draft.set("procsPerNode", work.tasks if work.tasks > 1 else work.procs_per_node)
    draft.set("slurm.gpuType", job.gpu_type)
    if job.cpus_per_task or (job.tasks > work.tasks and "cpus-per-gpu" not in options):
        draft.set("slurm.cpusPerNode", (job.cpus_per_task or 1) * job.tasks)
    shape = Shape(work.nodes, 0, job.gpus, work.tasks, work.tasks, worker_for_each_gpu=False)
    pass_on(options, "sbatchArgs", shape, draft)
    step = _step_options(launch.srun or {}, draft)
    if job.gpus_per_task and work.tasks == job.tasks > 1:
        # This is what shows each task only its own GPUs.
        step.setdefault(
            "gpus-per-task", Option(launch.statement.line, "gpus-per-task", str(job.gpus_per_task))
        )
    pass_on(step, "srunArgs", shape, draft)


def _step_options(options: Options, draft: DraftBuilder) -> Options:
    """Return the options of srun that may go into `srunArgs`, with a note on each of the others."""
    kept = {}
    for name, option in options.items():
        subject = f"srun's {quoted(option)} is left out"
        if name.startswith("\0"):
            subject = f"{quoted(name)} is taken for srun's options, and is left out"
            draft.note(option.line, f"{subject}; write them in `srunArgs`", edit=True)
        elif _SHARES.fullmatch(name):
            draft.note(option.line, f"{subject}: the tasks share all that the job has on a node")
        elif name == "wait":
            draft.note(option.line, f"{subject}: it would end the tasks that are still saving")
        elif re.search("container|^environment$", name):
            draft.note(option.line, f"{subject}: use `image` and `volumes`", edit=True)
        elif name == "export" and "=" in (option.value or ""):
            draft.note(option.line, f"{subject}: write its variables under `env`", edit=True)
        elif "\0" in str(option) and name not in ("jobid", "output", "error", "job-name"):
            draft.note(option.line, f"{subject}: give it to `srunArgs` with its value", edit=True)
        else:
            kept[name] = option
    return kept


def _set_setup_and_command(
    setup: Sequence[Statement], launch: Launch, work: Work, draft: DraftBuilder
) -> None:
    """Set the job's `setup` and `command`, and the variables that they need."""
    for statement in (each for each in setup if not each.function):
        check_values(statement.line, statement.text, work, draft)
    check_values(launch.statement.line, _ARGUMENTS.sub("", work.shell), work, draft)
    exports, prelude = _exports(setup, work.shell)
    lines = [*(each.text for each in setup), *exports]
    read = mentions("\n".join([*lines, work.shell]))
    draft.add_variables(
        {name: value for name, value in draft.slurm_variables.items() if name in read}
    )
    substitutes = {"SLURM_SUBMIT_DIR": "$PWD", "SLURM_ARRAY_JOB_ID": "$DISPATCH_SWEEP_ID"}
    lines[:0] = [f"export {name}={value}" for name, value in substitutes.items() if name in read]
    if "SLURM_SUBMIT_DIR" in read and "workDir" in draft.section(""):
        draft.note(None, "setup takes `workDir` for $SLURM_SUBMIT_DIR; write the path", edit=True)
    can_fail = [each for each in setup if not assignments(each) and not each.function]
    if can_fail and not any(re.match(r"set -\w*e", each.text) for each in can_fail):
        draft.note(can_fail[0].line, "setup ends at a line that fails; add `|| true` where one may")
    draft.set("launch.setup", "".join(f"{line}\n" for line in lines))
    own_name = ["bash"] if _ARGUMENTS.search(work.shell) else []
    draft.set("command", work.argv or ["bash", "-c", prelude + work.shell, *own_name])


def _exports(setup: Sequence[Statement], shell: str) -> tuple[list[str], str]:
    """Return the lines that export what the command's shell reads, and that shell's prelude."""
    functions = [each for each in setup if each.function]
    if not any(each.function in re.split(r"[\s;|&()]", shell) for each in functions):
        functions = []
    read = mentions("\n".join([shell, *(each.text for each in functions)])) - set(SUPPLIED)
    text = "\n".join(each.text for each in setup)
    arrays = read & set(re.findall(r"\b(\w+)(?:\+?=\(|\[[^]\n]{1,99}\]=)", text))
    arrays |= set(re.findall(r"\$\{[#!]?(\w+)\[", shell)) - set(re.findall(r"\b(\w+)=\(", shell))
    if not re.search(r"(?m)(^|\s)(source|\.|eval) ", text):
        read &= set(re.findall(r"\w+", text))
    read -= {
        found[1] for each in setup if each.text.startswith("export") for found in assignments(each)
    }
    scalars = sorted(name for name in read - arrays if not _ALWAYS_EXPORTED.fullmatch(name))
    lines = [f"export {' '.join(scalars)}"] if scalars else []
    lines += [f"export -f {each.function}" for each in functions]
    if not arrays:
        return lines, ""
    # An array cannot be exported.
    lines.append(f'export SETUP_ARRAYS="$(declare -p {" ".join(sorted(arrays))})"')
    return lines, 'eval "$SETUP_ARRAYS"; '
