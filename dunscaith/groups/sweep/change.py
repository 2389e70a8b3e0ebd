"""Changes a sweep: its limits, the members that have a job, and those that have none yet."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from dunscaith.actions.change import record_change, revise_job
from dunscaith.engine.host import Host
from dunscaith.errors import BadInputError
from dunscaith.groups.sweep.members import fence_slots
from dunscaith.records.job import ResolvedJob, SweepTerms
from dunscaith.records.paths import revised
from dunscaith.records.record import Record, new_nonce
from dunscaith.records.secrets import drop_own, secret_names
from dunscaith.records.sweep import Blueprint, Sweep, member_files
from dunscaith.spec.reading.document import Document
from dunscaith.spec.reading.layers import Override, node_of
from dunscaith.spec.sweep import SweepLimits
from dunscaith.spec.template import Template
from dunscaith.submitting.create import write_files
from dunscaith.submitting.new_members import read_template
from dunscaith.submitting.revise import Change, Reviser, Revision

_LIMITS = ("extensions", "sweep")
# How many differences the summary of a change names at most.
_MOST_PHRASES = 9


def change_members(
    host: Host, sweep: Sweep, chosen: Collection[int], change: Change, now: bool = False
) -> list[str]:
    """Change the sweep's limits and the chosen members, and return the warnings.

    Every member is checked before any is changed.
    """
    if not (change.overrides or change.secrets or change.script or now):
        return []
    limits, change = split_limits(change)
    reviser = Reviser(host, sweep.record, change)
    terms, blueprints, phrases = changed_terms(sweep, limits), [], dict[str, None]()
    for index in range(sweep.terms.size):
        blueprints.append(blueprint := sweep.blueprint(index))
        if index in chosen:
            new = reviser.revise(blueprint.job, blueprint.private, blueprint.params)
            blueprints[-1] = blueprint._replace(job=new.job, private=new.private)
            phrases |= dict.fromkeys(new.summary.split(", "))
            if member := sweep.member(index):
                revise_job(member, reviser)  # only for its checks
    warnings = reviser.approve()
    # The record must stay as old as the blueprints, so a second copy is read.
    current = Sweep(host.root, host.root.record(sweep.id))
    if terms.max_failed != sweep.terms.max_failed and current.refresh().is_given_up(sweep.terms):
        warnings.append("the members that maxFailed has cancelled run only after resubmit --failed")
    phrases |= {f"{each.path[-1]} {each.node.written}": None for each in limits}
    summary = ", ".join([*filter(None, phrases)][:_MOST_PHRASES])
    job, revision = next_revision(sweep, terms, change), None
    if summary:
        revision, template = job.revision, read_template(sweep)
        template = template and template.after(change.overrides, len(chosen) == terms.size)
        write_revision(sweep, revision, blueprints, template)
    record_change(host, sweep.record, Revision(job, {}, summary), change.secrets, False)
    fence_slots(sweep)
    for member in filter(None, map(sweep.member, chosen)):
        drop_own(member, change.secrets)
        if not (revision and _opened_with(member, revision)):
            record_change(host, member, revise_job(member, reviser), change.secrets, now)
    return warnings


def _opened_with(member: Record, revision: str) -> bool:
    return member.job.member is not None and member.job.member.revision == revision


def split_limits(change: Change) -> tuple[list[Override], Change]:
    """Return the overrides of the sweep's own keys, and the rest of the change."""
    limits = [each for each in change.overrides if each.path[:2] == _LIMITS]
    others = [each for each in change.overrides if each not in limits]
    return limits, replace(change, overrides=others)


def next_revision(sweep: Sweep, terms: SweepTerms, change: Change) -> ResolvedJob:
    """Return the sweep's own job with these terms, the change's secrets and a new revision."""
    old = sweep.record.next_job
    names = (*old.secret_names, *sorted(change.secrets.keys() - secret_names(old)))
    return old.model_copy(update={"revision": new_nonce(), "sweep": terms, "secret_names": names})


def write_revision(
    sweep: Sweep, revision: str, members: Sequence[Blueprint], template: Template | None
) -> None:
    """Write the files of a revision, which count only once an event names it."""
    record = sweep.record
    files = member_files(record.paths, record.job_at(0), sweep.private, members)
    files |= {record.paths.sweep_template: template.encode()} if template else {}
    write_files(record, {revised(path, revision): data for path, data in files.items()})


def changed_terms(sweep: Sweep, limits: Sequence[Override]) -> SweepTerms:
    """Apply overrides of maxRunning and maxFailed, checked as a job file's would be."""
    given = sweep.terms.model_dump(include={"max_running", "max_failed"})
    document = Document(
        "sweep", sweep.id, node_of({"extensions": [{"namespace": "sweep", **given}]})
    )
    document.lay(limits)
    checked = document.check(SweepLimits, ("extensions", 0), besides=["namespace"])
    document.finish()
    if checked.pack not in (None, sweep.terms.packed):
        raise BadInputError("pack cannot be changed once a sweep is submitted; submit a new one")
    return sweep.terms.model_copy(update=checked.model_dump(by_alias=False, exclude={"pack"}))
