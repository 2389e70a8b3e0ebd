"""Build the request that an adapter submits, from a job and a recorded intent."""

from dataclasses import replace

from dunscaith.adapter import Request, Size, find_adapter
from dunscaith.engine.grace import earliest_warning
from dunscaith.records.events import Intended
from dunscaith.records.job import Part, ResolvedJob
from dunscaith.records.paths import RootPaths
from dunscaith.records.state import JobState

# So that the scheduler cuts no part of a pack's name.
LONGEST_PACK_NAME = 70


def runtime_argv(python: str, root: RootPaths, role: str, name: str) -> tuple[str, ...]:
    # -P keeps the working directory off the path, and -X utf8 the node's locale out of paths.
    return (python, "-P", "-Xutf8", "-m", "dunscaith.runtime", role, str(root.directory), name)


def count_gpus(job: ResolvedJob) -> int:
    """Count the GPUs on all of a job's nodes. A script may ask for a total and no spread."""
    total = find_adapter(job.adapter).gpus_in_all(job.options, job.nodes) if job.is_batch else None
    return total or sum(part.nodes * part.gpus_per_node for part in job.parts)


def first_request(job: ResolvedJob, root: RootPaths) -> Request:
    """Build the request of a job's first attempt, for checks that come before its record."""
    intent = Intended(token=f"{job.id}-2", spare_nodes=job.resilience.spare_nodes)
    return build_request(job, JobState(), intent, root)


def trial_follow_up(job: ResolvedJob, root: RootPaths, size: Size) -> Request:
    """Build a follow-up job's request for a dry run. It waits for no job, and is never recorded."""
    return build_request(job, JobState(), Intended(token=f"{job.id}-0", follow_up=True), root, size)


def build_request(
    job: ResolvedJob, state: JobState, intent: Intended, root: RootPaths, size: Size = Size.SMALL
) -> Request:
    submission = state.submissions.get(intent.token)
    attempt = submission.attempt if submission else max(len(state.attempts), 1)
    paths = root.job(job.id).attempt(attempt)
    follow_up = intent.follow_up
    request = Request(
        name=job.name,
        token=intent.token,
        options=job.options,
        runtime=runtime_argv(
            job.python, root, "follow-up" if follow_up else "supervise", intent.token
        ),
        sentinel=runtime_argv(job.python, root, "sentinel", intent.token),
        script=paths.follow_up_script if follow_up else paths.script,
        log=paths.follow_up_log if follow_up else paths.batch_log,
        work_dir=job.work_dir,
        follow_up=follow_up,
        command=job.command,
        nodes=job.nodes,
        spare_nodes=intent.spare_nodes,
        gpus_per_node=job.gpus_per_node,
        tasks_per_node=job.tasks_per_node,
        workers_per_node=job.workers_per_node,
        time_limit=job.time_limit,
        memory=(state.attempt.memory if state.attempts else None) or job.memory,
        requeueable=follow_up or job.requeueable,
        first=not any(each.claim for each in state.attempts),
        after=intent.after,
        after_any=() if intent.after else intent.awaits or (),
        delay_seconds=intent.delay_seconds,
        held=intent.held,
        exclude=intent.exclude,
        size=size,
        notice=None if follow_up else earliest_warning(job),
        is_batch=job.is_batch,
    )
    if size > Size.SMALL and job.roles:
        return _role(request, max(job.roles, key=lambda role: role.gpus_per_node))
    roles = () if follow_up else tuple(_role(request, role) for role in job.roles)
    return replace(request, roles=roles)


def pack_request(
    member: ResolvedJob, sweep: ResolvedJob, intent: Intended, root: RootPaths
) -> Request:
    """Build the request for a sweep's pack. `member` has the memory that it has grown to."""
    paths = root.job(sweep.id).pack(intent.token)
    return replace(
        build_request(member, JobState(), intent, root),
        name=f"{sweep.name[:LONGEST_PACK_NAME]}.pack",
        runtime=runtime_argv(sweep.python, root, "pack", intent.token),
        script=paths.script,
        log=paths.batch_log,
        command=(),
        notice=None,
        pack=intent.pack,
    )


def _role(request: Request, role: Part) -> Request:
    return replace(
        request,
        options=role.options,
        command=role.command,
        nodes=role.nodes,
        gpus_per_node=role.gpus_per_node,
        workers_per_node=role.workers_per_node,
        memory=role.memory,
    )
