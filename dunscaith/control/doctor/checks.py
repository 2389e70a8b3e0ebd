"""Checks a site and a record root without running a job. A failed check names its remedy."""

import os
import platform
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from enum import StrEnum
from importlib.metadata import version
from tempfile import TemporaryDirectory

from dunscaith.engine.host import Host
from dunscaith.errors import DunscaithError, NewerFormatError
from dunscaith.frozen import frozen
from dunscaith.policy.evidence import Blame
from dunscaith.policy.faults import believed
from dunscaith.policy.grade import WATCHER_REMEDY
from dunscaith.records.faults import clusters, read_faults
from dunscaith.records.lookup import read_jobs
from dunscaith.records.root import Root
from dunscaith.spec.settings import Settings
from dunscaith.submitting.checks import NO_ACCOUNTS
from dunscaith.submitting.plan import connect

# A tenth of the smallest quota on a home's files that is known to be in use.
MANY_FILES = 20_000
SECRET_NAME = re.compile("JWT|TOKEN|SECRET|PASSW|CREDENTIAL|KEY", re.IGNORECASE)
SHORTEST_SECRET = 6


class Verdict(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"


@frozen
class Check:
    name: str
    verdict: Verdict
    detail: str
    remedy: str = ""


def check_installation() -> Check:
    python = f"Python {platform.python_version()} at {sys.executable}"
    where = f"on {os.uname().nodename}, {datetime.now(UTC):%F %R} UTC"
    return Check("dunscaith", Verdict.OK, f"{version('dunscaith')} with {python}, {where}")


def without_secrets(check: Check) -> Check:
    """Mask the environment's secrets in a check, since a site's wrapper may print them back."""
    detail = check.detail
    for name, value in os.environ.items():
        if SECRET_NAME.search(name) and len(value) >= SHORTEST_SECRET:
            detail = detail.replace(value, f"${name}")
    return replace(check, detail=detail)


def check_scheduler(host: Host, settings: Settings, name: str) -> Iterator[Check]:
    try:
        _, scheduler = connect(host.adapter(name), settings)
        survey = scheduler.survey()
        scheduler.queue(None)
    except DunscaithError as error:
        remedy = "use a login node, load the scheduler's module, or ask an administrator"
        yield Check("scheduler", Verdict.FAILED, str(error), remedy)
        yield _check_watcher(host.root, None)
        return
    yield Check("scheduler", Verdict.OK, f"{name} {survey.version}, cluster {survey.cluster}")
    if survey.accounting:
        yield Check("accounting", Verdict.OK, "accounts are kept")
    else:
        remedy = f"{WATCHER_REMEDY}, so that each ending is seen before it is forgotten"
        yield Check("accounting", Verdict.WARNING, NO_ACCOUNTS, remedy)
    if survey.memory_enforced:
        yield Check("memory", Verdict.OK, "limits are enforced")
    else:
        detail = "limits are not enforced, so host out-of-memory is never reported"
        yield Check("memory", Verdict.WARNING, detail, "cover non-zero-exit in your rules")
    yield _check_watcher(host.root, survey.cluster)


def _check_watcher(root: Root, cluster: str | None) -> Check:
    if root.has_watcher(cluster):
        return Check("watcher", Verdict.OK, "cron has run reconcile in the last 30 minutes")
    detail = "no cron; only rules for held, released or no-capacity, or a hold's deadline, need it"
    return Check("watcher", Verdict.WARNING, detail, WATCHER_REMEDY)


def check_root(root: Root) -> Iterator[Check]:
    if pause := root.pause_file():
        yield Check("paused", Verdict.WARNING, "nothing is submitted", f"remove {pause}")
    if root.is_mine:
        yield _check_hard_links(root)
    yield from _check_records(root)
    yield _check_file_count(root)
    yield from _check_nodes(root)


def _check_nodes(root: Root) -> Iterator[Check]:
    """Report each fault for which a node is left out, in words that a help desk can act on."""
    faults = [(c, fault) for c in clusters(root) for fault in believed(read_faults(root, c))]
    for cluster, fault in faults:
        detail = (
            f"{fault.node} of cluster {cluster} is left out until {fault.until:%F %R} UTC: "
            f"{fault.symptom.error} at {fault.at:%F %T} UTC in job {fault.scheduler_id}, "
            f"logged in {fault.log}"
        )
        remedy = f"tell your help desk, and then run `dunscaith doctor --clear {fault.node}`"
        if fault.symptom.kind is not Blame.HARDWARE:
            remedy = f"rule out your program, which can cause this too; {remedy}"
        yield Check("nodes", Verdict.WARNING, detail, remedy)
    if not faults:
        yield Check("nodes", Verdict.OK, "none is left out for a fault")


def _check_file_count(root: Root) -> Check:
    count = 0
    for _, directories, files in os.walk(root.paths.directory):
        if (count := count + len(directories) + len(files)) > MANY_FILES:
            detail = f"over {MANY_FILES:,} in the root, and a site may limit how many you have"
            return Check("files", Verdict.WARNING, detail, "run `dunscaith prune --older-than 30d`")
    return Check("files", Verdict.OK, f"{count:,} in the root; `dunscaith prune` deletes old jobs")


def _check_hard_links(root: Root) -> Check:
    directory = root.paths.directory
    nearest = next(path for path in (directory, *directory.parents) if path.exists())
    try:
        with TemporaryDirectory(prefix=".dunscaith-", dir=nearest) as scratch:
            with open(f"{scratch}/a", "wb") as file:
                file.write(b"a")
                file.flush()
                os.fsync(file.fileno())
            os.link(f"{scratch}/a", f"{scratch}/b")
    except OSError as error:
        remedy = "free some space, or set DUNSCAITH_ROOT to a shared place that has hard links"
        return Check("root", Verdict.FAILED, f"{directory}: {error.strerror}", remedy)
    return Check("root", Verdict.OK, f"{directory} can be written and has hard links")


def _check_records(root: Root) -> Iterator[Check]:
    """Report each unreadable record, and each unfinished job that has no marker in `active/`."""
    readable_count, faults = 0, []
    for job_id in root.job_ids():
        records, damaged = read_jobs(root, [job_id])
        readable_count += len(records)
        remedy = (
            f"restore the file, or cancel its jobs and delete {root.paths.job(job_id).directory}"
        )
        for error in damaged.values():
            newer = isinstance(error, NewerFormatError)
            faults.append((str(error), "upgrade this dunscaith" if newer else remedy))
        for record in (each for each in records if not each.state.finished):
            opening = max(n for n in range(1, record.state.version + 1) if record.opens(n))
            marker = root.paths.marker(job_id, opening)
            if root.disk.modified(marker) is None and not record.has_news():
                faults.append((f"reconcile misses job {job_id}", f"run touch {marker}"))
    yield from (Check("records", Verdict.FAILED, *fault) for fault in faults)
    if not faults:
        yield Check("records", Verdict.OK, f"all are whole ({readable_count})")
