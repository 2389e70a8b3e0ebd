"""The Python API, which the commands use too.

Errors are those of `dunscaith.errors`. `job` is a status that one of these functions returned, a
future, a job's id or the start of it, its name, or the scheduler's id. `root` is the record root,
found by default as the commands find it. Imports wait until they are needed, so that each command
starts quickly.
"""

import os
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import UnionType
from typing import TYPE_CHECKING, Literal, TypeAlias

from dunscaith.adapter import DEFAULT_ADAPTER, namespaces
from dunscaith.engine.describe import JobStatus, describe
from dunscaith.engine.host import Host
from dunscaith.errors import BadInputError, DunscaithError
from dunscaith.policy.fact import Fact
from dunscaith.records.lookup import find_job
from dunscaith.records.root import Root
from dunscaith.spec.settings_files import settings_files

if TYPE_CHECKING:
    from dunscaith.query.sweep import MemberStatus
    from dunscaith.records.record import Record
    from dunscaith.spec.job import Job
    from dunscaith.spec.reading.layers import Override
    from dunscaith.spec.settings import Settings
    from dunscaith.submitting.plan import Plan
    from dunscaith.submitting.revise import Change

Place = str | os.PathLike[str]
Source = Place | Mapping[str, object]
JobReference: TypeAlias = "str | int | JobStatus | MemberStatus | Submitted"
Jobs: TypeAlias = "JobReference | Iterable[JobReference]"
Warn = Callable[[str], None]


class Submitted:
    """What an Executor returns for a job or a sweep, which names both it and its root."""

    # None for a member that has not had its turn.
    id: str | None
    root: Path


def load(
    path: Source,
    overrides: "Sequence[Override]" = (),
    *,
    set: Mapping[str, object] = {},
    args: Iterable[object] = (),
    sweep: Mapping[str, Iterable[object]] = {},
    retry: Sequence[str] = (),
) -> "Job":
    """Read a job file, an sbatch script, stdin for "-", or a mapping with a job file's keys.

    `set` has values by their dotted paths, `args` go after the command, `sweep` has axes, and
    `retry` has rules as `--retry` takes them.
    """
    from dunscaith.spec.load import load_job, read_job
    from dunscaith.spec.reading import layers
    from dunscaith.submitting.retry import with_retries

    expect(path, str | os.PathLike | Mapping, "a job is a file's path, or a mapping with its keys")
    expect(overrides, list | tuple, "give changes by name, as in set={...}")
    expect(args, Iterable, "args takes a list")
    expect(retry, list | tuple, "retry takes a list, such as ['time-limit:30']")
    overrides = [*overrides, *_axes(sweep), *overrides_of(set), *layers.arguments(args)]
    if isinstance(path, Mapping):
        job = read_job(layers.node_of(path), "job", namespaces(), settings(), overrides)
    else:
        job = load_job(os.fspath(path), namespaces(), settings(), overrides)
    return with_retries(job, retry)


