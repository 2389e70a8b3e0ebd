"""dunscaith list"""

from datetime import UTC, datetime

import click

from dunscaith.cli import options
from dunscaith.cli.text import clip, show, show_json, span, table, tell
from dunscaith.engine.lookup import read_jobs
from dunscaith.engine.present import present
from dunscaith.engine.status import NO_CAUSE, JobStatus


@click.command("list")
@options.json_option
@options.root_option
def list_jobs(as_json: bool) -> int:
    """List the jobs, newest first.

    \b
    Example: dunscaith list --json | jq -r '.[].state'
    """
    host = options.host()
    records, damaged = read_jobs(host.root, host.root.job_ids())
    jobs = present(host, records)
    if as_json:
        show_json([job.model_dump(mode="json") for job in jobs])
    elif jobs:
        show(*table([("Id", "Name", "State", "Cause", "Try", "Age"), *map(_row, jobs)]))
    elif not damaged:
        tell(f"no jobs in {host.root.paths.directory}")
    tell(*(f"{job.id}: {job.warning}" for job in jobs if job.warning))
    tell(*(f"{job_id}: {problem}" for job_id, problem in damaged.items()))
    return 1 if damaged else 0


def _row(job: JobStatus) -> tuple[str, ...]:
    cause = "-" if job.cause == NO_CAUSE else job.cause
    age = span((datetime.now(UTC) - job.created).total_seconds())
    return job.id, clip(job.name, 13), job.state, cause, str(len(job.attempts)), age
