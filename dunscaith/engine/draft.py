"""A job file resolved against this shell and this cluster. Nothing is written or submitted."""

import os
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path

from ulid import ULID

from dunscaith.adapter import Request, Scheduler, Survey
from dunscaith.engine.environment import inherited
from dunscaith.engine.host import Host
from dunscaith.engine.lookup import read_jobs
from dunscaith.engine.request import build_request
from dunscaith.errors import BadInputError
from dunscaith.policy.grade import Capabilities, Grade, Grading, grade
from dunscaith.policy.rules import UNSUPERVISED
from dunscaith.records.events import Intended
from dunscaith.records.job import ResolvedJob, TorchrunWiring
from dunscaith.records.state import JobState
from dunscaith.spec.extensions import Resilience
from dunscaith.spec.job import Job
from dunscaith.spec.settings import Settings
from dunscaith.spec.size import format_size

NO_ACCOUNTS = (
    "this cluster keeps no accounts: nobody can tell who cancelled a job, and an attempt that "
    "leaves no report becomes unknown once the scheduler forgets it"
)


@dataclass(frozen=True)
class Draft:
    job: ResolvedJob
    # The files of the job's private directory.
    private: Mapping[Path, Mapping[str, str]]
    script: str
    gradings: tuple[Grading, ...]
    obstacles: tuple[str, ...]
    warnings: tuple[str, ...]

    def approve(self, unenforced: Collection[int] = (), unverified: Collection[int] = ()) -> None:
        """Raise unless the job can start and each rule is enforced or has been accepted."""
        accepted = {Grade.UNENFORCED: unenforced, Grade.UNVERIFIED: unverified}
        lines = list(self.obstacles)
        for kind, positions in accepted.items():
            beyond = [each for each in positions if not 0 <= each < len(self.gradings)]
            lines += [f"--accept-{kind} {each}: there is no rule {each}" for each in beyond]
        for each in self.gradings:
            lines += [
                f"rule {each.position} is {flaw.grade}: {flaw.reason}; {flaw.remedy}, or pass "
                f"--accept-{flaw.grade} {each.position}"
                for flaw in each.flaws
                if each.position not in accepted[flaw.grade]
            ]
        if lines:
            raise BadInputError("\n".join(lines))


def draft(
    host: Host,
    job: Job,
    settings: Settings,
    key: str | None,
    adapter_name: str,
    environ: Mapping[str, str] = os.environ,
) -> Draft:
    adapter, file, plan = host.adapter(adapter_name), job.file, job.plan
    connection = adapter.locate(environ, job.options[adapter.namespace.name], settings.transport)
    options, memory = adapter.resolve(job.options[adapter.namespace.name], environ)
    scheduler = adapter.connect(connection, None, os.geteuid())
    survey = scheduler.survey()
    resolved = ResolvedJob(
        id=str(ULID()),
        name=job.name,
        created=datetime.now(UTC),
        key=key,
        command=plan.command,
        env_names=tuple(file.env),
        work_dir=_work_dir(file.work_dir),
        nodes=file.nodes,
        gpus_per_node=file.gpus_per_node,
        tasks_per_node=plan.tasks_per_node,
        workers_per_node=plan.workers_per_node,
        torchrun=TorchrunWiring(**asdict(plan.torchrun)) if plan.torchrun else None,
        time_limit=file.time_limit,
        memory=memory,
        checkpoint=file.checkpoint,
        rules=file.recovery.rules,
        launch=job.launch,
        resilience=_without_secrets(job.resilience),
        adapter=adapter_name,
        cluster=survey.cluster,
        options={**survey.options, **options},
        python=settings.python or sys.executable,
        rendezvous_host=settings.rendezvous_host,
        follow_ups=settings.follow_ups,
        submit_from_compute=settings.submit_from_compute,
        kill_wait=survey.kill_wait,
    )
    paths, request = host.root.paths.job(resolved.id), _request(host, resolved)
    urls = job.resilience.notify.urls if job.resilience.notify else ()
    return Draft(
        job=resolved,
        private={
            paths.environment: inherited(environ, adapter.owns_variable) | dict(file.env),
            paths.connection: connection,
            paths.notify_urls: {str(index): url for index, url in enumerate(urls)},
        },
        script=scheduler.script(request),
        gradings=grade(resolved.policy, _capabilities(host, resolved, scheduler, survey)),
        obstacles=(*_obstacles(job, memory), *filter(None, [scheduler.obstacle(request)])),
        warnings=tuple(_warnings(host, resolved, survey)),
    )


def _work_dir(given: str | None) -> str:
    path = str(Path(given or ".").absolute())
    if any("\ud800" <= character <= "\udfff" for character in path):
        raise BadInputError("the path of the working directory is not UTF-8; rename it")
    return path


def _without_secrets(resilience: Resilience) -> Resilience:
    notify = resilience.notify and resilience.notify.model_copy(update={"urls": ()})
    return resilience.model_copy(update={"notify": notify})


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
