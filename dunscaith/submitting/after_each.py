"""Reads the sweep that `--after-each` names."""

from dunscaith.errors import BadInputError
from dunscaith.records.record import Record
from dunscaith.records.root import Root
from dunscaith.records.sweep import Sweep
from dunscaith.spec.points import AfterEach


def following(root: Root, record: Record) -> AfterEach:
    """Return the override that gives a job a member for each member of this sweep."""
    if not record.refresh().attempts or record.is_pruned:
        raise BadInputError(f"sweep {record.id} has been pruned, so no member can follow it")
    if not record.job.sweep:
        member = record.job.member
        remedy = f"name its sweep, {member.sweep}, or use --after" if member else "use --after"
        raise BadInputError(f"job {record.id} ({record.job.name}) is not a sweep; {remedy}")
    sweep = Sweep(root, record)
    return AfterEach.of(sweep.id, [*map(sweep.params, range(sweep.terms.size))])
