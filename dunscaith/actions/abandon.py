"""Gives up a failed job. This is apart from the other actions, since every supervisor loads it."""

from dunscaith.engine.delivery.upload import owes_upload
from dunscaith.records.record import Record
from dunscaith.records.secrets import remove_spent


def abandon(record: Record) -> None:
    """Remove the secrets that a failed job has kept for a resubmit."""
    remove_spent(record, owes_upload(record.job, record.state), abandoned=True)
