"""dunscaith wait"""

import sys
from datetime import timedelta

import click

from dunscaith.cli import options
from dunscaith.cli.logs import Follower
from dunscaith.cli.status import render
from dunscaith.cli.text import show_json, tell
from dunscaith.engine import wait as waiting
from dunscaith.engine.host import Host
from dunscaith.engine.lookup import find_job
from dunscaith.engine.present import present_in_full
from dunscaith.errors import WaitTimeoutError
from dunscaith.records.record import Record
from dunscaith.spec.words import State


@click.command()
@click.argument("job")
@click.option("--timeout", metavar="D", callback=options.duration, help="Exit 124 after this long.")
@options.json_option
@options.root_option
def wait(job: str, timeout: timedelta | None, as_json: bool) -> int:
    """Look after a job until it has finished. Exits 0 only if it succeeded.

    \b
    Example: dunscaith wait llama --timeout 12h
    """
    host = options.host()
    record = find_job(host.root, job)
    if host.root.is_mine:
        host.root.open_to_act()
    return see_out(host, record, timeout, as_json, follow=False)


def see_out(
    host: Host, record: Record, timeout: timedelta | None, as_json: bool, follow: bool
) -> int:
    follower = Follower(record, sys.stderr.buffer, record.state.first_attempt) if follow else None
    try:
        waiting.wait(host, record, timeout, tell, follower.copy if follower else lambda: None)
    except KeyboardInterrupt:
        tell("", f"job {record.id} goes on; `dunscaith cancel {record.id}` stops it")
        return 130
    except WaitTimeoutError:
        if as_json:
            show_json(present_in_full(host, record).model_dump(mode="json"))
        raise
    status = present_in_full(host, record)
    if as_json:
        show_json(status.model_dump(mode="json"))
    if status.state is State.SUCCEEDED:
        tell(f"job {record.id} succeeded")
        return 0
    tell(*render(status))
    return 1
