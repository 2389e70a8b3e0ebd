"""Works out the variables, files and commands that sbatch would have given a script."""

import os
import pwd
import re
from collections.abc import Mapping
from zlib import crc32

from dunscaith.adapter import ScriptStart
from dunscaith_slurm.batch import directives
from dunscaith_slurm.batch.syntax import SRUN
from dunscaith_slurm.stored import StoredOptions

# What Slurm writes for %a outside an array.
NO_INDEX = "4294967294"
# An array's number lies above Slurm's largest job id, so that it names no real job.
LOWEST_ARRAY_ID, ARRAY_IDS = 100_000_000, 2_000_000_000
# The commands to which a program may give its array's task, as Lightning does to be requeued.
TAKE_JOB_IDS = ("scontrol", "scancel", "squeue", "sacct", "sstat")
# A variable with which srun copies its command, or runs it in a container.
ELSEWHERE = r"SLURM_BCAST|S(LURM|RUN)_CONTAINER|_?SLURM_SPANK_.*(pyxis|container).*|PYXIS_.*"
_PATTERN = re.compile("%([0-9]{0,9})(.)")


def script_start(settings: StoredOptions, environ: Mapping[str, str], sweep: str) -> ScriptStart:
    """`environ` has the variables of dunscaith's own batch script, and over them the job's."""
    given = directives.by_name(settings)
    pairs = (each.partition("=") for each in directives.export_items(settings))
    variables: dict[str, str | None] = {k: v.strip("'\"") for k, equals, v in pairs if equals}
    variables["SLURM_EXPORT_ENV"] = given.get("export")
    variables["SLURM_OPEN_MODE"] = given.get("open-mode", "")[:1].lower() or None
    if environ.get("SLURM_RESTART_COUNT") == "0":
        variables["SLURM_RESTART_COUNT"] = None
    job_id, index, renamed = environ["SLURM_JOB_ID"], environ.get("SLURM_ARRAY_TASK_ID"), {}
    array_id = job_id
    if index and sweep:
        array_id = str(LOWEST_ARRAY_ID + crc32(sweep.encode()) % ARRAY_IDS)
        variables["SLURM_ARRAY_JOB_ID"] = array_id
        renamed = dict.fromkeys(TAKE_JOB_IDS, (f"{array_id}_{index}", job_id))
    fields = {
        **{"j": job_id, "J": job_id, "A": array_id, "a": index or NO_INDEX, "n": "0", "t": "0"},
        **{"r": environ.get("SLURM_RESTART_COUNT", "0"), "s": "batch", "%": "%"},
        **{"N": environ["SLURMD_NODENAME"], "x": environ["SLURM_JOB_NAME"]},
        "u": environ.get("SLURM_JOB_USER") or pwd.getpwuid(os.getuid()).pw_name,
    }
    files = {name: _fill(given[name], fields) for name in given.keys() & {"input", "output", "error"}}
    return ScriptStart(
        variables=variables,
        files=files,
        appends=variables["SLURM_OPEN_MODE"] == "a",
        step_program="srun",
        step_options=SRUN.spellings(),
        step_name_option="--job-name",
        steps_run_elsewhere=ELSEWHERE,
        step_daemon=rf"slurmstepd: \[{job_id}\.[0-9]",
        renamed=renamed,
    )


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
