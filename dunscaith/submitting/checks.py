"""Finds what would keep a job from running on this cluster, and what to warn its owner of."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from dunscaith.adapter import Request, Scheduler, Survey
from dunscaith.engine.host import Host
from dunscaith.engine.observing.warm_start import why_cold
from dunscaith.engine.queueing.follow_up_size import NO_SIZE, least_size, partition
from dunscaith.engine.record_format import older_python
from dunscaith.engine.request import count_gpus, first_request
from dunscaith.errors import SchedulerError
from dunscaith.policy.custody import Custodian, custodian
from dunscaith.policy.grade import WATCHER_REMEDY, Capabilities
from dunscaith.records.checkpoints import real_places
from dunscaith.records.format import format_of
from dunscaith.records.job import ResolvedJob
from dunscaith.records.lookup import read_jobs
from dunscaith.records.result_file import result_path
from dunscaith.records.site import Finding, Topic, recall
from dunscaith.spec.job import Job
from dunscaith.spec.members import tell_apart
from dunscaith.spec.script import submits_itself
from dunscaith.spec.size import format_size
from dunscaith.spec.sweep import Params
from dunscaith.spec.words import Action, Cause

NO_ACCOUNTS = (
    "this cluster keeps no accounts: nobody can tell who cancelled a job, and an attempt that "
    "leaves no report becomes unknown once the scheduler forgets it"
)
SAME_JOB = (
    "this job is recovered by requeueing it, which the scheduler delays, by two minutes at most "
    "sites; `dunscaith cron install` lets it be resubmitted"
)
ONLY_A_PASS = (
    f"only a reconcile starts what waits; {WATCHER_REMEDY}, or keep `dunscaith wait` running"
)
CHEAPER_REMEDY = f"{WATCHER_REMEDY}, or name a cheaper followUpPartition in the settings"
CHEAPER = f"It runs only when an attempt cannot recover itself; to do without, {CHEAPER_REMEDY}"


def obstacles(
    host: Host, job: Job, resolved: ResolvedJob, scheduler: Scheduler, request: Request
) -> Iterator[str]:
    """Yield each reason for which the job must be refused."""
    yield from _contradictions(job, resolved)
    yield from _unknown_gpus(job, scheduler)
    resilience = resolved.resilience
    if resilience.resume_args and not resilience.hooks and resolved.hides_trainer:
        yield "only the hooks can give resumeArgs to a program in a shell or a role; turn them on"
    yield from too_old_python(host, resolved)
    if obstacle := scheduler.obstacle(request):
        yield obstacle
    elif resolved.is_deferred or resolved.revision:
        # The real sbatch comes later, when the owner is not there to see a refusal.
        with suppress(SchedulerError):
            if refusal := scheduler.refusal(request):
                yield f"the scheduler would refuse the job: {refusal}"


def too_old_python(host: Host, job: ResolvedJob) -> Iterator[str]:
    if obstacle := older_python(host, job.python, needed := format_of(job)):
        yield f"the job needs format {needed}, and {obstacle}"


def shared_result_file(
    host: Host, members: Sequence[ResolvedJob], params: Sequence[Params]
) -> Iterator[str]:
    """Yield an obstacle if two members of a sweep would write the same `resultFile`."""
    paths = (result_path(job, host.root.paths.job(str(at))) for at, job in enumerate(members))
    named, owners = {at: str(path) for at, path in enumerate(paths) if path}, dict[str, int]()
    for index, place in zip(named, real_places(named.values()), strict=True):
        if (other := owners.setdefault(place, index)) != index:
            remedy = tell_apart(params[index], params[other])
            yield f"members {other} and {index} would share the result file {place}; {remedy}"
            return


def capabilities(
    host: Host, job: ResolvedJob, scheduler: Scheduler, survey: Survey, follow_up: Finding | None
) -> Capabilities:
    """Work out what this cluster can do to recover the job, for the grading of its rules."""
    watcher = host.root.has_watcher(job.cluster)
    no_submit = None if watcher else _known_problem(host, job, Topic.SUBMIT)
    obstacle = None
    if not (job.follow_ups and job.submit_from_compute):
        obstacle = "this site allows no follow-up job"
    elif no_submit:
        obstacle = f"no job can be submitted from a compute node ({no_submit})"
    elif follow_up:
        obstacle = _follow_up_obstacle(host, job, scheduler, follow_up)
    no_requeue = _known_problem(host, job, Topic.REQUEUE)
    stands_in = obstacle and not (watcher or no_requeue) and scheduler.has_site_rules
    if obstacle and no_requeue:
        obstacle += f", and no job can be requeued ({no_requeue})"
    return Capabilities(
        accounting=survey.accounting,
        memory_enforced=survey.memory_enforced,
        never=survey.never,
        watcher=watcher,
        submit_from_compute=job.submit_from_compute and not no_submit,
        follow_up_obstacle=obstacle,
        same_job=bool(stands_in),
        takeover_obstacle=survey.takeover_obstacle,
    )


def follow_up_need(host: Host, job: ResolvedJob, scheduler: Scheduler) -> Finding | None:
    """What its follow-up job would have to ask for, if it is to have one."""
    site = replace(job.site(), has_watcher=host.root.has_watcher(job.cluster))
    if custodian(job.duties(is_deferred=job.is_deferred), site) is not Custodian.FOLLOW_UP:
        return None
    return least_size(host.root, job, scheduler)


def warnings(
    host: Host, job: ResolvedJob, survey: Survey, here: Capabilities, follow_up: Finding | None
) -> Iterator[str]:
    """Yield what the owner should know of a job that is accepted."""
    if job.same_job:
        yield f"{here.follow_up_obstacle}, so {SAME_JOB}"
    elif follow_up and follow_up.whole_nodes:
        yield f"this site gives a follow-up job a whole node. {CHEAPER}"
    if not survey.accounting:
        yield NO_ACCOUNTS
    for part in job.parts if job.resilience.preload else ():
        if reason := why_cold(job, part):
            yield f"preload has no effect, and every start is cold: {reason}"
    if job.resilience.idle_after and not count_gpus(job):
        yield "idleAfter watches GPUs, and this job asks for none; stallAfter watches its output"
    if not os.path.isdir(job.work_dir):
        yield f"workDir {job.work_dir} does not exist here; the job fails unless its nodes have it"
    if job.log_dir and not _can_be_made(Path(job.log_dir)):
        yield f"logDir {job.log_dir} cannot be written here; unless the nodes can, it gets no logs"
    if job.is_deferred and not here.watcher:
        if not here.submit_from_compute:
            yield f"no job can be submitted from a compute node, so {ONLY_A_PASS}"
        elif here.follow_up_obstacle and not here.same_job:
            yield f"{here.follow_up_obstacle}, so after the loss of a node {ONLY_A_PASS}"


def remote_dependencies(host: Host, job: ResolvedJob) -> Iterator[str]:
    """Yield an obstacle for each awaited job on another cluster, which only a watcher can see."""
    for other in read_jobs(host.root, job.earlier_ids)[0]:
        is_same_cluster = job.shares_cluster(other.job)
        if not (is_same_cluster or other.state.finished or host.root.has_watcher(job.cluster)):
            yield f"job {other.id} is on {other.job.cluster}, out of reach; {WATCHER_REMEDY}"


def broken_dependencies(host: Host, job: ResolvedJob) -> Iterator[str]:
    """Yield an obstacle for each Slurm dependency on a job that a rule may submit again.

    The dependent would start in the middle of that job's training, or never.
    """
    adapter = host.adapter(job.adapter)
    numbers = adapter.dependencies(job.options)
    if not numbers:
        return
    for other in read_jobs(host.root, host.root.markers())[0]:
        may_run_again = any(rule.action is not Action.ESCALATE for rule in other.job.rules)
        if other.state.finished or not (may_run_again and job.shares_cluster(other.job)):
            continue
        for number in {handle.id for handle in other.state.handles}.intersection(numbers):
            yield (
                f"the dependency on {number} breaks when job {other.id} is first resubmitted; "
                f"remove it, and pass --after {other.id} or --after-any {other.id}"
            )


def nodes_topics(host: Host, job: ResolvedJob, scheduler: Scheduler) -> dict[Topic, str]:
    """Return, by topic, the `about` that a probe's finding needs in order to apply to this job."""
    place = partition(host.root, job, scheduler)
    return {Topic.LAUNCH: f"{place} {job.python}".strip(), Topic.UDP: place}


