"""The Python API, which the commands use too. Errors are those of `dunscaith.errors`.

`job` is a job's id or the start of it, its name, or the scheduler's id. `root` is the record root,
found by default as the commands find it. Imports wait until they are needed, so that each command
starts quickly.
"""

import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from dunscaith.adapter import DEFAULT_ADAPTER, namespaces
from dunscaith.engine.describe import JobStatus, describe
from dunscaith.engine.host import Host
from dunscaith.errors import BadInputError, DunscaithError
from dunscaith.records.lookup import find_job
from dunscaith.records.root import Root

if TYPE_CHECKING:
    from dunscaith.records.record import Record
    from dunscaith.spec.job import Job
    from dunscaith.spec.layers import Override
    from dunscaith.spec.settings import Settings
    from dunscaith.submitting.plan import Plan

Place = str | os.PathLike[str]
Warn = Callable[[str], None]


def load(path: Place, overrides: "Sequence[Override]" = ()) -> "Job":
    """Read a job file, or stdin for "-", and lay it over the settings."""
    from dunscaith.spec.load import load_job

    return load_job(os.fspath(path), namespaces(), settings(), overrides)


def submit(
    job: "Job",
    *,
    root: Place | None = None,
    key: str | None = None,
    again: bool = False,
    accept_unenforced: Collection[int] = (),
    accept_unverified: Collection[int] = (),
    adapter: str = DEFAULT_ADAPTER,
    warn: Warn = warnings.warn,
    progress: Callable[[int, int], None] = lambda copied, total: None,
) -> JobStatus:
    """Queue a job. If an error has a `job_id`, that job lives on: do not submit it again."""
    from dunscaith.submitting import create, enqueue

    if key is not None and not (key and key.isprintable()):
        raise BadInputError("--key takes printable text, and must not be empty")
    if again and key is None:
        raise BadInputError("--again needs --key")
    host = open_root(root, "submit")
    record = create.holder(host.root.open_to_act(), key, again)[1] if key else None
    if record:
        warn(f"job {record.id} has this key and is {record.state.state}; nothing new is submitted")
    else:
        planned = plan(job, root=root, key=key, adapter=adapter, warn=warn)
        enqueue.approve(host.root, planned, accept_unenforced, accept_unverified)
        record = create.open_job(
            host.root.open_to_act(),
            planned.job,
            planned.private,
            again=again,
            snapshot=planned.snapshot,
            progress=progress,
        )
    doubts = [enqueue.queue(host, record)]
    with suppress(DunscaithError, OSError):  # the job is queued, whatever else goes wrong
        doubts.append(enqueue.follow_up_warning(host, record))
    for warning in filter(None, doubts):
        warn(warning)
    return describe(record, record.state, host.root.now())


def status(job: str, *, root: Place | None = None) -> JobStatus:
    """The scheduler's present view of a job. Changes nothing."""
    from dunscaith.query.status import present_in_full

    host = open_root(root, "status")
    return present_in_full(host, find_job(host.root, job))


def wait(
    job: str,
    *,
    root: Place | None = None,
    timeout: timedelta | float | None = None,
    warn: Warn = warnings.warn,
    glance: "Callable[[Record], None]" = lambda record: None,
) -> JobStatus:
    """Look after a job until it has finished, in whatever state. Raises WaitTimeoutError."""
    from dunscaith.control import wait as waiting
    from dunscaith.query.status import present_in_full

    host = open_root(root, "wait")
    record = find_job(host.root, job)
    if host.root.is_mine:
        host.root.open_to_act()
    limit = timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout
    waiting.wait(host, record, limit, warn, lambda: glance(record))
    return present_in_full(host, record)


def cancel(job: str, *, root: Place | None = None) -> JobStatus:
    """Stop a job, and let no rule start it again."""
    return _give("cancel", job, root)


def hold(job: str, *, root: Place | None = None) -> JobStatus:
    """Keep a job's next attempt from starting."""
    return _give("hold", job, root)


def release(job: str, *, root: Place | None = None) -> JobStatus:
    """Let a held job start."""
    return _give("release", job, root)


def resubmit(
    job: str, *, root: Place | None = None, secrets: Mapping[str, str] | None = None
) -> JobStatus:
    """Run a finished job again, with fresh budgets."""
    return _give("resubmit", job, root, secrets)


def plan(job: "Job", *, root: Place | None, key: str | None, adapter: str, warn: Warn) -> "Plan":
    from dunscaith.submitting.plan import make_plan

    planned = make_plan(open_root(root, "submit"), job, settings(), key, adapter)
    for warning in planned.warnings:
        warn(warning)
    return planned


def settings() -> "Settings":
    from dunscaith.spec.settings import load_settings

    return load_settings(namespaces())


def root_directory(given: Place | None) -> Path:
    if given == "":
        raise BadInputError("--root is empty; give it a directory")
    state = os.environ.get("XDG_STATE_HOME", "")
    default = (Path(state) if os.path.isabs(state) else Path.home() / ".local/state") / "dunscaith"
    chosen = given or os.environ.get("DUNSCAITH_ROOT") or settings().root or default
    directory = Path(os.path.expanduser(chosen)).absolute()
    if not str(directory).isprintable():
        raise BadInputError(f"the path of the record root is not printable text: {directory}")
    return directory


def open_root(given: Place | None, role: str) -> Host:
    """For reading only, until its root is opened to act."""
    return Host(Root(root_directory(given), role))


def _give(word: str, job: str, root: Place | None, *terms: object) -> JobStatus:
    from dunscaith.control import actions

    host = open_root(root, word)
    record = find_job(host.root, job)
    host.root.open_to_act()
    warning = getattr(actions, word)(host, record, *terms) or ""
    return describe(record, record.state, host.root.now()).model_copy(update={"warning": warning})
