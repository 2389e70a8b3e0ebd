"""Converts sbatch's remaining options to job file keys, or else passes them on to Slurm."""

import posixpath
import re
from collections.abc import Callable, Mapping
from datetime import timedelta
from signal import Signals

from pydantic import ValidationError

from dunscaith.adapter import Shape
from dunscaith.errors import BadInputError
from dunscaith.spec.draft import Value
from dunscaith.spec.duration import format_duration
from dunscaith.spec.size import ALL, format_size, parse_size
from dunscaith.spec.sweep import MOST_MEMBERS, SweepLimits
from dunscaith_slurm.arguments import fit
from dunscaith_slurm.importing.builder import DraftBuilder, quoted
from dunscaith_slurm.importing.slurm_options import SBATCH, Option, Options
from dunscaith_slurm.options import SlurmOptions
from dunscaith_slurm.stored import read_options

# The sweep's axis has the variable's name, so that ${...} means the same with or without a shell.
AXIS = "SLURM_ARRAY_TASK_ID"
REQUEUE_BUDGET = 10

# These change nothing that the job computes.
_HARMLESS = (
    *("open-mode", "parsable", "quiet", "verbose", "no-requeue", "label", "unbuffered", "wait"),
    *("jobid", "kill-on-bad-exit", "job-name", "output", "error", "distribution", "export"),
    *("get-user-env", "no-kill", "pty"),
)


def _time(text: str) -> str:
    found = re.fullmatch(r"(?:([0-9]{1,5})-)?([0-9]{1,8}(?::[0-9]{1,8}){0,2})", text)
    if text.upper() in ("UNLIMITED", "INFINITE", "-1") or (found and not text.strip("0:-")):
        raise ValueError("with no limit of its own, a job gets the partition's default; write one")
    if not found:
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


def _one_or_more(text: str) -> Value:
    return text.split(",") if "," in text else text


_KEYS: Mapping[str, tuple[str, Callable[[str], Value]]] = {
    "job-name": ("name", str),
    "chdir": ("workDir", lambda path: "" if path in (".", "./") else path),
    "time": ("timeLimit", _time),
    "clusters": ("slurm.cluster", str),
    "partition": ("slurm.partition", _one_or_more),
    **{name: (f"slurm.{name}", str) for name in ("account", "qos", "reservation", "constraint")},
    "time-min": ("slurm.minTime", _time),
    "mem": ("slurm.memory", _memory),
    "exclude": ("slurm.exclude", str),
    "nice": ("slurm.nice", _nice),
}


def convert_options(options: Options, draft: DraftBuilder) -> None:
    """Move each option that has a key in the job file from `options` to the draft."""
    if "exclusive" in options and options["exclusive"].value is None:
        draft.set("slurm.exclusive", bool(options.pop("exclusive")))
    _requeue(options, draft)
    several = {"signal": _signal, "export": _export, "array": _array}
    for name in filter(options.__contains__, [*_KEYS, *several]):
        option = options.pop(name)
        try:
            if name in _KEYS:
                draft.set(_KEYS[name][0], _KEYS[name][1](option.value or ""))
            else:
                several[name](option, draft)
        except ValueError as error:
            draft.note(option.line, f"{quoted(option)} is left out: {error}", edit=True)
    _logs(options, draft)


def pass_on(options: Options, key: str, shape: Shape, draft: DraftBuilder) -> None:
    """Put under `key`, which is sbatchArgs or srunArgs, the options that `submit` accepts there."""
    section = draft.section("slurm")
    beside = {name: section[name] for name in section.keys() & {"memory", "cpusPerNode", "gpuType"}}
    kept = []
    for option in options.values():
        subject, is_harmless = quoted(option), option.name in _HARMLESS
        if refusal := _refusal({**beside, key: [str(option)]}, shape):
            reason = "dunscaith sees to that itself" if is_harmless else refusal
            draft.note(option.line, f"{subject} is left out: {reason}", edit=not is_harmless)
            continue
        kept.append(str(option))
        if key == "sbatchArgs" and not SBATCH.knows(option.name):
            problem = "is no option of sbatch's, or is short for several"
            draft.note(
                option.line, f"{subject} {problem}; keep it only if your site adds it", edit=True
            )
        elif option.name == "mail-type":
            draft.note(
                option.line, "Slurm mails for each attempt's job; `notify` tells of the whole"
            )
    draft.set(f"slurm.{key}", kept)


