"""Notify people of each change of a job's state, at least once."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from dunscaith.engine.context import Context
from dunscaith.engine.delivery.retry import MOST_TRIES, retry_at
from dunscaith.engine.describe import JobStatus, describe, describe_idle
from dunscaith.imports import with_own_path
from dunscaith.records.events import Notified, Notifying
from dunscaith.records.job import ResolvedJob
from dunscaith.records.state import JobState, StateChange
from dunscaith.spec.words import IDLE


def owed(job: ResolvedJob, state: JobState) -> list[StateChange]:
    """Return the changes of state that are still to be notified.

    An update of `notify` counts at once, and not from the next attempt.
    """
    notify = (state.revised or job).resilience.notify
    if notify is None or state.never_queued:
        return []
    changes = [each for each in state.changes if (IDLE if each.idled else each.state) in notify.on]
    return [change for change in changes if not change.delivered and change.tries < MOST_TRIES]


def deliver(context: Context) -> None:
    record = context.record
    for change in owed(context.job, context.state):
        if not _is_due(context, change):
            continue
        record.commit(Notifying(change=change.number))
        status = describe(record, record.state_at(change.number), context.now())
        if idled := change.idled:
            idle = describe_idle(idled.idle_gpus, idled.gpus, idled.seconds)
            status = status.model_copy(update={"idle": idle})
        record.insist(Notified(change=change.number, error=_send(context, status)))
        context.view_is_current = False
    if owed(context.job, context.state):
        context.retry("a notification is owed")


def _is_due(context: Context, change: StateChange) -> bool:
    last = next(
        (
            event
            for event in reversed(context.record.events)
            if isinstance(event, Notifying | Notified) and event.change == change.number
        ),
        None,
    )
    if isinstance(last, Notified):
        return context.now() >= retry_at(last.at, change.tries)
    return last is None or not context.in_flight(last)


def _send(context: Context, status: JobStatus) -> str | None:
    """Run the job's notifiers, and return their errors."""
    record, notify = context.record, context.record.next_job.resilience.notify
    environment = record.read_revised(record.paths.environment, record.next_job)
    urls = list(record.read_revised(record.paths.notify_urls, record.next_job).values())
    errors = []
    if notify and notify.command:
        errors.append(_run(context, notify.command, status.model_dump_json(), environment))
    if urls:
        title = f"{status.name} is {IDLE if status.idle else status.state}"
        last = next((each for each in reversed(status.attempts) if each.detail), None)
        why = status.idle or (f"{last.cause}: {last.detail}" if last else "")
        lines = [f"Job {status.id}", why, status.next]
        message = json.dumps({"urls": urls, "title": title, "body": "\n".join(filter(None, lines))})
        argv = (sys.executable, "-P", "-m", "dunscaith.engine.apprise_sender")
        errors.append(_run(context, argv, message, with_own_path(environment), name="Apprise"))
    return "; ".join(filter(None, errors)) or None


def _run(
    context: Context, argv: Sequence[str], text: str, environment: Mapping[str, str], name: str = ""
) -> str | None:
    """Run one notifier with the text on its stdin, and return its error.

    What it prints may hold a secret, so that goes to a private log.
    """
    name, timeout = name or argv[0], context.caller.notify_timeout
    work_dir = context.job.work_dir if os.path.isdir(context.job.work_dir) else "/"
    try:
        with context.record.paths.notify_log.open("wb") as log:
            process = subprocess.Popen(
                argv,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment,
                cwd=work_dir,
                start_new_session=True,
            )
    except OSError as error:
        return f"{name} cannot be run: {error.strerror}"
    try:
        process.communicate(text.encode() + b"\n", timeout)
    except subprocess.TimeoutExpired:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return f"{name} did not finish in {timeout:g}s"
    return f"{name} exited with code {process.returncode}" if process.returncode else None
