"""What can be owed for a job besides its recovery, even once it has finished."""

from dunscaith.engine.notify import owed
from dunscaith.engine.upload import owes_upload
from dunscaith.records.job import ResolvedJob
from dunscaith.records.state import JobState


def owes_errands(job: ResolvedJob, state: JobState) -> bool:
    return bool(owed(job, state)) or owes_upload(job, state)
