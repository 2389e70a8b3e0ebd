"""Builds sbatch's options and the batch script for a request."""

import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import timedelta
from math import ceil
from pathlib import Path

from dunscaith.adapter import SENTINELS_STEP, Handle, Pack, Request, Size
from dunscaith.spec.size import format_size
from dunscaith_slurm import sentinels
from dunscaith_slurm.batch import directives
from dunscaith_slurm.logs import SEPARATOR
from dunscaith_slurm.step_shape import as_step
from dunscaith_slurm.stored import StoredOptions, read_options

FOLLOW_UP_MINUTES = 10
# A follow-up that still fails after this many seconds goes back in the queue, for about a day.
# Its last try can take five minutes more. If an outage holds it up until its limit, it goes then.
FOLLOW_UP_RETRY_TIMEOUT = 120
MOST_FOLLOW_UP_RESTARTS = 300
# The controller may be away too, so the requeue is retried, with a pause in seconds between.
MOST_REQUEUE_CALLS, REQUEUE_PAUSE = 60, 10
# With the note, the name must fit the 255 bytes that the accounts keep.
NOTED_NAME_BYTES = 24
ALL_MEMORY = "--mem=0"
MIN_TIME = re.compile(r"--time-min=([0-9]{1,9})")
# Slurm looks for due signals every 30 s, and takes no lead above 65,535 s.
SIGNAL_PERIOD, LONGEST_LEAD = 30, 65535
# For a step with one process of ours on each of its nodes, which outlives any of the others.
NODE_STEP = ("--ntasks-per-node=1", "--mpi=none", "--kill-on-bad-exit=0", "--no-kill")
# For a step that has all of the job's share of its nodes, even while another step is stuck there.
SHARED_STEP = ("--overlap", "--mem=0")
# A follow-up takes these from sbatchArgs, since a site may demand them of every job.
_LABELS = ("--comment=", "--wckey=")
# --dependency and --begin, by their shortest abbreviations.
_FIRST_START_ONLY = ("--dep", "--be")
_ECHO_SEPARATOR = 'echo "{}"'.format(
    SEPARATOR.format(id="$SLURM_JOB_ID", restarts="${SLURM_RESTART_COUNT:-0}")
)


def job_name(name: str, token: str) -> str:
    """Return NAME.TOKEN, with only safe characters in the name.

    Slurm escapes nothing in its output, and splits a list of names at commas.
    """
    return re.sub(r"[^\w .+@=:-]", "_", name).strip()[:80] + "." + token


def noted_name(name: str, token: str, note: str) -> str:
    """Return NAME[NOTE].TOKEN, which is unambiguous because `job_name` allows no bracket."""
    short = job_name(name, "").removesuffix(".").encode()[:NOTED_NAME_BYTES].decode(errors="ignore")
    return f"{short}[{note}].{token}"


def minutes(limit: timedelta) -> int:
    return ceil(limit / timedelta(minutes=1))


def min_minutes(request: Request) -> int:
    """Return the shortest time limit with which a request can start."""
    found = filter(None, map(MIN_TIME.fullmatch, read_options(request.options).sbatch_args))
    return next((int(each[1]) for each in found), minutes(request.time_limit))


def after_any(handles: Iterable[Handle]) -> str:
    """Return a dependency that is met when any of these jobs ends. Slurm writes "or" as `?`."""
    return "?".join(f"afterany:{each.id}" for each in handles)


def gpu_count(settings: StoredOptions, gpus: int) -> str:
    return f"{settings.gpu_type}:{gpus}" if settings.gpu_type else str(gpus)


def sbatch_options(request: Request) -> list[str]:
    """Return sbatch's options. Roles become heterogeneous components, with colons between."""
    options = _component(request.parts[0], "")
    for position, role in enumerate(request.roles[1:], 1):
        options += [":", *_component(role, f"+{position}")]
    return options


def _component(request: Request, suffix: str) -> list[str]:
    request = as_step(request) if request.pack else request
    settings = read_options(request.options)
    name = f"{request.name}.follow-up" if request.follow_up else request.name
    options = [f"--job-name={job_name(name, request.token)}{suffix}", *_shape(request, settings)]
    if request.follow_up and request.size < Size.ONE_NODE:
        extra = [each for each in settings.sbatch_args if each.startswith(_LABELS)]
    else:
        skipped = () if request.first and not request.follow_up else _FIRST_START_ONLY
        extra = [each for each in settings.sbatch_args if not each.startswith(skipped)]
    if awaited := [request.after] if request.after else request.after_any:
        options.append(f"--dependency={after_any(awaited)}")
    if request.delay_seconds:
        options.append(f"--begin=now+{request.delay_seconds}")
    if request.held:
        options.append("--hold")
    if request.notice:
        lead = min(request.notice.total_seconds() + SIGNAL_PERIOD, LONGEST_LEAD)
        options.append(f"--signal=B:URG@{lead:.0f}")
    options.append("--requeue" if request.requeueable else "--no-requeue")
    # Slurm fails a job whose log it cannot open, and a follow-up must outlast such an outage.
    log = "/dev/null" if request.follow_up else _escape_pattern(request.log)
    # The tasks change to workDir by themselves: Slurm would fall back to /tmp.
    options += ["--chdir=/", f"--output={log}", "--open-mode=append"]
    return options + extra


