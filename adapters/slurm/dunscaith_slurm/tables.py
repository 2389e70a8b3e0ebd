"""Parses the output of squeue, sacct and `scontrol show step`."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime

from dunscaith.adapter import TOKEN, Handle, Phase, Run
from dunscaith.errors import SchedulerError
from dunscaith.policy.evidence import Actor, Sign
from dunscaith.spec.words import Cause
from dunscaith_slurm import components, states
from dunscaith_slurm.hostlist import expand

# Text columns that every version has, and never `--json`. A colon with no width means no cutting.
# Free text comes last. PreemptTime is needed because, through Slurm 23.11, a job that exits during
# a preemption's grace is recorded as if it had ended by itself.
QUEUE_FORMAT = "JobID:|,State:|,RestartCnt:|,PreemptTime:|,EndTime:|,NodeList:|,Name:|,Reason:"
ACCOUNTS_FORMAT = "JobIDRaw,State,End,NodeList,JobName"


def read_queue(text: str, cluster: str | None) -> list[Run]:
    runs, positions = [], []
    for row in _rows("squeue", text, "JOBID|STATE|"):
        if token := _token(row):
            runs.append(_queue_run(row.split("|", 7), token, cluster))
            positions.append(components.position(row, token))
    return components.join(runs, positions, by_restarts=False)


def read_accounts(text: str, cluster: str | None, uid: int) -> list[Run]:
    """Parse sacct's table, which has a row for each run, in order, and after it its steps' rows."""
    runs: list[Run] = []
    positions = []
    counts: Counter[tuple[str, str]] = Counter()
    is_ours = False
    for row in _rows("sacct", text, "JobIDRaw|State|"):
        if row.count("|") < 4:
            continue
        number, state, end, nodes, name = row.split("|", 4)
        if "." in number:
            step = re.fullmatch("attempt-([0-9]+)", name)
            # Slurm 22.05 marks only the step as out of memory, and not the job.
            if is_ours and step and state.startswith("OUT_OF_ME"):
                detail = "Slurm killed a process for memory"
                sign = Sign(cause=Cause.OUT_OF_MEMORY, detail=detail, attempt=int(step[1]))
                runs[-1] = replace(runs[-1], signs=(*runs[-1].signs, sign))
            continue
        token = _token(name)
        is_ours = bool(token)
        if token:
            handle = Handle(id=number, cluster=cluster)
            run = _accounting_run(handle, token, counts[number, token], state, end, uid)
            runs.append(replace(run, nodes=expand(nodes), note=_note(name, token)))
            positions.append(components.position(name, token))
            # A job that loses a node and goes on gets a second row for the same run.
            counts[number, token] += state != "RESIZING"
    joined = components.join(runs, positions, by_restarts=True)
    return [run for run in joined if run.state != "RESIZING"]


def read_steps(text: str) -> dict[str, set[str]]:
    """Return the nodes of the steps, by name."""
    steps: dict[str, set[str]] = {}
    for nodes, name in re.findall(r"^StepId=.*? NodeList=(\S*) .*?\bName=(\S*)", text, re.M):
        steps.setdefault(name, set()).update(expand(nodes))
    return steps


def _rows(tool: str, text: str, header: str) -> Iterator[str]:
    """Return the rows after the header. Raise if a wrapper printed only its banner."""
    _, found, rest = text.partition(header)
    if not found:
        raise SchedulerError(f"{tool} printed no table")
    return (line.strip() for line in rest.split("\n")[1:])


def _token(text: str) -> str | None:
    """Return the last token in a text, since a user may put another job's token into a name."""
    return next(reversed([match[0] for match in TOKEN.finditer(text)]), None)


def _note(name: str, token: str) -> str:
    head, noted, _ = name.rpartition(f"].{token}")
    return head.rpartition("[")[2] if noted else ""


def read_time(text: str) -> datetime | None:
    return datetime.fromtimestamp(int(text), UTC) if re.fullmatch("[0-9]{9,11}", text) else None


def _queue_run(fields: list[str], token: str, cluster: str | None) -> Run:
    handle = Handle(id=fields[0], cluster=cluster)
    if len(fields) < 8 or not fields[2].isdecimal():
        return Run(handle, token, Phase.UNRECOGNISED, "|".join(fields)[:80])
    _, state, restarts, preempted, end, nodes, name, reason = fields
    phase = states.PHASES.get(state, Phase.UNRECOGNISED)
    signs = tuple(_signs(state, phase, reason, read_time(preempted), read_time(end)))
    explanation, blocked = states.explain(reason) if phase is Phase.PENDING else ("", False)
    return Run(
        handle,
        token,
        phase,
        state,
        restarts=int(restarts),
        nodes=expand(nodes),
        reason=explanation,
        blocked=blocked,
        passed_over=phase is Phase.PENDING and reason not in states.UNTRIED,
        holder=states.holder(reason),
        signs=() if phase is Phase.PENDING else signs,
        # A job that is being requeued has its new count while it still shows the old run's fate.
        earlier_signs=signs if phase in (Phase.PENDING, Phase.ENDING) else (),
        end=None if phase is Phase.PENDING else read_time(end),
        note=_note(name, token),
        is_pack=f".pack.{token}" in name,
    )


def _signs(
    state: str, phase: Phase, reason: str, preempted: datetime | None, end: datetime | None
) -> Iterator[Sign]:
    if phase is Phase.ENDED and state in states.STATE_SIGNS:
        yield states.STATE_SIGNS[state]
    if preempted:
        # Slurm records some preemptions as root's cancel. A later cancel is somebody's own.
        at_once = end is not None and abs((end - preempted).total_seconds()) <= 1
        update = {"at": preempted, "explains_cancel": at_once}
        yield states.STATE_SIGNS["PREEMPTED"].model_copy(update=update)
    if reason in states.REASON_SIGNS and (phase is not Phase.PENDING or reason.endswith("held")):
        yield states.REASON_SIGNS[reason]


def _accounting_run(
    handle: Handle, token: str, restarts: int, state: str, end: str, uid: int
) -> Run:
    base_state, _, canceller = state.partition(" by ")
    phase = (
        Phase.ENDED
        if base_state == "REQUEUED"
        else states.PHASES.get(base_state, Phase.UNRECOGNISED)
    )
    signs = (states.STATE_SIGNS[base_state],) if base_state in states.STATE_SIGNS else ()
    if base_state == "CANCELLED" and canceller.isdecimal():
        mine = int(canceller) == uid
        who = "its owner" if mine else "an administrator"
        detail = f"{who} (uid {canceller}) cancelled the job in Slurm"
        actor = Actor.USER if mine else Actor.ADMINISTRATOR
        signs = (Sign(cause=Cause.CANCELLED, detail=detail, actor=actor),)
    return Run(handle, token, phase, base_state, restarts=restarts, signs=signs, end=read_time(end))
