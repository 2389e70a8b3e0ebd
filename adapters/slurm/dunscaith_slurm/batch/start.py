"""Works out the variables, files and commands that sbatch would have given a script."""

import os
import pwd
import re
from collections.abc import Mapping
from zlib import crc32

from dunscaith.adapter import ScriptJob, ScriptStart
from dunscaith_slurm.batch import directives
from dunscaith_slurm.batch.directives import FOR_PYTHON
from dunscaith_slurm.batch.syntax import SRUN
from dunscaith_slurm.stored import StoredOptions, read_options
from dunscaith_slurm.variables import MEMBER_COPIES, PREFIXES

# The submitter's variables that would change what sbatch, bash or dunscaith's Python does.
WITHHELD = (*PREFIXES, "PYTHON", "LD_", "LC_", "BASH", "SHELLOPTS", "POSIXLY_CORRECT", "DUNSCAITH_")
# What Slurm writes for %a outside an array.
NO_INDEX = "4294967294"
# An array's number lies above Slurm's largest job id, so that it names no real job.
LOWEST_ARRAY_ID, ARRAY_IDS = 100_000_000, 2_000_000_000
# The commands to which a program may give its array's task, as Lightning does to be requeued.
TAKE_IDS = ("scontrol", "scancel", "squeue", "sacct", "sstat")
# A variable with which srun copies its command, or runs it in a container.
ELSEWHERE = r"SLURM_BCAST|S(LURM|RUN)_CONTAINER|_?SLURM_SPANK_.*(pyxis|container).*|PYXIS_.*"
# In a pack these describe the pack, so a script takes them from its step. It has the second kind
# only if it has asked for them.
OF_STEP = (
    *("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK"),
    *("SLURM_CPUS_ON_NODE", "SLURM_GPUS_ON_NODE", "SLURM_MEM_PER_NODE", "SLURM_TASKS_PER_NODE"),
)
ASKED_FOR = {
    "SLURM_CPUS_PER_TASK": ("cpus-per-task",),
    **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), ("ntasks", "ntasks-per-node")),
    "SLURM_NTASKS_PER_NODE": ("ntasks-per-node",),
}
# The options of an srun that a packed script may run in place, since its step already has all that
# they could ask for.
IN_PLACE = (
    r"(( |^)(-[nN] ?1|--(nodes|ntasks|ntasks-per-node)[= ]1|-[uKQv]+|--export=ALL|--"
    r"|--(unbuffered|exact|exclusive|overlap|quiet|verbose|kill-on-bad-exit(=.)?)"
    r"|(-[cGJW] ?|--(cpus-per-task|cpu[-_]bind|gres|gpus[\w-]*|mem[\w-]*|job-name|wait)[= ])\S+))*"
)
ONE_TASK = {
    **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0"),
    **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"), "1"),
}
_PATTERN = re.compile("%([0-9]{0,9})(.)")


def for_sbatch(inherited: Mapping[str, str]) -> dict[str, str]:
    """Return the submitter's variables that go through sbatch, and so through the site's prolog."""
    return {name: value for name, value in inherited.items() if not name.startswith(WITHHELD)}


def array_id(sweep: str) -> int:
    return LOWEST_ARRAY_ID + crc32(sweep.encode()) % ARRAY_IDS