def script(request: Request, cluster_flag: Iterable[str] = ()) -> str:
    body = _follow_up_body(request) if request.follow_up else _supervisor_body(request)
    header = _directives([*cluster_flag, *sbatch_options(request)])
    return "\n".join(["#!/bin/bash", *header, "", *body]) + "\n"


def _supervisor_body(request: Request) -> Iterator[str]:
    yield from (_ECHO_SEPARATOR, "")
    if request.spare_nodes:
        yield from sentinels.lines(_join(_sentinel_srun(request)), _join(request.sentinel))
    yield "# dunscaith runs this once for each attempt, and watches each task."
    arrays = []
    for position, part in enumerate(request.parts):
        group = position if len(request.roles) > 1 else None
        name = "launch" if group is None else f"role{group}"
        yield f"{name}=({_join(srun(part, group))} -- {_join(part.command)})"
        arrays.append(f'"${{#{name}[@]}}" "${{{name}[@]}}"')
    message = f"launch-failed: dunscaith's Python cannot be run here: {request.runtime[0]}"
    yield from ("", "shopt -s execfail")
    yield f"exec {_join(request.runtime)} < <(printf '%s\\0' {' '.join(arrays)})"
    yield from (f"echo {_quote(message)} >&2", "exit 127")


def _follow_up_body(request: Request) -> list[str]:
    return [
        "requeue() {",
        f"  ((SLURM_RESTART_COUNT < {MOST_FOLLOW_UP_RESTARTS})) || return",
        f"  for _ in {{1..{MOST_REQUEUE_CALLS}}}; do",
        '    scontrol requeue "$SLURM_JOB_ID" && break',
        f"    sleep {REQUEUE_PAUSE}",
        "  done",
        "}",
        "# A cancel stands. It may be its own, to make room for the job that it submits next.",
        "end() {",
        '  [[ $(squeue --all --jobs="$SLURM_JOB_ID" --format=%r) == *TimeLimit* ]] && requeue',
        "  wait",
        "  exit",
        "}",
        "trap end TERM",
        "# The record root and the Python may be away for a while, or in the middle of an upgrade.",
        "while true; do",
        "  # Even opening the log can hang, which must not keep this shell from its trap.",
        f"  {{ exec >>{_quote(str(request.log))} 2>&1; exec {_join(request.runtime)}; }} &",
        "  wait $! && exit",
        "  sleep 5",
        f"  ((SECONDS < {FOLLOW_UP_RETRY_TIMEOUT})) || break",
        "done",
        "requeue",
        "exit 1",
    ]


def scrontab_directives(settings: StoredOptions) -> list[str]:
    """Return the #SCRON lines. They allow no quotes, so the entry's own command names the log."""
    options = ["--job-name=dunscaith-reconcile", *_small_follow_up(settings), "--output=/dev/null"]
    return [f"#SCRON {option}" for option in options]


def _shape(request: Request, settings: StoredOptions) -> Iterable[str]:
    """Return the resource options of a job, or of a follow-up job of the requested size."""
    if request.pack:
        return _pack(request, request.pack, settings)
    if not request.follow_up:
        return _allocation(request, settings)
    match request.size:
        case Size.SMALL:
            return _small_follow_up(settings)
        case Size.ONE_GPU:
            small = _small_follow_up(settings.model_copy(update={"follow_up_partition": None}))
            gpu = gpus(min(request.gpus_per_node, 1), settings)
            return [*small, *gpu, *_as_options(constraint=settings.constraint)]
        case Size.ONE_NODE:
            return _allocation(replace(request, nodes=1, spare_nodes=0), settings)
        case Size.ALL_NODES:
            return _allocation(replace(request, spare_nodes=0), settings)


def gpus(count: int, settings: StoredOptions) -> Iterator[str]:
    if count and settings.gpu_request != "none":
        flag = "--gres=gpu:" if settings.gpu_request == "gres" else "--gpus-per-node="
        yield flag + gpu_count(settings, count)


