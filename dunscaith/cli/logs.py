"""dunscaith logs"""

import json
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, BinaryIO

import click

from dunscaith.cli import options
from dunscaith.cli.pods import find_pods, pod_options
from dunscaith.cli.text import safe, tell
from dunscaith.engine.backoff import LONGEST_INTERVAL
from dunscaith.engine.host import Host
from dunscaith.errors import BadInputError
from dunscaith.query.logs import ALL, Choice, Log, Reader, latest_attempt, launch_logs, task_logs
from dunscaith.query.pods import PodChoice
from dunscaith.query.status import present
from dunscaith.records.lookup import find_job, refuse_sweep
from dunscaith.records.record import Record
from dunscaith.records.sweep import Sweep
from dunscaith.spec.words import Cause

POLL_INTERVAL = 0.25
# The control characters that are escaped on a terminal: all but colours, tabs and line ends.
_CONTROL = re.compile(r"\x1b(?!\[[0-9;]*m)|[\x00-\x08\x0b\x0c\x0e-\x1a\x1c-\x1f\x7f-\x9f]")


@dataclass
class Follower:
    """Copies the logs of one attempt, and then of each later one."""

    record: Record
    out: BinaryIO
    attempt: int
    choice: Choice = field(default_factory=Choice)
    # Go on to the next attempt's logs when this attempt is over.
    moves_on: bool = True
    label: bool | None = None
    as_json: bool = False
    reader: Reader = field(default_factory=Reader)
    # The job's lines are mixed with those of other members of a sweep.
    is_member: bool = False

    def logs(self, final: bool) -> list[Log]:
        found = task_logs(self.record, self.attempt, self.choice)
        if found or not final or self.choice.node or self.choice.rank is not None:
            return found
        return launch_logs(self.record, self.attempt)

    @property
    def attempt_is_over(self) -> bool:
        """Whether the attempt's logs are complete.

        Its tasks may go on saving after its end is recorded, but not once a later attempt has
        begun.
        """
        later = self.record.state.attempts[self.attempt :]
        return self.record.state.finished or any(each.claim or each.end for each in later)

    @property
    def is_done(self) -> bool:
        return self.record.state.finished or (self.attempt_is_over and not self.moves_on)

    def copy(self, final: bool = False) -> None:
        """Write the logs' new lines. `final` includes unfinished last lines."""
        while True:
            over = final or self.attempt_is_over
            for log in self.logs(over):
                for lines in self.reader.read(log, over):
                    self.out.write(self._format(log, lines))
            self.out.flush()
            if not (over and self.moves_on and self.attempt < len(self.record.state.attempts)):
                return
            self.attempt += 1
            self.announce()

    def announce(self) -> None:
        member = f"{self.record.job.name}: " if self.is_member else ""
        tell(f"--- {member}attempt {self.attempt} ---")

    def _format(self, log: Log, lines: bytes) -> bytes:
        """Turn lines into JSON, or label them and make them safe for a terminal."""
        if self.as_json:
            texts = [line.decode(errors="replace") for line in lines.splitlines()]
            rows = [{"attempt": log.attempt, "source": log.label, "text": text} for text in texts]
            rows = [row | {"job": self.record.id} for row in rows] if self.is_member else rows
            return "".join(f"{json.dumps(row)}\n" for row in rows).encode()
        job, terminal = self.record.job, self.out.isatty()
        is_single = job.is_batch or job.nodes * job.workers_per_node == 1
        if self.label or (self.label is None and (self.is_member or (terminal and not is_single))):
            names = [log.label]
            if self.is_member:
                names = [job.name] if is_single else [job.name, log.label]
            prefix = f"[{safe(' '.join(names))}] ".encode()
            lines = b"".join(prefix + line for line in lines.splitlines(keepends=True))
        if terminal:
            text = lines.decode(errors="replace")
            lines = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text).encode()
        return lines


class SweepFollower:
    """Copies the logs of each member of a sweep, from its first slot until it has finished."""

    def __init__(self, sweep: Sweep, follow: Callable[[Record], Follower]) -> None:
        self._sweep, self._follow, self._position = sweep, follow, 0
        self._followers: dict[int, Follower | None] = {}

    def copy(self, final: bool = False) -> None:
        slots = self._sweep.refresh()
        for turn in self._sweep.turns(self._position, slots.next):
            self._followers.setdefault(turn.member, None)
        self._position, coming = slots.next, {turn.member for turn in slots.taken + slots.passed}
        for index, follower in sorted(self._followers.items(), key=lambda item: item[0]):
            if follower is None and (record := self._sweep.member(index)):
                follower = self._followers[index] = self._follow(record)
            if follower:
                follower.record.refresh()
                follower.copy(final)
            if index not in coming:
                del self._followers[index]


