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
from dunscaith.errors import BadInputError, DunscaithError, readable
from dunscaith.records.faults import clear_faults


@click.command()
@click.option("--probe", is_flag=True, help="Also run tiny jobs, and remember the findings.")
@click.option(
    "--timeout", metavar="D", default="5m", callback=options.duration, help="For --probe."
)
@click.option("--clear", metavar="NODE", help="Only stop leaving out this node, or `all`.")
@click.option("--adapter", default=DEFAULT_ADAPTER, show_default=True, help="The scheduler.")
@options.json_option
@options.root_option
def doctor(probe: bool, timeout: timedelta, clear: str | None, adapter: str, as_json: bool) -> int:
    """Check the cluster, the settings and the record root. Exits 1 if a check fails.

    \b
    Example: dunscaith doctor --probe
    """
    checks = []
    found = _checks(adapter, timeout if probe else None) if clear is None else _clear(clear)
    for check in map(checking.without_secrets, found):
        checks.append(check)
        if not as_json:
            show(*field(f"{check.verdict:8} {check.name}", check.detail, 21))
            show(*field("", check.remedy and f"Remedy: {check.remedy}", 21))
    if as_json:
        show_json([asdict(check) for check in checks])
    return int(any(check.verdict is Verdict.FAILED for check in checks))


def _clear(node: str) -> Iterator[Check]:
    root = options.host_with_root().root.open_to_act()
    cleared = clear_faults(root, None if node == "all" else node)
    if not cleared and node != "all":
        raise BadInputError(f"{node} is not left out; `dunscaith doctor` lists the nodes that are")
    yield Check("nodes", Verdict.OK, f"cleared: {', '.join(sorted(cleared)) or 'none'}")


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
