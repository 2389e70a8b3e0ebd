"""Upload a job's outputs after each attempt. The files themselves stay where they are."""

import json
import signal
import subprocess
import sys
from datetime import timedelta

from dunscaith.engine.context import IN_FLIGHT_TIMEOUT, Context
from dunscaith.engine.delivery.retry import MOST_TRIES, retry_at
from dunscaith.engine.observing.tasks_alive import alive_for
from dunscaith.imports import with_own_path
from dunscaith.records.events import Uploaded, Uploading
from dunscaith.records.job import ResolvedJob
from dunscaith.records.secrets import ACCESS_KEY, SECRET_KEY
from dunscaith.records.state import Attempt, JobState
from dunscaith.spec.launch import parse_bucket


def owes_upload(job: ResolvedJob, state: JobState) -> bool:
    attempt = state.unuploaded if job.upload else None
    if attempt is None:
        return False
    given_up = state.upload.tries >= MOST_TRIES and isinstance(state.upload.last, Uploaded)
    return not (given_up and state.upload.attempt == attempt.number)


def upload(context: Context) -> None:
    attempt = context.state.unuploaded
    if attempt and owes_upload(context.job, context.state):
        if _has_stopped_writing(context, attempt) and _is_due(context, attempt):
            context.record.commit(Uploading(attempt=attempt.number))
            context.record.insist(Uploaded(attempt=attempt.number, error=_send(context)))
            context.view_is_current = False
        if owes_upload(context.job, context.state):
            context.retry("an upload is owed")


def is_uploading(context: Context) -> bool:
    """Tell whether some process has begun an upload, and has made progress with it lately."""
    last = context.state.upload.last
    if not isinstance(last, Uploading) or context.host.has_died(last.by):
        return False
    progress = context.record.disk.modified(context.record.paths.uploaded)
    return context.now() - max(last.at, progress or last.at) < IN_FLIGHT_TIMEOUT


def _has_stopped_writing(context: Context, attempt: Attempt) -> bool:
    """Tell whether the tasks are dead. They can still be saving after the attempt's end."""
    return alive_for(context, attempt) == timedelta()


def _is_due(context: Context, attempt: Attempt) -> bool:
    progress = context.state.upload
    if isinstance(progress.last, Uploaded) and progress.attempt == attempt.number:
        return context.now() >= retry_at(progress.last.at, progress.tries)
    return not is_uploading(context)


def _send(context: Context) -> str | None:
    """Run `s3_sender`, and return its error with the keys taken out."""
    record, destination = context.record, context.job.upload
    if destination is None:
        return None
    keys = record.read_private(record.paths.upload_keys(context.state.first_attempt))
    terms = parse_bucket(destination.url)._asdict() | {
        "region": destination.region,
        "accessKey": keys[ACCESS_KEY],
        "secretKey": keys[SECRET_KEY],
        "outputs": str(record.paths.outputs),
        "journal": str(record.paths.uploaded),
    }
    answer = subprocess.run(
        (sys.executable, "-P", "-m", "dunscaith.engine.s3_sender"),
        input=json.dumps(terms),
        # The submitter's, for its proxies and certificates.
        env=with_own_path(record.read_revised(record.paths.environment, record.job)),
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if not answer.returncode:
        return None
    if answer.returncode == -signal.SIGALRM:
        return "timed out: the upload had stopped advancing"
    error = answer.stderr.strip().rpartition("\n")[2] or f"exit code {answer.returncode}"
    for value in keys.values():
        error = error.replace(value, "...")
    return error[:500]
