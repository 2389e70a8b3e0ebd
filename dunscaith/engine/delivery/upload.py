"""Uploads a job's outputs after each attempt. The files themselves stay where they are."""

import json
import subprocess
import sys

from dunscaith.adapter import Phase
from dunscaith.engine.context import IN_FLIGHT, Context
from dunscaith.engine.delivery.notify import FIRST_RETRY, MOST_TRIES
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
            context.fresh = False
        context.unsettled |= owes_upload(context.job, context.state)


def is_uploading(context: Context) -> bool:
    last = context.state.upload.last
    if not isinstance(last, Uploading) or context.host.has_died(last.by):
        return False
    pulse = context.record.disk.modified(context.record.paths.uploaded)
    return context.now() - max(last.at, pulse or last.at) < IN_FLIGHT


def _has_stopped_writing(context: Context, attempt: Attempt) -> bool:
    """A cancel ends an attempt in the record while its tasks are still saving."""
    if (attempt.end and attempt.end.tasks_dead) or context.state.attempts[attempt.number :]:
        return True
    if len(context.record.reports(attempt.number)[1]) == context.job.task_count:
        return True
    run = context.view.run(attempt.handle, attempt.token)
    return not context.view.error and (run is None or run.phase in (Phase.ENDED, Phase.PENDING))


def _is_due(context: Context, attempt: Attempt) -> bool:
    progress = context.state.upload
    if isinstance(progress.last, Uploaded) and progress.attempt == attempt.number:
        return context.now() - progress.last.at >= FIRST_RETRY * (1 << max(progress.tries - 1, 0))
    return not is_uploading(context)


def _send(context: Context) -> str | None:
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
        env=record.read_private(record.paths.environment),
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if not answer.returncode:
        return None
    error = answer.stderr.strip().rpartition("\n")[2] or f"exit code {answer.returncode}"
    for value in keys.values():
        error = error.replace(value, "...")
    return error[:500]
