"""Puts a job file together from a script's directives, its launch and the lines before that."""

import re
from collections.abc import Sequence
from functools import partial

from dunscaith.adapter import Shape
from dunscaith.spec.draft import Draft
from dunscaith.spec.reading.mistakes import Mistake, MistakesError
from dunscaith_slurm.importing.allocation import Allocation, read_allocation
from dunscaith_slurm.importing.command import Work, read_work
from dunscaith_slurm.importing.expansion import Variables, assignments, mentions
from dunscaith_slurm.importing.flags import Option, Options, read_directives
from dunscaith_slurm.importing.keys import carry_over, pass_on
from dunscaith_slurm.importing.launch import Launch, find_launch
from dunscaith_slurm.importing.rendezvous import SUPPLIED
from dunscaith_slurm.importing.setup import check_values, name_the_rest, read_setup
from dunscaith_slurm.importing.sheet import Sheet, quoted
from dunscaith_slurm.importing.shell import TOO_DEEP, Statement, statements

# With one of these, srun takes a share of the allocation. dunscaith's tasks get all of it.
_SHARES = re.compile(
    r"cpus-per-.*|mem|mem-per-.*|gres|gpus|gpus-per-node|cpu-bind|exact|exclusive|overlap"
)
_ARGUMENTS = re.compile(r"\$\{?[@*]")
_ALWAYS_EXPORTED = re.compile(r"(SLURM|DISPATCH)\w*|HOME|USER|PWD|PATH|RANDOM|HOSTNAME")


def read_script(text: str) -> Draft:
    """Runs nothing, and reads no variable. Raises MistakesError."""
    try:
        return _read(text)
    except RecursionError:
        raise MistakesError(Mistake(None, TOO_DEEP)) from None


def _read(text: str) -> Draft:
    sheet = Sheet()
    _check_text(text, sheet)
    options = read_directives(text, sheet)
    per_node = options.get("gpus-per-node")
    sheet.facts |= {"SLURM_GPUS_PER_NODE": per_node.value or ""} if per_node else {}
    job = read_allocation(options, sheet)
    carry_over(options, sheet)
    known = _known(job, sheet)
    launch = find_launch(statements(text), partial(Variables, known, SUPPLIED))
    work = read_work(launch, job, bool(sheet.section("sweep")), sheet)
    if (work.nodes, work.tasks) != (job.nodes, job.tasks):
        sheet.facts |= {name: value for name, value in known.items() if "TASK" in name}
    _set_shape(job, work, options, launch, sheet)
    _set_lines(read_setup(launch, work, sheet), launch, work, sheet)
    name_the_rest(launch, sheet)
    return sheet.draft


def _check_text(text: str, sheet: Sheet) -> None:
    first = text.partition("\n")[0]
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise MistakesError(Mistake(line, "this is no sbatch script, since it has a NUL byte"))
    for number, each in enumerate(text.split("\n"), 1):
        if re.match("(#SBATCH)?[^#]*\N{NO-BREAK SPACE}", each):
            sheet.note(number, "a no-break space parts no words; type a plain space", edit=True)
    if not (first.startswith("#!") or re.search("(?m)^#SBATCH", text)):
        problem = "this is no sbatch script; one starts with a line such as #!/bin/bash"
        raise MistakesError(Mistake(None, problem))
    if first.startswith("#!") and not re.search(r"\b(ba|da|z|k)?sh\b", first):
        remedy = "put its #SBATCH lines in a bash script that runs it, and import that"
        raise MistakesError(Mistake(1, f"only a bash or sh script can be read; {remedy}"))
    if re.match(r"#!.*(\b[zk]sh\b| -[a-z]*l| --login)", first):
        change = "setup runs in a plain bash, with your shell's variables"
        sheet.note(1, f"in place of {quoted(first)}, {change}; source any profile that it needs")


def _known(job: Allocation, sheet: Sheet) -> dict[str, str]:
    """What the batch shell would have found in Slurm's variables."""
    counts = {"NTASKS": job.nodes * job.tasks, "NPROCS": job.nodes * job.tasks}
    counts |= {"NTASKS_PER_NODE": job.tasks, "CPUS_PER_TASK": job.cpus_per_task}
    counts |= {"NNODES": job.nodes, "JOB_NUM_NODES": job.nodes, "GPUS_ON_NODE": job.gpus}
    if name := sheet.section("").get("name"):
        sheet.facts["SLURM_JOB_NAME"] = str(name)
    return {f"SLURM_{key}": str(count) for key, count in counts.items() if count} | sheet.facts


