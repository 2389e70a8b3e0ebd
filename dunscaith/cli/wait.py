"""dunscaith wait"""

import sys
from datetime import timedelta

import click

from dunscaith import api
from dunscaith.cli import options
from dunscaith.cli.logs import Follower
from dunscaith.cli.status import render
from dunscaith.cli.text import show_json, tell
from dunscaith.errors import WaitTimeoutError
from dunscaith.records.lookup import find_job
from dunscaith.records.record import Record
from dunscaith.spec.words import State


@click.command()
@options.job_argument
@click.option("--timeout", metavar="D", callback=options.duration, help="Exit 124 after this long.")
@options.json_option
@options.root_option
def wait(job: str, timeout: timedelta | None, as_json: bool) -> int:
    """Look after a job until it has finished. Exits 0 only if it succeeded.

    \b
    Example: dunscaith wait llama --timeout 12h
    """
    if service := options.service(host := options.host(), job):
        from dunscaith.cli.service import see_service_out

        return see_service_out(host, service, timeout, as_json)
    return see_out(job, timeout, as_json, follow=False)


def see_up(job: str, as_json: bool) -> int:
    from dunscaith.cli.service import await_job

    host = options.host()
    try:
        await_job(host, find_job(host.root, job), None)
    finally:
        if as_json:
            show_json(api.status(job, root=options.root()).model_dump(mode="json"))
    return 0


def see_out(job: str, timeout: timedelta | None, as_json: bool, follow: bool) -> int:
    follower: Follower | None = None

    def glance(record: Record) -> None:
        nonlocal follower, job
        job = record.id
        if follow:
            follower = follower or Follower(record, sys.stderr.buffer, record.state.first_attempt)
            follower.copy()

    try:
        status = api.wait(job, root=options.root(), timeout=timeout, warn=tell, glance=glance)
    except KeyboardInterrupt:
        tell("", f"job {job} goes on; `dunscaith cancel {job}` stops it")
        return 130
    except WaitTimeoutError:
        if as_json:
            show_json(api.status(job, root=options.root()).model_dump(mode="json"))
        raise
    if as_json:
        show_json(status.model_dump(mode="json"))
    if status.state is State.SUCCEEDED and not (status.outputs and status.outputs.error):
        tell(f"job {status.id} succeeded")
        return 0
    tell(*render(status))
    return 1
