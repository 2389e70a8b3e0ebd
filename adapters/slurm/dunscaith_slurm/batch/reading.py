"""Turns the #SBATCH lines of a script into the keys of a job file. No other line is read."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from itertools import pairwise

from dunscaith.spec.duration import format_duration
from dunscaith.spec.namespace import Key, Value
from dunscaith.spec.reading.mistakes import Mistake, MistakesError, excerpt
from dunscaith.spec.size import ALL, format_size, parse_size
from dunscaith.spec.sweep import MOST_MEMBERS
from dunscaith_slurm.batch.syntax import Option, Options, read_options
from dunscaith_slurm.options import DIRECTIVES, SINGLETON

# The sweep's axis has the variable's name, so that ${...} means the same with or without a shell.
AXIS = "SLURM_ARRAY_TASK_ID"
REQUEUE_BUDGET = 10

# These change only what sbatch itself prints, or when it returns.
_DROPPED = ("parsable", "quiet", "verbose", "wait")
_IN_CONTAINER = "dunscaith would start inside the container; give it to the script's srun instead"
_REFUSED = {
    **dict.fromkeys(("container", "container-image", "environment"), _IN_CONTAINER),
    **dict.fromkeys(("help", "usage", "version", "wrap"), "remove it"),
    "test-only": "remove it, and pass --dry-run",
    "hold": "remove it, and run `dunscaith hold`",
    "export-file": "remove it, and pass --env",
}
_NO_LIMIT = re.compile("(?i)unlimited|infinite|-1|[0:-]+")
# With one of these and no --nodes, Slurm works out the number of nodes.
_IMPLY_NODES = {"ntasks", "gpus", "nodelist", "nodefile"}


def read_keys(text: str) -> list[Key]:
    """Return the keys of the job file that asks for what the script does, less its command.

    Raise MistakesError for a line that sbatch would refuse, or that cannot be kept.
    """
    options = {name: each for name, each in read_options(text).items() if name not in _DROPPED}
    keys = [Key("", "nodes", 1), *_recovery(options)]
    pattern = "slurm-%A_%a.out" if "array" in options else "slurm-%j.out"
    options.setdefault("output", Option(0, "output", pattern))
    passed_on: dict[str, list[Value]] = {"directives": [], "sbatchArgs": []}
    for option in options.values():
        try:
            converted = list(_convert(option, options))
        except ValueError as error:
            mistake = Mistake(option.line, f"{excerpt(str(option))}: {error}")
            raise MistakesError(mistake) from None
        keys += [Key(*path.rpartition(".")[::2], value, option.line) for path, value in converted]
        if not converted or _is_still_needed(option, options):
            is_directive = option.name in DIRECTIVES or str(option) == SINGLETON
            passed_on["directives" if is_directive else "sbatchArgs"] += [str(option)]
    keys += [Key("slurm", name, items) for name, items in passed_on.items() if items]
    return _merged([*keys, Key("launch", "launcher", "batch")])


def _recovery(options: Options) -> Iterator[Key]:
    """Take --requeue and --no-requeue out, and yield the rule that Slurm follows by default."""
    given = [options.pop(name) for name in list(options) if name in ("requeue", "no-requeue")]
    if not given or given[-1].name == "requeue":
        causes = ["preempted", "node-lost", "requeued"]
        rule: Value = {"on": causes, "action": "requeue", "budget": REQUEUE_BUDGET}
        yield Key("", "recovery", {"rules": [rule]})


def _convert(option: Option, options: Options) -> Iterator[tuple[str, Value]]:
    """Yield the dotted path and the value of each key that stands for an option."""
    name, value = option.name, option.value or ""
    if name in _REFUSED:
        raise ValueError(_REFUSED[name])
    if name == "time" and _NO_LIMIT.fullmatch(value):
        return
    if name in _KEYS:
        yield _KEYS[name][0], _KEYS[name][1](value)
    if name == "exclusive" and option.value is None:
        yield "slurm.exclusive", True
    elif name == "chdir":
        yield "env", {"SLURM_SUBMIT_DIR": os.getcwd()}
    elif name == "array":
        yield from _array(value)
    elif name == "gres" and (gpus := re.fullmatch(r"gpu(?::(\D[^:,]*))?(?::([0-9]{1,9}))?", value)):
        yield from (("gpusPerNode", int(gpus[2] or 1)), ("slurm.gpuType", gpus[1]))


def _is_still_needed(option: Option, options: Options) -> bool:
    """Tell whether --nodes says more than the key `nodes`, which is only the least number."""
    is_open = "-" in (option.value or "") or not _IMPLY_NODES.isdisjoint(options)
    return option.name == "nodes" and is_open


def _merged(keys: list[Key]) -> list[Key]:
    """Keep the last value of each key, but join the mappings of `env`."""
    last: dict[tuple[str, str], Key] = {}
    for key in keys:
        value, earlier = key.value, last.get((key.namespace, key.name))
        if earlier and isinstance(earlier.value, Mapping) and isinstance(value, Mapping):
            value = {**earlier.value, **value}
        last[key.namespace, key.name] = Key(key.namespace, key.name, value, key.line)
    return list(last.values())


def _nodes(text: str) -> int:
    if not (found := re.fullmatch("([0-9]{1,9})(-[0-9]{1,9})?", text)):
        raise ValueError("write a number or a range, such as 2 or 2-4")
    return int(found[1])


def _time(text: str) -> str:
    if not (found := re.fullmatch(r"(?:([0-9]{1,5})-)?([0-9]{1,8}(?::[0-9]{1,8}){0,2})", text)):
        raise ValueError("write a time as sbatch takes it, such as 90, 1:30:00 or 2-12")
    parts = [int(part) for part in found[2].split(":")]
    hours, minutes, seconds, *_ = [*parts, 0, 0] if found[1] or len(parts) == 3 else [0, *parts, 0]
    return format_duration(timedelta(int(found[1] or 0), seconds, minutes=minutes, hours=hours))


def _memory(text: str) -> str:
    if found := re.fullmatch("(?i)([0-9]{1,12})(KB?)?", text):
        text = f"{-(-int(found[1]) // 1024) if found[2] else found[1]}M"
    return format_size(size) if (size := parse_size(text)) else ALL


def _nice(text: str) -> int:
    if not re.fullmatch("[-+]?[0-9]{1,10}|", text):
        raise ValueError("write a number")
    return int(text or 100)


_KEYS: Mapping[str, tuple[str, Callable[[str], Value]]] = {
    "job-name": ("name", str),
    "chdir": ("workDir", str),
    "nodes": ("nodes", _nodes),
    "time": ("timeLimit", _time),
    "clusters": ("slurm.cluster", str),
    **{
        name: (f"slurm.{name}", str)
        for name in ("partition", "account", "qos", "reservation", "constraint", "exclude")
    },
    "time-min": ("slurm.minTime", _time),
    "mem": ("slurm.memory", _memory),
    "nice": ("slurm.nice", _nice),
}


def _array(text: str) -> Iterator[tuple[str, Value]]:
    listed, _, most = text.partition("%")
    found: set[int] = set()
    for item in listed.strip("[]").split(","):
        parts = re.fullmatch("([0-9]{1,9})(?:-([0-9]{1,9})(?::([1-9][0-9]{0,8}))?)?", item)
        span = parts and range(int(parts[1]), int(parts[2] or parts[1]) + 1, int(parts[3] or 1))
        if not span or not re.fullmatch("[0-9]{0,9}", most):
            raise ValueError("write indices such as 0-15:4,20%2")
        found.update(span[: MOST_MEMBERS + 1])
        if len(found) > MOST_MEMBERS:
            raise ValueError(f"a sweep has at most {MOST_MEMBERS:,} members; split it")
    indices = sorted(found)
    yield "sweep.grid", {AXIS: indices}
    if int(most or 0):
        yield "sweep.maxRunning", int(most)
    steps = {after - before for before, after in pairwise(indices)}
    facts = {"COUNT": len(indices), "MIN": indices[0], "MAX": indices[-1]}
    facts["STEP"] = steps.pop() if ":" in listed and len(steps) == 1 else 1
    variables = {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in facts.items()}
    yield "env", {AXIS: f"${{{AXIS}}}", **variables}
