"""dunscaith doctor"""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from datetime import timedelta

import click

from dunscaith import api
from dunscaith.adapter import DEFAULT_ADAPTER, namespaces
from dunscaith.cli import options
from dunscaith.cli.text import field, show, show_json, tell
from dunscaith.control.doctor import Check, Verdict, check_root, check_scheduler
from dunscaith.errors import DunscaithError, WaitTimeoutError
from dunscaith.spec.load import read_job
from dunscaith.spec.settings import Settings
from dunscaith.spec.words import State

# The supervisor and the shim are what is being tried, so the command has nothing to do.
PROBE = {"name": "doctor-probe", "command": ["true"], "nodes": 1, "timeLimit": "5m", "workDir": "/"}


@click.command()
@click.option("--probe", is_flag=True, help="Also run a tiny job on a compute node.")
@click.option(
    "--timeout", metavar="D", default="5m", callback=options.duration, help="For --probe."
)
@click.option("--adapter", default=DEFAULT_ADAPTER, show_default=True, help="The scheduler.")
@options.json_option
@options.root_option
def doctor(probe: bool, timeout: timedelta, adapter: str, as_json: bool) -> int:
    """Check the cluster, the settings and the record root. Exits 1 if a check fails.

    \b
    Example: dunscaith doctor --probe
    """
    checks = []
    for check in _checks(adapter, timeout if probe else None):
        checks.append(check)
        if not as_json:
            show(*field(f"{check.verdict:8} {check.name}", check.detail, 21))
            show(*field("", check.remedy and f"Remedy: {check.remedy}", 21))
    if as_json:
        show_json([asdict(check) for check in checks])
    return int(any(check.verdict is Verdict.FAILED for check in checks))


def _checks(adapter: str, probe_timeout: timedelta | None) -> Iterator[Check]:
    try:
        settings = api.settings()
    except DunscaithError as error:
        yield Check("settings", Verdict.FAILED, str(error), "mend the file, and run this again")
        return
    yield Check("settings", Verdict.OK, "valid")
    try:
        host = options.host()
        yield from check_scheduler(host, settings, adapter)
        yield from check_root(host.root)
    except (DunscaithError, OSError) as error:
        yield Check("root", Verdict.FAILED, str(error), "choose another with --root")
        return
    if probe_timeout is not None:
        yield _probe(settings, adapter, probe_timeout)


def _probe(settings: Settings, adapter: str, timeout: timedelta) -> Check:
    root, python = options.root(), settings.python or sys.executable
    plain = {"namespace": "resilience", "grace": "1s", "spareNodes": 0}
    text = json.dumps(PROBE | {"extensions": [plain]}).encode()
    try:
        job = read_job(text, "probe.json", namespaces(), settings)
        job_id = api.submit(job, root=root, adapter=adapter, warn=lambda warning: None).id
    except DunscaithError as error:
        remedy = "give the partition and account that you use in the settings file"
        return Check("probe", Verdict.FAILED, str(error), remedy)
    try:
        status = api.wait(job_id, root=root, timeout=timeout, warn=tell)
    except WaitTimeoutError:
        detail = f"it did not run in time: {api.status(job_id, root=root).reason}"
        return Check("probe", Verdict.FAILED, detail, "try again with a longer --timeout")
    finally:
        api.cancel(job_id, root=root)
    attempt = status.attempts[-1]
    if status.state is State.SUCCEEDED:
        return Check("probe", Verdict.OK, f"{attempt.nodes[0]} sees the root and runs {python}")
    remedy = "put the root and dunscaith where the nodes share them, or set python in the settings"
    return Check("probe", Verdict.FAILED, f"{attempt.cause}: {attempt.detail}", remedy)
