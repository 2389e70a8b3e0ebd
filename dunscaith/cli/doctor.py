"""dunscaith doctor"""

from collections.abc import Iterator
from dataclasses import asdict
from datetime import timedelta

import click

from dunscaith import api
from dunscaith.adapter import DEFAULT_ADAPTER
from dunscaith.cli import options
from dunscaith.cli.text import field, show, show_json
from dunscaith.control.doctor import checks as checking
from dunscaith.control.doctor.checks import Check, Verdict
from dunscaith.control.doctor.probe import Probe
from dunscaith.errors import DunscaithError, readable


@click.command()
@click.option("--probe", is_flag=True, help="Also run tiny jobs, and remember the findings.")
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
    for check in map(checking.without_secrets, _checks(adapter, timeout if probe else None)):
        checks.append(check)
        if not as_json:
            show(*field(f"{check.verdict:8} {check.name}", check.detail, 21))
            show(*field("", check.remedy and f"Remedy: {check.remedy}", 21))
    if as_json:
        show_json([asdict(check) for check in checks])
    return int(any(check.verdict is Verdict.FAILED for check in checks))


def _checks(adapter: str, probe_timeout: timedelta | None) -> Iterator[Check]:
    yield checking.check_installation()
    try:
        settings = api.settings()
    except DunscaithError as error:
        yield Check("settings", Verdict.FAILED, str(error), "mend the file, and run this again")
        return
    yield Check("settings", Verdict.OK, "valid")
    try:
        host = options.host()
        yield from checking.check_scheduler(host, settings, adapter)
        yield from checking.check_root(host.root)
    except (DunscaithError, OSError) as error:
        yield Check("root", Verdict.FAILED, str(error), "choose another with --root")
        return
    try:
        if probe_timeout is not None:
            yield from Probe(host, settings, adapter, probe_timeout).run()
    except (DunscaithError, OSError) as error:
        yield Check("probe", Verdict.FAILED, str(readable(error)), "mend that, and run this again")
