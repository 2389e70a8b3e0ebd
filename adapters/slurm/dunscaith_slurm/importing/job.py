"""Assembles the job file of a plain script from its #SBATCH lines, its setup and its launcher."""

import os
import re
from collections.abc import Sequence

from dunscaith.spec.draft import Draft
from dunscaith.spec.launchers import accelerate, deepspeed, torchrun
from dunscaith.spec.launchers.parser import Call, parse
from dunscaith.spec.namespace import Key, Value
from dunscaith.spec.reading.mistakes import Mistake
from dunscaith_slurm.batch.reading import read_keys
from dunscaith_slurm.batch.syntax import Option, Options, read_options
from dunscaith_slurm.gres import gpus_in
from dunscaith_slurm.importing.lines import FIRST_NODE, Lines, not_plain, read_lines
from dunscaith_slurm.options import DIRECTIVES, SINGLETON

_BASH = re.compile(r"#! ?(/usr)?/bin/(env )?bash[ \t]*")
# srun with only the options that change nothing for a launcher.
_SRUN_OPTIONS = ("-u", "--unbuffered", "-K", "-K1", "--kill-on-bad-exit", "--kill-on-bad-exit=1")
_RENDEZVOUS = ("nnodes", "rdzv_backend", "rdzv_endpoint", "rdzv_id")
_ACCELERATE_MODES = ("multi_gpu", "use_deepspeed", "use_fsdp")


def translate(text: str) -> Draft:
    """Return the job file of a plain script. Raise MistakesError with the reason for any other."""
    if not _BASH.fullmatch(text.partition("\n")[0]):
        raise not_plain(1, "only a script for plain bash is translated")
    keys = {(key.namespace, key.name): key.value for key in read_keys(text)}
    options, nodes = read_options(text), int(str(keys["", "nodes"]))
    for left_out in (("slurm", "directives"), ("launch", "launcher")):
        del keys[left_out]
    for name, option in options.items():
        if name in ("array", *DIRECTIVES) or str(option) == SINGLETON:
            keys |= _keys_for(option, nodes, keys)
    lines = read_lines(text, _known_variables(options, nodes))
    if "chdir" in options and any("SLURM_SUBMIT_DIR" in each for each in lines.setup):
        raise not_plain(options["chdir"].line, "a job file is submitted from its workDir")
    keys.pop(("", "env"), None)
    keys["", "command"] = _command(lines, nodes, has_gpus=("", "gpusPerNode") in keys)
    keys["launch", "setup"] = "".join(f"{each}\n" for each in lines.setup) or None
    notes = [Mistake(None, "each rank's output goes to `dunscaith logs`, and not to Slurm's file")]
    if lines.setup:
        notes.append(Mistake(None, "setup stops at a line that fails; add `|| true` where one may"))
    given = (Key(*place, value) for place, value in keys.items() if value is not None)
    return Draft(tuple(given), tuple(notes))


def _keys_for(
    option: Option, nodes: int, keys: dict[tuple[str, str], Value]
) -> dict[tuple[str, str], Value]:
    """Return the keys for an option that only a batch job can pass on as it is."""
    name, value = option.name, option.value or ""
    gpus = gpus_in(name, value) if name in ("gres", "gpus-per-node", "gpus-per-task") else []
    is_implied = {"nodes": str(nodes), "ntasks": str(nodes), "ntasks-per-node": "1"}.get(name)
    if value == is_implied or name == "open-mode" or (name == "time" and ("", "timeLimit") in keys):
        return {}
    if name in ("output", "error"):
        directory = os.path.dirname(value)
        is_fixed = directory not in ("", "/dev") and "%" not in directory
        return {("launch", "logDir"): directory} if is_fixed else {}
    if name == "cpus-per-task" and re.fullmatch("[0-9]{1,6}", value):
        return {("slurm", "cpusPerNode"): int(value)}
    if len(gpus) == 1 and "," not in value and keys.get(("", "gpusPerNode")) in (None, gpus[0][1]):
        return {("", "gpusPerNode"): gpus[0][1], ("slurm", "gpuType"): gpus[0][0]}
    raise not_plain(option.line, f"no key means the same as --{name}")


def _known_variables(options: Options, nodes: int) -> dict[str, str]:
    known = dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), str(nodes))
    for name in options.keys() & {"cpus-per-task", "gpus-per-node", "job-name"}:
        known[f"SLURM_{name.upper().replace('-', '_')}"] = options[name].value or ""
    return known


def _command(lines: Lines, nodes: int, has_gpus: bool) -> list[str]:
    """Return the launcher's command, if dunscaith would start the same workers from it."""
    argv, has_srun = lines.argv, lines.argv[0] == "srun"
    while has_srun and len(argv) > 1 and argv[0] in ("srun", *_SRUN_OPTIONS):
        argv = argv[1:]
    calls = (parse(each.GRAMMAR, argv) for each in (torchrun, accelerate, deepspeed))
    if not (call := next(filter(None, calls), None)):
        raise not_plain(lines.line, "the last command is no torchrun, accelerate or deepspeed")
    if not _counts_its_workers(call, has_gpus):
        raise not_plain(lines.line, "the launcher does not say how many workers it starts")
    if nodes > 1 and not (has_srun and _meets_at_first_node(call, nodes)):
        raise not_plain(lines.line, "only `srun torchrun`, with c10d at the first node, is known")
    removed = {at for flag in call.flags if flag.name in _RENDEZVOUS for at in flag.span}
    is_replaced = nodes > 1 or _meets_at_first_node(call, nodes)
    kept = [each for at, each in enumerate(argv) if not (is_replaced and at in removed)]
    if _has_unknown(kept):
        raise not_plain(lines.line, "an argument is only known when the job runs")
    return kept


def _counts_its_workers(call: Call, has_gpus: bool) -> bool:
    match call.grammar.launcher:
        case "torchrun":
            return call.has("nproc_per_node")
        case "accelerate":
            return call.has("num_processes") and call.has(*_ACCELERATE_MODES)
        case _:
            return has_gpus and not call.has("hostfile")


def _meets_at_first_node(call: Call, nodes: int) -> bool:
    host = call.value("rdzv_endpoint").partition(":")[0]
    is_c10d = call.grammar.launcher == "torchrun" and call.value("rdzv_backend") == "c10d"
    is_tuned = call.has("rdzv_conf", "local_addr", "max_restarts")
    return is_c10d and host == FIRST_NODE and call.value("nnodes") == str(nodes) and not is_tuned


def _has_unknown(argv: Sequence[str]) -> bool:
    return any("\0" in each for each in argv)
