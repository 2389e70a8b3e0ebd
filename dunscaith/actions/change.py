"""Records a change of a job, for its next attempt."""

from collections.abc import Mapping

from dunscaith.engine.host import Host
from dunscaith.engine.record_format import append, raise_format
from dunscaith.errors import BadInputError, DunscaithError
from dunscaith.policy.evidence import Actor
from dunscaith.records.events import Changed
from dunscaith.records.job import ResolvedJob
from dunscaith.records.paths import revised
from dunscaith.records.record import Record
from dunscaith.records.secrets import remove_spent, store
from dunscaith.spec.words import State
from dunscaith.submitting.revise import Reviser, Revision


def revise_job(record: Record, reviser: Reviser) -> Revision:
    """Apply a change to the job's latest revision, and return the result. Nothing is written."""
    job, paths = record.next_job, record.paths
    if job.service:
        raise BadInputError(f"job {record.id} is a replica; launch its manifest again")
    if not reviser.touches(job):
        return Revision(job, {}, "")
    private: dict[str, Mapping[str, str]] = {}
    script = [paths.script] if job.launch.script else []
    for path in (paths.environment, paths.notify_urls, paths.written, *script):
        # A job of release 0.1 has only its resolved command, and not the keys as they were written.
        is_absent = path == paths.written and not record.disk.modified(revised(path, job.revision))
        private[path.name] = {} if is_absent else record.read_revised(path, job)
    revision = reviser.revise(job, private, job.member.params if job.member else {})
    hold = record.state.hold
    if hold and hold.actor is Actor.ADMINISTRATOR and revision.job.allocation != job.allocation:
        raise DunscaithError(f"an administrator holds job {record.id}; ask them to release it")
    return revision


def record_change(
    host: Host, record: Record, revision: Revision, secrets: Mapping[str, str], now: bool
) -> None:
    """Append the `changed` event, after writing the revision's private files and the secrets.

    The revision must have been made from the record as it was last read. Raise if another change
    has been recorded since. `now` starts the next attempt at once.
    """
    old, new = record.next_job, revision.job
    is_live = not record.state.finished
    renewed = [f"secrets {name}" for name in secrets if is_live and name in old.secret_names]
    summary = ", ".join(filter(None, [revision.summary, *renewed]))
    if not (summary or (is_live and (now or secrets))):
        return
    event = Changed(
        job=new if revision.summary else old,
        summary=summary,
        reallocates=old.allocation != new.allocation and not old.sweep,
        sets_memory=old.memory != new.memory,
        now=now,
        newly_notified=tuple(
            each for each in _notified_states(new) if each not in _notified_states(old)
        ),
    )
    while not raise_format(host, record, event):
        pass
    for name, values in revision.private.items() if revision.summary else ():
        record.write_private(revised(record.paths.private / name, new.revision), values)
    if is_live and secrets:
        store(record, new, record.state.first_attempt, secrets)
    while record.next_job.revision == old.revision:
        if append(host, record, event):
            if is_live and record.state.finished and not old.sweep:
                remove_spent(record, uploading=True)
            return
    raise DunscaithError(f"another change of job {record.id} came first; look, and try again")


def _notified_states(job: ResolvedJob) -> tuple[State, ...]:
    topics = job.resilience.notify.on if job.resilience.notify else ()
    return tuple(each for each in topics if isinstance(each, State))
