"""Records on a real disk, made without a scheduler."""

from datetime import UTC, datetime

from ulid import ULID

from dunscaith.engine.draft import Draft
from dunscaith.engine.opening import open_job
from dunscaith.records.job import ResolvedJob
from dunscaith.records.root import Root


def resolved(**changes):
    job = {"id": str(ULID()), "name": "fit", "created": datetime.now(UTC), "command": ["fit"]}
    job |= {"workDir": "/", "nodes": 1, "timeLimit": "0s", "launch": {}, "resilience": {}}
    job |= {"adapter": "slurm", "cluster": "test", "options": {}, "python": "python"}
    return ResolvedJob.model_validate(job | changes)


def opened(directory, disk=None, **changes):
    root, job = Root(directory, "test", disk).open_to_act(), resolved(**changes)
    private = {root.paths.job(job.id).connection: {"PATH": "/no/slurm"}}
    return open_job(root, Draft(job, private, "", (), (), ()))
