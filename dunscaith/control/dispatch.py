"""Applies cancel, hold, release, update or resubmit, then reconciles the dependent jobs.

Each action takes a job, a sweep or a sweep's member, and returns warnings for the user.
"""

from collections.abc import Callable

from dunscaith.actions import job as job_actions
from dunscaith.engine.context import Caller
from dunscaith.engine.host import Host
from dunscaith.errors import BadInputError
from dunscaith.groups.related import first_passes, hand_over, reconcile_related
from dunscaith.groups.sweep import actions as sweep_actions
from dunscaith.policy.grade import WATCHER_REMEDY
from dunscaith.records.record import Record
from dunscaith.records.sweep import Sweep, sweep_of
from dunscaith.spec.reading.layers import GRID
from dunscaith.spec.words import Cause, State
from dunscaith.submitting.edits import note_flags, with_edits
from dunscaith.submitting.retry import retrying
from dunscaith.submitting.revise import Change


def cancel(host: Host, record: Record) -> list[str]:
    if warning := _apply(host, record, job_actions.cancel, sweep_actions.cancel):
        return [warning]
    host.root.dismiss(record.id)
    return _reconcile_dependents(host, record)


def hold(host: Host, record: Record) -> list[str]:
    _apply(host, record, job_actions.hold, sweep_actions.hold)
    return _reconcile_dependents(host, record)


def release(host: Host, record: Record) -> list[str]:
    _apply(host, record, job_actions.release, sweep_actions.release)
    return _reconcile_dependents(host, record)


def update(host: Host, record: Record, change: Change, now: bool = False) -> list[str]:
    change = retrying(record.next_job, change)
    if record.job.sweep:
        warnings = sweep_actions.update(host, Sweep(host.root, record), change, now)
    else:
        warnings = job_actions.update(host, record, change, now)
    note_flags(sweep.record if (sweep := sweep_of(host.root, record)) else record, change)
    return warnings + _reconcile_dependents(host, record)


def resubmit(
    host: Host,
    record: Record,
    change: Change = Change(),
    only_failed: bool = False,
    from_file: bool | None = None,
) -> list[str]:
    """Run a job again. `from_file` says whether to take the edits of its file, if there are any."""
    member, sweep = record.job.member, sweep_of(host.root, record)
    if only_failed and not record.job.sweep and record.state.state is State.SUCCEEDED:
        raise BadInputError(f"job {record.id} has succeeded; leave --failed out to run it again")
    adds_points = any(each.path[:-1] == GRID for each in change.overrides)
    flags, submitted = change, sweep.record if sweep else record
    change, edits = with_edits(submitted, flags, from_file)
    change = retrying(record.next_job, change)
    if sweep:
        reconcile_related(host, sweep.record, Caller(notify_timeout=0))  # ends a pending cancel
        record.refresh()
    if sweep is None:
        warnings = job_actions.resubmit(host, record, change)
    elif member:
        warnings = sweep_actions.resubmit_member(host, sweep, record, member.index, change)
    else:
        warnings = sweep_actions.resubmit(host, sweep, change, only_failed)
    if edits:
        edits.accept(is_for_all=not (sweep and (member or only_failed or adds_points)))
    note_flags(submitted, flags)
    return warnings + _reconcile_dependents(host, record)


def start(host: Host, record: Record) -> list[str]:
    """Make the first pass over a sweep, or over a job that comes after other jobs."""
    if error := first_passes(host, record, Caller(notify_timeout=0)).error:
        with_job_id = type(error)(
            f"{error}\njob {record.id} is recorded; do not submit it again: "
            f"`dunscaith wait {record.id}` carries on"
        )
        with_job_id.job_id = record.id
        raise with_job_id
    if record.state.cause is Cause.CANCELLED:
        return [f"job {record.id} is cancelled: {record.state.note}"]
    is_followed = any(each.handle for each in record.state.waiting_follow_ups)
    if record.id in host.root.stalled() and not is_followed:
        return [
            "the scheduler takes no job of yours now; this one starts when another in this root "
            f"ends, or else by a reconcile: {WATCHER_REMEDY}, or keep `dunscaith wait` running"
        ]
    return []


def _apply(
    host: Host,
    record: Record,
    to_job: Callable[[Host, Record], str | None],
    to_sweep: Callable[[Host, Sweep], str | None],
) -> str | None:
    return to_sweep(host, Sweep(host.root, record)) if record.job.sweep else to_job(host, record)


def _reconcile_dependents(host: Host, record: Record) -> list[str]:
    """Reconcile a job, its sweep and the jobs that wait for it.

    An error of the job itself is raised. The errors of the other jobs are returned as warnings.
    """
    errors = {each.record.id: each.error for each in hand_over(host, record) if each.error}
    if error := errors.pop(record.id, None):
        raise job_actions.not_yet_applied(error)
    return [
        f"job {job_id} is left to `dunscaith reconcile`: {error}"
        for job_id, error in errors.items()
    ]