def _tasks(request: Request, settings: StoredOptions) -> Iterator[str]:
    yield f"--nodes={request.nodes + request.spare_nodes}"
    if cpus := settings.cpus_per_node:
        yield "--ntasks-per-node=1"
        yield f"--cpus-per-task={max(cpus, request.tasks_per_node)}"
    else:
        # A CPU for each worker. Unlike --cpus-per-task, this leaves DefCpuPerGPU in force.
        yield f"--ntasks-per-node={request.workers_per_node}"


def _allocation(request: Request, settings: StoredOptions) -> Iterator[str]:
    yield from (directives.tasks_and_cpus if request.is_batch else _tasks)(request, settings)
    if not directives.has_gpus(settings):
        yield from gpus(request.gpus_per_node, settings)
    if request.memory:
        yield f"--mem={format_size(request.memory)}"
    if request.time_limit:
        yield f"--time={minutes(request.time_limit)}"
    yield from _as_options(
        partition=settings.partition,
        account=settings.account,
        qos=settings.qos,
        reservation=settings.reservation,
        constraint=settings.constraint,
        exclude=",".join((*settings.exclude, *request.exclude)),
        nice=settings.nice,
    )
    if settings.exclusive:
        yield "--exclusive"
    if request.spare_nodes:
        yield "--no-kill"


def _pack(member: Request, pack: Pack, settings: StoredOptions) -> Iterator[str]:
    """Yield the options of an allocation with room for a pack's members on each node."""
    whole = replace(
        member,
        nodes=pack.nodes,
        gpus_per_node=member.gpus_per_node * pack.per_node,
        workers_per_node=pack.cpus * pack.per_node,
        memory=pack.memory,
        time_limit=pack.time_limit,
        is_batch=False,
    )
    cpus = settings.cpus_per_node and whole.workers_per_node
    yield from _allocation(whole, settings.model_copy(update={"cpus_per_node": cpus}))
    yield from directives.environment(settings)
    if pack.nodes > 1:
        yield "--no-kill"


def _small_follow_up(settings: StoredOptions) -> Iterator[str]:
    yield from ("--nodes=1", "--ntasks=1", f"--time={FOLLOW_UP_MINUTES}")
    if settings.schedules_memory:
        yield "--mem=256M"  # the default can be a whole node's
    own_partition = settings.follow_up_partition
    yield from _as_options(
        partition=own_partition or settings.partition,
        account=settings.account,
        qos=None if own_partition else settings.qos,
        reservation=None if own_partition else settings.reservation,
        exclude=",".join(settings.exclude),
    )


def srun(request: Request, group: int | None = None) -> list[str]:
    return [
        "srun",
        *([] if group is None else [f"--het-group={group}"]),
        f"--nodes={request.nodes}",
        f"--ntasks={request.nodes * request.tasks_per_node}",
        f"--ntasks-per-node={request.tasks_per_node}",
        "--distribution=block",
        *("--cpu-bind=none", *SHARED_STEP),
        *("--kill-on-bad-exit=1", "--wait=0", "--export=ALL"),
        *read_options(request.options).srun_args,
    ]


def _sentinel_srun(request: Request) -> list[str]:
    """Return the argv of the sentinels' srun, without the counts of nodes and tasks."""
    counts = ("--nodes=", "--ntasks=", "--ntasks-per-node=", "--kill-on-bad-exit=")
    kept = [each for each in srun(request, None) if not each.startswith(counts)]
    return [*kept, f"--job-name={SENTINELS_STEP}", *NODE_STEP]


def _as_options(**options: str | int | None) -> list[str]:
    return [f"--{name}={value}" for name, value in options.items() if value]


def _escape_pattern(path: Path) -> str:
    """Escape a path for --output, in which % starts a replacement."""
    return str(path).replace("%", "%%")


def _directives(options: Iterable[str]) -> list[str]:
    lines = []
    for option in options:
        name, equals, value = option.partition("=")
        if not re.fullmatch(r"[\w@%+=:,./\[\]-]*", value):
            value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
        lines.append("#SBATCH hetjob" if option == ":" else f"#SBATCH {name}{equals}{value}")
    return lines


def _join(argv: Iterable[str]) -> str:
    return " ".join(map(_quote, argv))


def _quote(argument: str) -> str:
    """Quote an argument for bash, on one line and with no control characters.

    sbatch refuses a script with CRLF, and the script may be shown in a terminal.
    """
    if argument.isprintable():
        return shlex.quote(argument)
    escaped = (
        chr(byte) if 32 <= byte < 127 and byte not in b"\\'" else f"\\x{byte:02x}"
        for byte in argument.encode(errors="surrogateescape")
    )
    return f"$'{''.join(escaped)}'"