def submit(
    job: "Job | Source",
    *,
    root: Place | None = None,
    key: str | None = None,
    again: bool = False,
    after: Jobs = (),
    after_any: Jobs = (),
    after_each: "JobReference | None" = None,
    accept_unenforced: Collection[int] = (),
    accept_unverified: Collection[int] = (),
    adapter: str = DEFAULT_ADAPTER,
    warn: Warn = warnings.warn,
    progress: Callable[[int, int], None] = lambda copied, total: None,
    function: bytes | None = None,
) -> JobStatus:
    """Queue a job or a sweep: a file, a mapping with its keys, or what `load` returned.

    If an error has a `job_id`, that job lives on: do not submit it again. `function` is what an
    Executor has packed for the job's record.
    """
    from dunscaith.spec.job import Job
    from dunscaith.submitting import create, enqueue

    if isinstance(job, JobStatus):
        raise BadInputError(f"job {job.id} has been submitted; resubmit runs it again")
    if after_each is not None:
        from dunscaith.submitting.after_each import following

        if isinstance(job, Job):
            raise BadInputError("with after_each, give a file or a mapping that is not loaded yet")
        host = open_root(root, "submit")
        job = load(job, [following(host.root, _find(host, after_each))])
    job = job if isinstance(job, Job) else load(job)
    expect(key, str | None, "key takes a string")
    create.check_key(key, again)
    host = open_root(root, "submit")
    record = create.key_holder(host.root.open_to_act(), key, again)[1] if key else None
    if record:
        warn(f"job {record.id} has this key and is {record.state.state}; nothing new is submitted")
    else:
        planned = plan(
            job, root=root, key=key, adapter=adapter, warn=warn, after=after, after_any=after_any
        )
        enqueue.approve(host.root, planned, accept_unenforced, accept_unverified)
        packed = {host.root.paths.job(planned.job.id).function: function} if function else {}
        record = create.open_job(
            host.root.open_to_act(),
            planned.job,
            planned.private,
            again=again,
            snapshot=planned.snapshot,
            progress=progress,
            files={**planned.files, **packed},
        )
    if record.job.is_deferred:
        from dunscaith.control.dispatch import start

        for warning in start(host, record):
            warn(warning)
        return _described(host, record)
    queue_warnings = [enqueue.queue(host, record)]
    with suppress(DunscaithError, OSError):  # the job is queued, whatever else goes wrong
        queue_warnings.append(enqueue.follow_up_warning(host, record))
    for warning in filter(None, queue_warnings):
        warn(warning)
    return describe(record, record.state, host.root.now())


def status(job: JobReference, *, root: Place | None = None) -> JobStatus:
    """Return the current status of a job, or the SweepStatus of a sweep. Changes nothing."""
    return _status_of(*locate(job, root, "status"))


def logs(
    job: JobReference,
    *,
    root: Place | None = None,
    attempt: int | Literal["all"] | None = None,
    node: str | None = None,
    rank: int | None = None,
    tail: int | None = None,
) -> str:
    """Return what a job's latest attempt has printed, or the last `tail` lines of each log.

    If there are several logs, as in a sweep, each line starts with its source.
    """
    from dunscaith.query.log_text import log_text
    from dunscaith.query.logs import ALL, Choice

    for name, number in (
        ("attempt", None if attempt == ALL else attempt),
        ("rank", rank),
        ("tail", tail),
    ):
        expect(number, int | None, f"{name} takes a whole number")
    host, record = locate(job, root, "logs")
    return log_text(host.root, record, attempt, Choice(node, rank), tail)


def results(
    job: JobReference, *, root: Place | None = None, sort: str = "index"
) -> "list[MemberStatus]":
    """Return each member's parameters, state and result, sorted by `sort`. "-KEY" reverses."""
    from dunscaith.query.results import in_order, members_of

    return in_order(members_of(status(job, root=root)), sort)


def wait(
    job: JobReference,
    *,
    root: Place | None = None,
    timeout: timedelta | float | None = None,
    warn: Warn = warnings.warn,
    on_poll: "Callable[[Record], None]" = lambda record: None,
    beside: Sequence[str] = (),
) -> JobStatus:
    """Reconcile a job until it has finished, in whatever state, and return its status.

    The jobs in `beside` are reconciled too, with the same query of the queue. `on_poll` is called
    after each poll of the record. Raises WaitTimeoutError once `timeout` has passed.
    """
    from dunscaith.control import wait as waiting
    from dunscaith.groups.related import reconcile_related

    expect(timeout, timedelta | float | int | None, "timeout takes seconds or a timedelta")
    host, record = locate(job, root, "wait")
    if host.root.is_mine:
        host.root.open_to_act()
    limit = timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout
    others = [] if record.state.finished else [find_job(host.root, each) for each in beside]
    waiting.wait(
        host,
        record,
        limit,
        warn,
        lambda: on_poll(record),
        partial(reconcile_related, beside=others),
    )
    return _status_of(host, record)