def _set_shape(job: Allocation, work: Work, options: Options, launch: Launch, sheet: Sheet) -> None:
    sheet.set("nodes", work.nodes)
    sheet.set("gpusPerNode", job.gpus)
    sheet.set("procsPerNode", work.tasks if work.tasks > 1 else work.procs_per_node)
    sheet.set("slurm.gpuType", job.gpu_type)
    if job.cpus_per_task or (job.tasks > work.tasks and "cpus-per-gpu" not in options):
        sheet.set("slurm.cpusPerNode", (job.cpus_per_task or 1) * job.tasks)
    shape = Shape(work.nodes, 0, job.gpus, work.tasks, work.tasks, worker_for_each_gpu=False)
    pass_on(options, "sbatchArgs", shape, sheet)
    step = _step_options(launch.srun or {}, sheet)
    if job.gpus_per_task and work.tasks == job.tasks > 1:
        # This is what shows each task only its own GPUs.
        step.setdefault(
            "gpus-per-task", Option(launch.statement.line, "gpus-per-task", str(job.gpus_per_task))
        )
    pass_on(step, "srunArgs", shape, sheet)


def _step_options(options: Options, sheet: Sheet) -> Options:
    kept = {}
    for name, option in options.items():
        said = f"srun's {quoted(option)} is left out"
        if name.startswith("\0"):
            said = f"{quoted(name)} is taken for srun's options, and is left out"
            sheet.note(option.line, f"{said}; write them in `srunArgs`", edit=True)
        elif _SHARES.fullmatch(name):
            sheet.note(option.line, f"{said}: the tasks share all that the job has on a node")
        elif name == "wait":
            sheet.note(option.line, f"{said}: it would end the tasks that are still saving")
        elif re.search("container|^environment$", name):
            sheet.note(option.line, f"{said}: use `image` and `volumes`", edit=True)
        elif name == "export" and "=" in (option.value or ""):
            sheet.note(option.line, f"{said}: write its variables under `env`", edit=True)
        elif "\0" in str(option) and name not in ("jobid", "output", "error", "job-name"):
            sheet.note(option.line, f"{said}: give it to `srunArgs` with its value", edit=True)
        else:
            kept[name] = option
    return kept


def _set_lines(setup: Sequence[Statement], launch: Launch, work: Work, sheet: Sheet) -> None:
    for statement in (each for each in setup if not each.function):
        check_values(statement.line, statement.text, work, sheet)
    check_values(launch.statement.line, _ARGUMENTS.sub("", work.shell), work, sheet)
    exports, start = _exports(setup, work.shell)
    lines = [*(each.text for each in setup), *exports]
    read = mentions("\n".join([*lines, work.shell]))
    sheet.add_variables({name: value for name, value in sheet.facts.items() if name in read})
    stand_ins = {"SLURM_SUBMIT_DIR": "$PWD", "SLURM_ARRAY_JOB_ID": "$DISPATCH_SWEEP_ID"}
    lines[:0] = [f"export {name}={value}" for name, value in stand_ins.items() if name in read]
    if "SLURM_SUBMIT_DIR" in read and "workDir" in sheet.section(""):
        sheet.note(None, "setup takes `workDir` for $SLURM_SUBMIT_DIR; write the path", edit=True)
    can_fail = [each for each in setup if not assignments(each) and not each.function]
    if can_fail and not any(re.match(r"set -\w*e", each.text) for each in can_fail):
        sheet.note(can_fail[0].line, "setup ends at a line that fails; add `|| true` where one may")
    sheet.set("launch.setup", "".join(f"{line}\n" for line in lines))
    own_name = ["bash"] * bool(_ARGUMENTS.search(work.shell))
    sheet.set("command", work.words or ["bash", "-c", start + work.shell, *own_name])


def _exports(setup: Sequence[Statement], shell: str) -> tuple[list[str], str]:
    """The lines that hand the script's variables to the command's shell, and that shell's first."""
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
    lines = [f"export {' '.join(scalars)}"] * bool(scalars)
    lines += [f"export -f {each.function}" for each in functions]
    # An array cannot be exported.
    lines += [f'export SETUP_ARRAYS="$(declare -p {" ".join(sorted(arrays))})"'] * bool(arrays)
    return lines, 'eval "$SETUP_ARRAYS"; ' * bool(arrays)
