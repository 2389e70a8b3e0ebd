"""Notifications and uploads, which can be owed even once a job has finished."""

from dunscaith.engine.delivery.notify import owed
from dunscaith.engine.delivery.upload import owes_upload
from dunscaith.records.job import ResolvedJob
from dunscaith.records.state import JobState


def owes_delivery(job: ResolvedJob, state: JobState) -> bool:
    return bool(owed(job, state)) or owes_upload(job, state)