def cancel(job: JobReference, *, root: Place | None = None) -> JobStatus:
    """Stop a job, and let no rule start it again.

    One that has failed is no longer marked in `list`.
    """
    from dunscaith.control import dispatch

    return _act(dispatch.cancel, *locate(job, root, "cancel"))


def hold(job: JobReference, *, root: Place | None = None) -> JobStatus:
    """Keep a job's next attempt from starting."""
    from dunscaith.control import dispatch

    return _act(dispatch.hold, *locate(job, root, "hold"))


def release(job: JobReference, *, root: Place | None = None) -> JobStatus:
    """Let a held job start."""
    from dunscaith.control import dispatch

    return _act(dispatch.release, *locate(job, root, "release"))


def update(
    job: JobReference,
    overrides: "Sequence[Override]" = (),
    *,
    root: Place | None = None,
    set: Mapping[str, object] = {},
    env: Mapping[str, str] = {},
    secrets: Mapping[str, str] | None = None,
    retry: Sequence[str] = (),
    now: bool = False,
    accept_unenforced: Collection[int] = (),
    accept_unverified: Collection[int] = (),
) -> JobStatus:
    """Change an unfinished job from its next attempt, which `now` starts at once."""
    from dunscaith.control import dispatch

    if not (overrides or set or env or secrets or retry or now):
        raise BadInputError("there is nothing to change; give --set, --env, --retry or --now")
    change = _change(
        [*overrides_of(set, env), *overrides], secrets, retry, accept_unenforced, accept_unverified
    )
    return _act(partial(dispatch.update, change=change, now=now), *locate(job, root, "update"))


def resubmit(
    job: JobReference,
    overrides: "Sequence[Override]" = (),
    *,
    root: Place | None = None,
    set: Mapping[str, object] = {},
    env: Mapping[str, str] = {},
    secrets: Mapping[str, str] | None = None,
    retry: Sequence[str] = (),
    failed: bool = False,
    from_file: bool | None = None,
    sweep: Mapping[str, Iterable[object]] = {},
    accept_unenforced: Collection[int] = (),
    accept_unverified: Collection[int] = (),
) -> JobStatus:
    """Run a finished job again, with fresh budgets. `failed` leaves out what has succeeded.

    `sweep` has values by axis, whose points are added to a sweep. If the job's file has been
    edited, `from_file` must say whether to take the edits.
    """
    from dunscaith.control import dispatch

    overrides = [*overrides, *_axes(sweep)]
    change = _change(
        [*overrides_of(set, env), *overrides], secrets, retry, accept_unenforced, accept_unverified
    )
    action = partial(dispatch.resubmit, change=change, only_failed=failed, from_file=from_file)
    return _act(action, *locate(job, root, "resubmit"))


def plan(
    job: "Job",
    *,
    root: Place | None,
    key: str | None,
    adapter: str,
    warn: Warn,
    after: Jobs = (),
    after_any: Jobs = (),
) -> "Plan":
    """Resolve a job and check it against the cluster, without submitting it."""
    from dunscaith.records.job import Need
    from dunscaith.submitting.plan import make_plan

    host = open_root(root, "submit")
    # A job that is named in both `after` and `after_any` must succeed.
    needs = {
        _find(host, each).id: any_finish
        for given, any_finish in ((after_any, True), (after, False))
        for each in _as_iterable(given)
    }
    earlier = [Need(job=job_id, any_finish=any_finish) for job_id, any_finish in needs.items()]
    planned = make_plan(host, job, settings(), key, adapter, after=earlier)
    for warning in planned.warnings:
        warn(warning)
    return planned


def settings() -> "Settings":
    from dunscaith.spec.settings import load_settings

    return load_settings(namespaces())