def _attempt(ctx: click.Context, option: click.Parameter, value: str | None) -> int | str | None:
    if value in (None, ALL):
        return value
    if not re.fullmatch("[1-9][0-9]{0,8}", value or ""):
        raise click.BadParameter(f"give an attempt's number, counted from 1, or {ALL}")
    return int(value or 0)


@click.command()
@options.job_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the job has finished.")
@click.option("--attempt", metavar="N|all", callback=_attempt, help="In place of the latest.")
@click.option("--node", help="Only this node's logs.")
@click.option("--rank", type=click.IntRange(0), help="Only this rank's log.")
@click.option("--tail", type=click.IntRange(0), metavar="N", help="The last N lines of each log.")
@click.option("--label/--no-label", default=None, help="Name each line's source, as on a terminal.")
@pod_options
@options.json_option
@options.root_option
def logs(
    job: str,
    follow: bool,
    attempt: int | str | None,
    node: str | None,
    rank: int | None,
    tail: int | None,
    label: bool | None,
    as_json: bool,
    **choice: Any,
) -> None:
    """Print what a job's tasks have printed.

    \b
    Example: dunscaith logs llama -f --rank 0
    """
    host, followers, takes_all = options.host(), [], attempt == ALL
    number = attempt if isinstance(attempt, int) else None
    record = None if options.service(host, job) else find_job(host.root, job)
    job = record.id if record else job  # so that the root is searched for a name only once
    if record and record.job.sweep:
        if number or set(choice.values()) != {None}:
            refuse_sweep(record)
        terms = {
            "choice": Choice(node, rank),
            "moves_on": follow,
            "label": label,
            "as_json": as_json,
            "takes_all": takes_all,
            "tail": tail,
        }
        _copy_sweep(host, Sweep(host.root, record), terms)
        return
    pods, narrowed = find_pods(host, job, PodChoice(**choice)), set(choice.values()) != {None}
    if label is None and (pods[0].record.job.roles or pods[0].record.job.service):
        label = len(pods) > 1
    for record, chosen in groupby(pods, lambda pod: pod.record):
        if number and number > (last := len(record.state.attempts)):
            raise BadInputError(f"the last attempt of job {record.id} is {last}")
        wanted = Choice(node, rank, tuple(chosen) if narrowed else ())
        terms = {"choice": wanted, "moves_on": follow and not number, "label": label}
        followers.append(_start(record, number, takes_all, tail, as_json=as_json, **terms))
    found = [log for each in followers for log in each.logs(final=not follow)]
    first = followers[0]
    if first.attempt > 1 and not attempt and sys.stderr.isatty():
        tell(f"--- attempt {first.attempt}; --attempt all prints the earlier ones too ---")
    if follow:
        _follow(host, followers)
    elif not (found or takes_all) and task_logs(first.record, first.attempt, Choice()):
        raise BadInputError(f"attempt {first.attempt} has no log of that node or rank")
    elif not (found or (first.attempt > 1 and takes_all)):
        tell(f"attempt {first.attempt} has no output{'' if first.attempt_is_over else ' yet'}")
    for follower in followers:
        follower.copy(final=True)
        end = follower.record.state.attempts[follower.attempt - 1].end
        if end and end.ending.cause is Cause.LAUNCH_FAILED:
            tell(f"attempt {end.attempt} never started: {end.ending.detail}")


def _start(
    record: Record, attempt: int | None, takes_all: bool, tail: int | None, **terms: Any
) -> Follower:
    """Return the follower of one attempt. With `takes_all`, first copy the earlier ones."""
    last = attempt or latest_attempt(record)
    for number in range(1 if takes_all else last, last + 1):
        follower = Follower(record, sys.stdout.buffer, number, **terms)
        follower.moves_on &= number == last
        for log in follower.logs(final=True) if tail is not None else ():
            follower.reader.skip_to_tail(log, tail or 0)
        if takes_all and last > 1:
            follower.announce()
        if number < last:
            follower.copy(final=True)
    return follower


def _copy_sweep(host: Host, sweep: Sweep, terms: dict[str, Any]) -> None:
    members = SweepFollower(sweep, lambda record: _start(record, None, is_member=True, **terms))
    while terms["moves_on"] and not sweep.record.state.finished:
        members.copy()
        host.sleep(POLL_INTERVAL)
    members.copy(final=True)


def _follow(host: Host, followers: list[Follower]) -> None:
    """Copy the logs until the jobs have finished.

    The scheduler is asked now and then, since a job can die with no process left to record that.
    """
    asked_at = time.monotonic()
    while not all(each.is_done for each in followers):
        for follower in followers:
            follower.copy()
        host.sleep(POLL_INTERVAL)
        due = time.monotonic() - asked_at > LONGEST_INTERVAL
        for record in (each.record for each in followers if due or each.record.has_news()):
            record.refresh()
        if due:
            asked_at = time.monotonic()
            supposed = [find_job(host.root, each.record.id) for each in followers]
            if all(status.state.finished for status in present(host, supposed)):
                return
