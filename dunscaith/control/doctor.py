"""Checks of the site and of a record root, each with its remedy."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from tempfile import TemporaryDirectory

from dunscaith.engine.host import Host
from dunscaith.errors import DunscaithError, NewerFormatError
from dunscaith.policy.grade import WATCHER_REMEDY
from dunscaith.records.lookup import read_jobs
from dunscaith.records.root import Root
from dunscaith.spec.settings import Settings
from dunscaith.submitting.checks import NO_ACCOUNTS


class Verdict(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"


@dataclass(frozen=True)
class Check:
    name: str
    verdict: Verdict
    detail: str
    remedy: str = ""


def check_scheduler(host: Host, settings: Settings, name: str) -> Iterator[Check]:
    try:
        adapter = host.adapter(name)
        section = settings.section(adapter.namespace)
        connection = adapter.locate(os.environ, section, settings.transport)
        scheduler = adapter.connect(connection, None, os.geteuid())
        survey = scheduler.survey()
        scheduler.queue(None)
    except DunscaithError as error:
        remedy = "use a login node, load the scheduler's module, or ask an administrator"
        yield Check("scheduler", Verdict.FAILED, str(error), remedy)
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


def check_root(root: Root) -> Iterator[Check]:
    if root.has_watcher():
        yield Check("watcher", Verdict.OK, "cron has made a pass in the last 30 minutes")
    else:
        detail = "none, so held, released, no-capacity and a hold's deadline go unseen"
        yield Check("watcher", Verdict.WARNING, detail, WATCHER_REMEDY)
    if pause := root.pause_file():
        yield Check("paused", Verdict.WARNING, "nothing is submitted", f"remove {pause}")
    if root.is_mine:
        yield _hard_links(root)
    yield from _integrity(root)


def _hard_links(root: Root) -> Check:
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


def _integrity(root: Root) -> Iterator[Check]:
    sound, troubles = 0, []
    for job_id in root.job_ids():
        records, damaged = read_jobs(root, [job_id])
        sound += len(records)
        remedy = (
            f"restore the file, or cancel its jobs and delete {root.paths.job(job_id).directory}"
        )
        for error in damaged.values():
            newer = isinstance(error, NewerFormatError)
            troubles.append((str(error), "upgrade this dunscaith" if newer else remedy))
        for record in (each for each in records if not each.state.finished):
            opening = max(n for n in range(1, record.state.version + 1) if record.opens(n))
            marker = root.paths.marker(job_id, opening)
            if root.disk.modified(marker) is None and not record.has_news():
                troubles.append((f"no pass looks at job {job_id}", f"run touch {marker}"))
    yield from (Check("records", Verdict.FAILED, *trouble) for trouble in troubles)
    if not troubles:
        yield Check("records", Verdict.OK, f"all are whole ({sound})")