def script_start(job: ScriptJob) -> ScriptStart:
    settings = read_options(job.options)
    options, variables = directives.by_name(settings), _variables(job, settings)
    job_id, index = variables["SLURM_JOB_ID"], variables.get("SLURM_ARRAY_TASK_ID")
    array, rewrites = job_id, dict[str, dict[str, dict[str, str]]]()
    if index and job.sweep:
        variables["SLURM_ARRAY_JOB_ID"] = array = str(array_id(job.sweep))
        rewrites = {each: {"arguments": {rf"\b{array}_{index}\b": job_id}} for each in TAKE_IDS}
    if job.path:  # a script finds its own directory by `scontrol show job`
        own = rf"(?s)(JobId={job_id} .*?\sCommand=)[^\n]*?/job\.sbatch"
        replacement = r"\1" + job.path.replace("\\", r"\\")
        rewrites.setdefault("scontrol", {})["output"] = {own: replacement}
    fields = {
        "j": job_id,
        "J": job_id,
        "A": array,
        "a": index or NO_INDEX,
        "n": "0",
        "t": "0",
        "r": variables.get("SLURM_RESTART_COUNT", "0"),
        "s": "batch",
        "%": "%",
        "N": variables["SLURMD_NODENAME"],
        "x": variables["SLURM_JOB_NAME"],
        "u": variables.get("SLURM_JOB_USER") or pwd.getpwuid(os.getuid()).pw_name,
    }
    asked = [name for name, keys in ASKED_FOR.items() if options.keys() & {*keys}]
    asked += ["SLURM_CPUS_PER_TASK"] if settings.cpus_per_node else []
    streams = options.keys() & {"input", "output", "error"}
    return ScriptStart(
        variables=variables,
        files={name: _fill(options[name], fields) for name in streams},
        appends=variables.get("SLURM_OPEN_MODE") == "a",
        from_step={name: name for name in (*OF_STEP, *asked)} | MEMBER_COPIES
        if job.is_packed
        else {},
        steps={
            **({"inPlace": IN_PLACE, "oneTask": {**ONE_TASK}} if job.is_packed else {}),
            "program": "srun",
            "submitter": "sbatch",
            "options": {**SRUN.spellings()},
            "elsewhere": ELSEWHERE,
            "otherJob": rf"--jobi?d?[ =](?!{job_id}( |$))",
            "job": ["SLURM_JOB_ID", job_id],
            "daemon": rf"slurmstepd: \[{job_id}\.[0-9]",
        },
        rewrites=rewrites,
    )


def _variables(job: ScriptJob, settings: StoredOptions) -> dict[str, str]:
    """Return those of dunscaith's own batch script, with what was kept from sbatch put back."""
    options, names = directives.by_name(settings), directives.exported(settings)
    inherited = {k: v for k, v in job.inherited.items() if names is None or k in names}
    # What the site has changed stays as it is.
    own = {name for name, value in job.connection.items() if job.environ.get(name) == value}
    variables = {k: v for k, v in job.environ.items() if k not in own or k not in FOR_PYTHON}
    variables.pop("LC_CTYPE", None)  # Python may have set it
    for name, value in inherited.items():
        if name in own or (name.startswith(WITHHELD) and name not in variables):
            variables[name] = value
    pairs = (each.partition("=") for each in directives.export_items(settings))
    variables |= {name: value.strip("'\"") for name, equals, value in pairs if equals}
    if job.is_packed:
        variables = {k: v for k, v in variables.items() if k not in (*OF_STEP, *ASKED_FOR)}
        variables |= dict.fromkeys(
            ("SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURMD_NODENAME"), job.node
        )
        variables |= dict.fromkeys(("SLURM_JOB_NUM_NODES", "SLURM_NNODES"), "1")
    variables |= job.given
    restarts = variables.get("SLURM_RESTART_COUNT", "0")
    optional = {
        "SLURM_EXPORT_ENV": options.get("export"),
        "SLURM_OPEN_MODE": options.get("open-mode", "")[:1].lower(),
        "SLURM_RESTART_COUNT": restarts if restarts != "0" else None,
    }
    kept = {name: value for name, value in variables.items() if name not in optional}
    return kept | {name: value for name, value in optional.items() if value}


def _fill(pattern: str, fields: Mapping[str, str]) -> str:
    """Expand a file name pattern, in which any backslash turns all replacements off."""
    if pattern.lower() == "none":
        return os.devnull
    if "\\" in pattern:
        return pattern.replace("\\", "")

    def replacement(found: re.Match[str]) -> str:
        value = fields.get(found[2], found[0])
        return value.zfill(min(int(found[1] or 0), 10)) if found[2] in "jJAantr" else value

    return _PATTERN.sub(replacement, pattern)
