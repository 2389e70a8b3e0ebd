"""dunscaith wait"""

import sys
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import click

from dunscaith import api
from dunscaith.cli import options
from dunscaith.cli.logs import Follower, SweepFollower
from dunscaith.cli.several import choose
from dunscaith.cli.status import find_status, noun, render
from dunscaith.cli.text import show_json, step_of, tell
from dunscaith.errors import BadInputError, WaitTimeoutError
from dunscaith.query.steps import latest_training
from dunscaith.records.lookup import find_job
from dunscaith.records.record import Record
from dunscaith.records.sweep import Sweep
from dunscaith.spec.duration import span
from dunscaith.spec.words import State

BAR_WIDTH = 24
INTERRUPTED = 130


@click.command()
@options.jobs_argument
@click.option("--timeout", metavar="D", callback=options.duration, help="Exit 124 after this long.")
@options.selection_options
@options.json_option
@options.root_option
def wait(jobs: tuple[str, ...], timeout: timedelta | None, as_json: bool, **filters: Any) -> int:
    """Look after jobs until they have finished.

    It exits 0 only if every one has succeeded.

    \b
    Example: dunscaith wait llama --timeout 12h
    Example: dunscaith wait --name 'eval-*' --since 1d
    """
    chosen = choose(jobs, filters, lambda state: True, services=True)
    if not chosen.ids:  # a mistyped selector must not pass for success
        return BadInputError.exit_code
    if chosen.is_single:
        return _await(chosen.ids[0], timeout, as_json)
    try:
        return _await_all(chosen.ids, timeout)
    finally:
        if as_json:
            show_json([find_status(each).model_dump(mode="json") for each in chosen.ids])


def _await(job: str, timeout: timedelta | None, as_json: bool, beside: Sequence[str] = ()) -> int:
    if service := options.service(host := options.host(), job):
        from dunscaith.cli.service import wait_for_service

        return wait_for_service(host, service, timeout, as_json)
    return wait_until_finished(job, timeout, as_json, False, beside)


def _await_all(ids: Sequence[str], timeout: timedelta | None) -> int:
    """Wait for each job in turn, while reconciling the later ones too."""
    host, start, code = options.host(), time.monotonic(), 0
    services = [each for each in ids if options.service(host, each)]
    jobs = [each for each in ids if each not in services]
    for at, job in enumerate((*jobs, *services)):
        left = timeout and timeout - timedelta(seconds=time.monotonic() - start)
        code = max(code, _await(job, left, False, jobs[at + 1 :]))
        if code == INTERRUPTED:
            break
    return code


def wait_until_ready(job: str, as_json: bool) -> int:
    """Wait until a job that stays up is running and its server, if any, answers."""
    from dunscaith.cli.service import await_job

    host = options.host()
    try:
        await_job(host, find_job(host.root, job), None)
    finally:
        if as_json:
            show_json(api.status(job, root=options.root()).model_dump(mode="json"))
    return 0


def wait_until_finished(
    job: str, timeout: timedelta | None, as_json: bool, follow: bool, beside: Sequence[str] = ()
) -> int:
    """Wait for a job, print how it ended, and return the exit code."""
    watch: Callable[[], None] | None = None

    def on_poll(record: Record) -> None:
        nonlocal watch, job
        job, watch = record.id, watch or _display(record, follow)
        watch()

    try:
        try:
            status = api.wait(
                job,
                root=options.root(),
                timeout=timeout,
                warn=_warn,
                on_poll=on_poll,
                beside=beside,
            )
        finally:
            _draw("")
    except KeyboardInterrupt:
        tell("", f"job {job} goes on; `dunscaith cancel {job}` stops it")
        return INTERRUPTED
    except WaitTimeoutError:
        if as_json:
            show_json(api.status(job, root=options.root()).model_dump(mode="json"))
        raise
    if as_json:
        show_json(status.model_dump(mode="json"))
    if status.state is State.SUCCEEDED and not (status.outputs and status.outputs.error):
        tell(f"{noun(status)} {status.id} succeeded")
        return 0
    tell(*render(status))
    return 1


def _display(record: Record, follow: bool) -> Callable[[], None]:
    """Return the function that updates the output at each poll: logs, or the progress."""

    def follower(each: Record) -> Follower:
        first = each.state.first_attempt
        return Follower(each, sys.stderr.buffer, first, is_member=each is not record)

    if not record.job.sweep:
        if follow:
            return follower(record).copy
        return lambda: _draw(_steps(record)) if sys.stderr.isatty() else None
    root = options.host().root
    sweep = Sweep(root, root.record(record.id))
    if follow:
        return SweepFollower(sweep, follower).copy
    return lambda: _draw(_progress(sweep)) if sys.stderr.isatty() else None


def _progress(sweep: Sweep) -> str:
    slots, size = sweep.refresh(), sweep.terms.size
    done = max(size - sweep.count_coming(slots) - len(slots.taken), 0)
    failed = f", {slots.failed} failed" if slots.failed else ""
    return f"{_bar(done, size)}{done} of {size} finished{failed}, {len(slots.taken)} in the queue"


def _steps(record: Record) -> str:
    if not (training := latest_training(record)):
        return ""
    line = f"{_bar(training.last, training.total)}step {step_of(training.last, training.total)}"
    if record.state.state is not State.RUNNING:
        return f"{line}, {record.state.state}"
    finish = None if training.finished else training.estimated_finish
    return f"{line}, {span((finish - datetime.now(UTC)).total_seconds())} to go" if finish else line


def _bar(done: int, size: int | None) -> str:
    return (
        f"[{('#' * (BAR_WIDTH * min(done, size) // size)).ljust(BAR_WIDTH, '.')}] " if size else ""
    )


def _draw(line: str) -> None:
    """Replace the progress line, if stderr is a terminal."""
    if sys.stderr.isatty():
        click.echo(f"\r{line}\x1b[K", nl=False, err=True)


def _warn(message: str) -> None:
    _draw("")
    tell(message)