def probe_obstacles(host: Host, job: ResolvedJob, scheduler: Scheduler) -> Iterator[str]:
    """Yield the obstacles that `doctor --probe` has found on the job's compute nodes."""
    for topic, about in nodes_topics(host, job, scheduler).items():
        trouble = _known_problem(host, job, topic, about)
        if trouble and (topic is Topic.LAUNCH or job.nodes + job.resilience.spare_nodes > 1):
            yield f"{trouble}; `dunscaith doctor --probe` gives the remedy, and looks again"


def _can_be_made(directory: Path) -> bool:
    nearest = next(each for each in (directory, *directory.parents) if os.path.lexists(each))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)


def _known_problem(host: Host, job: ResolvedJob, topic: Topic, about: str = "") -> str | None:
    """Return the problem that was last found under a topic, with its date, if there was one."""
    finding = recall(host.root, job.cluster, topic, about)
    return finding.dated if finding and finding.trouble else None


def _follow_up_obstacle(
    host: Host, job: ResolvedJob, scheduler: Scheduler, follow_up: Finding
) -> str | None:
    refusal = follow_up.trouble if follow_up.size == NO_SIZE else None
    if limit := scheduler.second_job_limit(first_request(job, host.root.paths)):
        refusal = limit.reason
    return refusal and f"the scheduler would refuse a follow-up job: {refusal}"


def _contradictions(job: Job, resolved: ResolvedJob) -> Iterator[str]:
    """Yield an obstacle for each key that cannot work with the rest, or lacks its library."""
    growth, notify, memory = job.resilience.grow_memory, job.resilience.notify, resolved.memory
    if growth and memory is None:
        yield "growMemory needs an amount to start from; set memory to a size, such as 64G"
    elif growth and memory and growth.max <= memory:
        yield f"growMemory's max leaves no room above memory, {format_size(memory)}; raise it"
    if notify and notify.urls and find_spec("apprise") is None:
        yield "notify's urls need Apprise; run pip install 'dunscaith[apprise]'"
    if job.launch.outputs_s3 and find_spec("boto3") is None:
        yield "uploading the outputs needs boto3; run pip install 'dunscaith[boto3]'"
    if job.script and Cause.TIME_LIMIT in resolved.policy.covered and submits_itself(job.script):
        yield (
            "the script submits itself with sbatch, so a rule for time-limit would run it twice; "
            "remove that line, or the rule"
        )
    if resolved.roles and (growth or job.resilience.spare_nodes):
        yield "growMemory and spareNodes are for nodes that are alike; remove them, or the roles"


def _unknown_gpus(job: Job, scheduler: Scheduler) -> Iterator[str]:
    wanted = {each.gpu_type for each in (job.resources, *(role for role, _ in job.roles))} - {None}
    if wanted and (known := [each.type for each in scheduler.gpus()]):
        for kind in sorted(map(str, wanted.difference(known))):
            yield f'this cluster has no GPU of type "{kind}"; it has {", ".join(known)}'
