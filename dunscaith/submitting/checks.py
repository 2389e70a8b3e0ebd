"""What stands in a job's way on this cluster, and what its owner should be warned of."""

import os
from collections.abc import Iterator
from importlib.util import find_spec

from dunscaith.adapter import Request, Scheduler, Survey
from dunscaith.engine.format import older_python
from dunscaith.engine.host import Host
from dunscaith.engine.request import first_request
from dunscaith.policy.grade import Capabilities
from dunscaith.policy.rules import UNSUPERVISED
from dunscaith.records.format import format_of
from dunscaith.records.job import ResolvedJob
from dunscaith.records.lookup import read_jobs
from dunscaith.spec.job import Job
from dunscaith.spec.size import format_size

NO_ACCOUNTS = (
    "this cluster keeps no accounts: nobody can tell who cancelled a job, and an attempt that "
    "leaves no report becomes unknown once the scheduler forgets it"
)


def obstacles(
    host: Host, job: Job, resolved: ResolvedJob, scheduler: Scheduler, request: Request
) -> Iterator[str]:
    yield from _contradictions(job, resolved.memory)
    yield from _unknown_gpus(job, scheduler)
    if obstacle := older_python(host, resolved.python, needed := format_of(resolved)):
        yield f"the job needs format {needed}, and {obstacle}"
    if obstacle := scheduler.obstacle(request):
        yield obstacle


def capabilities(
    host: Host, job: ResolvedJob, scheduler: Scheduler, survey: Survey
) -> Capabilities:
    watcher, obstacle = host.root.has_watcher(), None
    if not (job.follow_ups and job.submit_from_compute):
        obstacle = "this site allows no follow-up job"
    elif not watcher and any(UNSUPERVISED.intersection(rule.on) for rule in job.rules):
        refusal = scheduler.obstacle(first_request(job, host.root.paths, follow_up=True))
        obstacle = refusal and f"the scheduler would refuse a follow-up job ({refusal})"
    return Capabilities(
        accounting=survey.accounting,
        memory_enforced=survey.memory_enforced,
        never=survey.never,
        watcher=watcher,
        submit_from_compute=job.submit_from_compute,
        follow_up_obstacle=obstacle,
    )


def warnings(host: Host, job: ResolvedJob, survey: Survey) -> Iterator[str]:
    if not survey.accounting:
        yield NO_ACCOUNTS
    if not os.path.isdir(job.work_dir):
        yield f"workDir {job.work_dir} does not exist here; the job fails unless its nodes have it"
    if job.checkpoint:
        for other in read_jobs(host.root, host.root.markers())[0]:
            same = (other.job.checkpoint or "").rstrip("/") == job.checkpoint.rstrip("/")
            if same and not other.state.finished:
                yield f"job {other.id} is unfinished and has the same checkpoint, {job.checkpoint}"


def _contradictions(job: Job, memory: int | None) -> Iterator[str]:
    growth, notify = job.resilience.grow_memory, job.resilience.notify
    if growth and memory is None:
        yield "growMemory needs an amount to start from; set memory to a size, such as 64G"
    elif growth and memory and growth.max <= memory:
        yield f"growMemory's max leaves no room above memory, {format_size(memory)}; raise it"
    if notify and notify.urls and find_spec("apprise") is None:
        yield "notify's urls need Apprise; run pip install 'dunscaith[apprise]'"
    if job.launch.outputs_s3 and find_spec("boto3") is None:
        yield "uploading the outputs needs boto3; run pip install 'dunscaith[boto3]'"
    if job.roles and (growth or job.resilience.spare_nodes):
        yield "growMemory and spareNodes are for nodes that are alike; remove them, or the roles"


def _unknown_gpus(job: Job, scheduler: Scheduler) -> Iterator[str]:
    wanted = {each.gpu_type for each in (job.resources, *(role for role, _ in job.roles))} - {None}
    if wanted and (known := [each.type for each in scheduler.gpus()]):
        for kind in sorted(map(str, wanted.difference(known))):
            yield f'this cluster has no GPU of type "{kind}"; it has {", ".join(known)}'
