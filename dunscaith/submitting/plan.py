"""All that submitting a job would do, and what stands in its way. Nothing is written yet."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from dunscaith.adapter import Adapter, Connection, Scheduler
from dunscaith.engine.host import Host
from dunscaith.engine.request import first_request
from dunscaith.errors import BadInputError
from dunscaith.policy.grade import Grade, Grading, grade
from dunscaith.records.job import ResolvedJob
from dunscaith.records.paths import JobPaths
from dunscaith.records.secrets import ACCESS_KEY, SECRET_KEY, secret_files
from dunscaith.site_rules import LIMITS, Governed
from dunscaith.spec.job import Job
from dunscaith.spec.model import Model
from dunscaith.spec.settings import Settings
from dunscaith.submitting import checks
from dunscaith.submitting.environment import inherited, limits
from dunscaith.submitting.resolve import resolve
from dunscaith.submitting.snapshot import Snapshot, plan_snapshot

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


def connect(
    adapter: Adapter,
    settings: Settings,
    options: Model | None = None,
    environ: Mapping[str, str] = os.environ,
) -> tuple[Connection, Scheduler]:
    """From this shell, with a job's options or else those of the settings."""
    options = options or settings.section(adapter.namespace)
    connection = adapter.locate(environ, options, settings.transport)
    return connection, adapter.connect(connection, None, os.geteuid())


def make_plan(
    host: Host,
    job: Job,
    settings: Settings,
    key: str | None,
    adapter_name: str,
    environ: Mapping[str, str] = os.environ,
    is_probe: bool = False,
) -> Plan:
    adapter = host.adapter(adapter_name)
    left_out: tuple[str | Path, ...] = (host.root.paths.directory, *job.secret_files)
    snapshot = plan_snapshot(job.file.work_dir or ".", left_out) if job.launch.snapshot else None
    connection, scheduler = connect(adapter, settings, job.options[adapter.namespace.name], environ)
    survey = scheduler.survey()
    resolved = resolve(job, settings, key, adapter, survey, environ)
    paths, request = host.root.paths.job(resolved.id), first_request(resolved, host.root.paths)
    if resolved.ttl and not resolved.time_limit:
        limit = min(resolved.ttl + TTL_MARGIN, scheduler.longest_time(request) or timedelta.max)
        resolved = resolved.model_copy(update={"time_limit": limit})
    follow_up = checks.follow_up_need(host, resolved, scheduler)
    here = checks.capabilities(host, resolved, scheduler, survey, follow_up)
    if here.same_job and resolved.policy.wants_follow_up:
        resolved = resolved.model_copy(update={"same_job": True})
    request, gradings = first_request(resolved, host.root.paths), grade(resolved.policy, here)
    passed = scheduler.passed_limits(request) if isinstance(scheduler, Governed) else LIMITS
    inheritance = {paths.connection: connection, paths.limits: limits(passed)}
    probed = () if is_probe else checks.probed(host, resolved, scheduler)
    flaws = [flaw for each in gradings for flaw in each.flaws if job.rules_are_implied]
    doubts = dict.fromkeys(f"a failure may go unrecovered: {flaw.reason}" for flaw in flaws)
    return Plan(
        job=resolved,
        private={**inheritance, **_private(job, resolved, paths, adapter, environ)},
        script=scheduler.script(request),
        gradings=gradings,
        obstacles=(*checks.obstacles(host, job, resolved, scheduler, request), *probed),
        warnings=(*checks.warnings(host, resolved, survey, here, follow_up), *doubts),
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