def root_directory(given: Place | None) -> Path:
    """Choose the record root: `given`, $DUNSCAITH_ROOT, the settings' root, or the default."""
    expect(given, str | os.PathLike | None, "root takes a directory's path")
    if given == "":
        raise BadInputError("--root is empty; give it a directory")
    state = os.environ.get("XDG_STATE_HOME", "")
    default = (Path(state) if os.path.isabs(state) else Path.home() / ".local/state") / "dunscaith"
    chosen = given or os.environ.get("DUNSCAITH_ROOT")
    chosen = chosen or (settings().root if settings_files() else None) or default
    directory = Path(os.path.expanduser(chosen)).absolute()
    if not str(directory).isprintable():
        raise BadInputError(f"the path of the record root is not printable text: {directory}")
    return directory


def open_root(given: Place | None, role: str) -> Host:
    """Open a record root for reading. Call `root.open_to_act()` before writing to it."""
    return Host(Root(root_directory(given), role))


def locate(job: JobReference, root: Place | None, role: str) -> "tuple[Host, Record]":
    """Open a job's root, and find the job. A future knows its own root."""
    host = open_root(job.root if root is None and isinstance(job, Submitted) else root, role)
    return host, _find(host, job)


def expect(value: object, kinds: type | UnionType, rule: str) -> None:
    if not isinstance(value, kinds):
        raise BadInputError(f"{rule}, not {type(value).__name__}")


def _find(host: Host, job: JobReference) -> "Record":
    if not isinstance(job, str | int) or isinstance(job, bool):
        from dunscaith.query.sweep import MemberStatus

        rule = "name a job by its id or its name, or by the status that submit returned"
        if not isinstance(job, JobStatus | MemberStatus | Submitted):
            raise BadInputError(f"{rule}, not {type(job).__name__}")
        if job.id is None:
            raise BadInputError("this member has not had its turn, and has no id yet")
        job = job.id
    return find_job(host.root, str(job))


def _as_iterable(jobs: Jobs) -> Iterable[JobReference]:
    """Wrap a single job in a list. A status and a `map` count as single, though iterable."""
    if isinstance(jobs, str | Fact | Submitted) or not isinstance(jobs, Iterable):
        return [jobs]
    return jobs


def overrides_of(set: Mapping[str, object], env: Mapping[str, str] = {}) -> "list[Override]":
    from dunscaith.spec.reading.layers import given

    expect(set, Mapping, "set takes a mapping from dotted paths to values")
    expect(env, Mapping, "env takes a mapping")
    variables = (given(("env", name), value) for name, value in env.items())
    return [*variables, *(given(path.split("."), value) for path, value in set.items())]


def _axes(sweep: Mapping[str, Iterable[object]]) -> "list[Override]":
    from dunscaith.spec.reading.layers import GRID, given

    expect(sweep, Mapping, "sweep takes a mapping from each axis to its values")
    return [given((*GRID, name), values) for name, values in sweep.items()]


def _change(
    overrides: "Sequence[Override]",
    secrets: Mapping[str, str] | None,
    retry: Sequence[str],
    unenforced: Collection[int],
    unverified: Collection[int],
) -> "Change":
    from dunscaith.submitting.revise import Change

    expect(secrets, Mapping | None, "secrets takes a mapping")
    retries = [retry] if isinstance(retry, str) else retry
    return Change(overrides, secrets or {}, unenforced, unverified, retries)


def _act(action: "Callable[[Host, Record], list[str]]", host: Host, record: "Record") -> JobStatus:
    """Apply an action to a job, and return the job's status with the action's warnings."""
    host.root.open_to_act()
    warnings = action(host, record)
    return _described(host, record).model_copy(update={"warning": "; ".join(warnings)})


def _described(host: Host, record: "Record") -> JobStatus:
    if record.job.sweep:
        return _status_of(host, record)
    return describe(record, record.state, host.root.now())


def _status_of(host: Host, record: "Record") -> JobStatus:
    if record.job.sweep:
        from dunscaith.query.sweep import sweep_in_full

        return sweep_in_full(host, record)
    from dunscaith.query.status import present_in_full

    return present_in_full(host, record)
