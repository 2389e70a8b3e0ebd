"""All that submitting a job would do, and what stands in its way. Nothing is written yet."""

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path

from dunscaith.adapter import Adapter, Request, Scheduler, Survey
from dunscaith.engine.host import Host
from dunscaith.engine.request import build_request
from dunscaith.errors import BadInputError
from dunscaith.policy.grade import Capabilities, Grade, Grading, grade
from dunscaith.policy.rules import UNSUPERVISED
from dunscaith.records.events import Intended
from dunscaith.records.job import ResolvedJob
from dunscaith.records.lookup import read_jobs
from dunscaith.records.paths import JobPaths
from dunscaith.records.secrets import ACCESS_KEY, SECRET_KEY, secret_files
from dunscaith.records.state import JobState
from dunscaith.spec.job import Job
from dunscaith.spec.settings import Settings
from dunscaith.spec.size import format_size
from dunscaith.submit.environment import inherited
from dunscaith.submit.resolve import resolve
from dunscaith.submit.snapshot import Snapshot, plan_snapshot

NO_ACCOUNTS = (
    "this cluster keeps no accounts: nobody can tell who cancelled a job, and an attempt that "
    "leaves no report becomes unknown once the scheduler forgets it"
)
# So that it is the ttl that ends a job, and not the time limit that was made from it.
TTL_MARGIN = timedelta(minutes=1)


@dataclass(frozen=True)
class Plan:
    job: ResolvedJob
    # The files of the job's private directory.
    private: Mapping[Path, Mapping[str, str]]
    script: str
    gradings: tuple[Grading, ...]
    obstacles: tuple[str, ...]
    warnings: tuple[str, ...]
    snapshot: Snapshot | None = None
    flaws_are_accepted: bool = False

    def approve(self, unenforced: Collection[int] = (), unverified: Collection[int] = ()) -> None:
        """Raise unless the job can start and each rule is enforced or has been accepted."""
        accepted = {Grade.UNENFORCED: unenforced, Grade.UNVERIFIED: unverified}
        lines = list(self.obstacles)
        for kind, positions in accepted.items():
            beyond = [each for each in positions if not 0 <= each < len(self.gradings)]
            lines += [f"--accept-{kind} {each}: there is no rule {each}" for each in beyond]
        for each in () if self.flaws_are_accepted else self.gradings:
            lines += [
                f"rule {each.position} is {flaw.grade}: {flaw.reason}; {flaw.remedy}, or pass "
                f"--accept-{flaw.grade} {each.position}"
                for flaw in each.flaws
                if each.position not in accepted[flaw.grade]
            ]
        if lines:
            raise BadInputError("\n".join(lines))


def make_plan(
    host: Host,
    job: Job,
    settings: Settings,
    key: str | None,
    adapter_name: str,
    environ: Mapping[str, str] = os.environ,
) -> Plan:
    adapter = host.adapter(adapter_name)
    left_out: tuple[str | Path, ...] = (host.root.paths.directory, *job.secret_files)
    snapshot = plan_snapshot(job.file.work_dir or ".", left_out) if job.launch.snapshot else None
    connection = adapter.locate(environ, job.options[adapter.namespace.name], settings.transport)
    scheduler = adapter.connect(connection, None, os.geteuid())
    survey = scheduler.survey()
    resolved = resolve(job, settings, key, adapter, survey, environ)
    if resolved.ttl and not resolved.time_limit:
        longest = scheduler.longest_time(_request(host, resolved))
        limit = min(resolved.ttl + TTL_MARGIN, longest or timedelta.max)
        resolved = resolved.model_copy(update={"time_limit": limit})
    paths, request = host.root.paths.job(resolved.id), _request(host, resolved)
    gradings = grade(resolved.policy, _capabilities(host, resolved, scheduler, survey))
    flaws = [flaw for each in gradings for flaw in each.flaws if job.rules_are_implied]
    doubts = dict.fromkeys(f"a failure may go unrecovered: {flaw.reason}" for flaw in flaws)
    return Plan(
        job=resolved,
        private={paths.connection: connection, **_private(job, resolved, paths, adapter, environ)},
        script=scheduler.script(request),
        gradings=gradings,
        obstacles=(
            *_obstacles(job, resolved.memory),
            *_unknown_gpus(job, scheduler),
            *filter(None, [scheduler.obstacle(request)]),
        ),
        warnings=(*_warnings(host, resolved, survey), *doubts),
        snapshot=snapshot,
        flaws_are_accepted=job.rules_are_implied,
    )


def _private(
    job: Job, resolved: ResolvedJob, paths: JobPaths, adapter: Adapter, environ: Mapping[str, str]
) -> dict[Path, Mapping[str, str]]:
    secrets, bucket = dict(job.launch.secrets), job.launch.outputs_s3
    if bucket:
        secrets |= {ACCESS_KEY: bucket.access_key, SECRET_KEY: bucket.secret_key}
    # The submitter's copy of a secret would outlast the secret.
    environment = {
        name: value
        for name, value in inherited(environ, adapter.owns_variable).items()
        if name not in resolved.secret_names
    }
    urls = job.resilience.notify.urls if job.resilience.notify else ()
    return {
        paths.environment: environment | dict(job.file.env),
        paths.notify_urls: {str(index): url for index, url in enumerate(urls)},
        **{paths.role_environment(role.name): role.env for role, _ in job.roles},
        **secret_files(resolved, paths, 1, secrets),
    }


def _request(host: Host, job: ResolvedJob, follow_up: bool = False) -> Request:
    spares = job.resilience.spare_nodes
    intent = Intended(token=f"{job.id}-2", follow_up=follow_up, spare_nodes=spares)
    return build_request(job, JobState(), intent, host.root.paths)


def _capabilities(
    host: Host, job: ResolvedJob, scheduler: Scheduler, survey: Survey
) -> Capabilities:
    watcher, obstacle = host.root.has_watcher(), None
    if not (job.follow_ups and job.submit_from_compute):
        obstacle = "this site allows no follow-up job"
    elif not watcher and any(UNSUPERVISED.intersection(rule.on) for rule in job.rules):
        refusal = scheduler.obstacle(_request(host, job, follow_up=True))
        obstacle = refusal and f"the scheduler would refuse a follow-up job ({refusal})"
    return Capabilities(
        accounting=survey.accounting,
        memory_enforced=survey.memory_enforced,
        never=survey.never,
        watcher=watcher,
        submit_from_compute=job.submit_from_compute,
        follow_up_obstacle=obstacle,
    )


def _obstacles(job: Job, memory: int | None) -> Iterator[str]:
    growth, notify = job.resilience.grow_memory, job.resilience.notify
    if growth and memory is None:
        yield "growMemory needs an amount to start from; set memory in the adapter's extension"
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


def _warnings(host: Host, job: ResolvedJob, survey: Survey) -> Iterator[str]:
    if not survey.accounting:
        yield NO_ACCOUNTS
    if not os.path.isdir(job.work_dir):
        yield f"workDir {job.work_dir} does not exist here; the job fails unless its nodes have it"
    if job.checkpoint:
        for other in read_jobs(host.root, host.root.markers())[0]:
            same = (other.job.checkpoint or "").rstrip("/") == job.checkpoint.rstrip("/")
            if same and not other.state.finished:
                yield f"job {other.id} is unfinished and has the same checkpoint, {job.checkpoint}"