def _refusal(section: Mapping[str, Value], shape: Shape) -> str | None:
    """Return why `submit` would refuse this `slurm` extension, or None if it would not."""
    try:
        given = SlurmOptions.model_validate(section).model_dump(mode="json", exclude_defaults=True)
        # For the check against the other options, any size can stand for `memory: all`.
        fit(read_options(given | {"memory": "1M"} if "memory" in given else given), shape)
    except ValidationError as error:
        return (
            error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("remove it, since ")
        )
    except BadInputError as error:
        return str(error)
    return None


def _requeue(options: Options, draft: DraftBuilder) -> None:
    given = [options.pop(name) for name in list(options) if name in ("requeue", "no-requeue")]
    if given and (last := max(reversed(given), key=lambda each: each.line)).name == "requeue":
        causes = ["preempted", "node-lost", "requeued"]
        rule: Value = {"on": causes, "action": "requeue", "budget": REQUEUE_BUDGET}
        draft.set("recovery", {"rules": [rule]})
        draft.note(last.line, f"`--requeue` becomes a rule with a budget of {REQUEUE_BUDGET} times")


def _signal(option: Option, draft: DraftBuilder) -> None:
    text = (option.value or "").upper()
    found = re.fullmatch(r"(?:([RB]{1,2}):)?(?:SIG)?(\w{1,9})(?:@([0-9]{1,5}))?", text)
    names = {str(each.value): each.name for each in Signals}
    name = found and names.get(found[2], f"SIG{found[2]}")
    if not found or name not in names.values():
        raise ValueError("write a signal and its seconds, such as USR1@120")
    draft.set("resilience.stopSignal", name)
    draft.set("resilience.grace", format_duration(timedelta(seconds=int(found[3] or 60) or 1)))
    if "B" in (found[1] or ""):
        draft.note(option.line, f"{name} goes to the workers, not to a shell; have them save on it")
    if "R" in (found[1] or ""):
        draft.note(
            option.line, "the R: of --signal is left out, so the job overlaps no reservation"
        )


def _export(option: Option, draft: DraftBuilder) -> None:
    items = re.findall(r"""(?:'[^']*'|"[^"]*"|[^,])+""", option.value or "")
    pairs = (item.partition("=") for item in items)
    env = {name: value.strip("'\"") for name, equals, value in pairs if equals}
    draft.add_variables(env)
    if "ALL" not in map(str.upper, items):
        change = "the job gets all of your shell's variables; submit it from a clean shell"
        draft.note(option.line, f"despite {quoted(str(option).split(',')[0])}, {change}")


def _array(option: Option, draft: DraftBuilder) -> None:
    listed, _, most = (option.value or "").partition("%")
    indices: dict[int, None] = {}
    for item in listed.strip("[]").split(","):
        found = re.fullmatch("([0-9]{1,9})(?:-([0-9]{1,9})(?::([1-9][0-9]{0,8}))?)?", item)
        span = found and range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1))
        if not span or not re.fullmatch("[0-9]{0,9}", most):
            raise ValueError("write indices such as 0-15:4,20%2")
        indices |= dict.fromkeys(span[: MOST_MEMBERS + 1])
        if len(indices) > MOST_MEMBERS:
            raise ValueError(f"a sweep has at most {MOST_MEMBERS:,} members; split it")
    draft.set("sweep.grid", {AXIS: list(indices)})
    draft.set("sweep.maxRunning", int(most or 0))
    counts = {"COUNT": len(indices), "MIN": min(indices), "MAX": max(indices)}
    draft.add_variables({AXIS: f"${{{AXIS}}}"})
    draft.slurm_variables |= {
        f"SLURM_ARRAY_TASK_{name}": str(count) for name, count in counts.items()
    }
    if not most and len(indices) > (default := SweepLimits().max_running):
        draft.note(
            option.line, f"the array becomes a sweep, which runs {default} members at a time"
        )


def _logs(options: Options, draft: DraftBuilder) -> None:
    given = [options.pop(name) for name in ("output", "error") if name in options]
    top = draft.section("")
    files = [each for each in given if each.value and not each.value.startswith("/dev/")]
    place = "`dunscaith logs` shows the output"
    if files:
        path = (files[0].value or "").replace("%x", str(top.get("name", "%x")))
        directory = posixpath.dirname(path.partition("%")[0])
        directory = posixpath.normpath(posixpath.join(str(top.get("workDir", "")), directory))
        draft.set("launch.logDir", directory)
        place = f"the output and errors go to files under {directory}/NAME-ID/"
    for option in given:
        draft.note(option.line, f"in place of {quoted(option)}, {place}")
