"""Resolves a job against this shell, the settings and this cluster, as the record keeps it."""

import json
import sys
from collections.abc import Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from ulid import ULID

from dunscaith.adapter import Adapter, Shape, Survey
from dunscaith.errors import BadInputError
from dunscaith.policy.rules import Resilience, Rule
from dunscaith.records.job import (
    Destination,
    LauncherWiring,
    Part,
    ResolvedJob,
    Server,
    Start,
    TorchrunWiring,
)
from dunscaith.spec.job import Job
from dunscaith.spec.launchers.plan import LaunchPlan
from dunscaith.spec.resources import Resources
from dunscaith.spec.script import stored_name
from dunscaith.spec.settings import Settings
from dunscaith.submitting.containers import containers, locate_image

# The keys of `resilience` that may hold a secret, and so go to a private file.
PRIVATE_KEYS = {"notify": {"urls"}}


def resolve(
    job: Job,
    settings: Settings,
    key: str | None,
    adapter: Adapter,
    survey: Survey,
    environ: Mapping[str, str],
) -> ResolvedJob:
    file, launch, bucket = job.file, job.launch, job.launch.outputs_s3

    def part(
        role: str, plan: LaunchPlan, nodes: int, gpus: int, image: str | None, size: Resources
    ) -> Part:
        given = job.options[adapter.namespace.name]
        options, memory = adapter.resolve(given, environ, size, launch.priority)
        if role or not job.roles:
            counts = (plan.tasks_per_node, plan.workers_per_node, plan.worker_for_each_gpu)
            shape = Shape(nodes, job.resilience.spare_nodes, gpus, *counts, launch.is_batch)
            options, gpus = adapter.fit(options, shape)
        return Part(
            role=role,
            command=plan.command,
            nodes=nodes,
            gpus_per_node=gpus,
            tasks_per_node=plan.tasks_per_node,
            workers_per_node=plan.workers_per_node,
            torchrun=TorchrunWiring(**asdict(plan.torchrun)) if plan.torchrun else None,
            launcher=LauncherWiring(**asdict(plan.launcher)) if plan.launcher else None,
            image=locate_image(image, settings.images),
            memory=memory,
            options={**survey.options, **options},
        )

    image = None if job.roles else launch.image
    whole = part("", job.plan, file.nodes, file.gpus_per_node, image, job.resources)
    start = launch.model_dump(include=set(Start.model_fields), by_alias=False)
    return ResolvedJob(
        **dict(whole),
        id=str(ULID()),
        name=job.name,
        description=launch.description,
        created=datetime.now(UTC),
        key=key,
        roles=tuple(
            part(role.name, plan, role.replicas, role.gpus_per_node or 0, role.image, role)
            for role, plan in job.roles
        ),
        env_names=tuple(file.env),
        secret_names=tuple(
            {**launch.secrets, **dict.fromkeys(job.server.key_names if job.server else ())}
        ),
        work_dir=_absolute(file.work_dir),
        log_dir=launch.log_dir and _absolute(launch.log_dir),
        stays_up=job.stays_up,
        snapshot=launch.snapshot,
        containers=containers(job, settings),
        upload=Destination(url=bucket.url, region=bucket.region) if bucket else None,
        server=job.server and Server.model_validate(job.server.model_dump()),
        time_limit=file.time_limit,
        ttl=launch.ttl,
        queue=launch.queue,
        debug=launch.debug,
        checkpoint=file.checkpoint,
        rules=tuple(Rule.model_validate(rule.model_dump()) for rule in file.recovery.rules),
        launch=Start(**start, script=job.script and stored_name(job.script.path)),
        script_warning=adapter.script_warning(whole.options),
        resilience=Resilience.model_validate(job.resilience.model_dump(exclude=PRIVATE_KEYS)),
        adapter=adapter.namespace.name,
        cluster=survey.cluster,
        python=settings.python or sys.executable,
        rendezvous_host=settings.rendezvous_host,
        follow_ups=settings.follow_ups,
        submit_from_compute=settings.submit_from_compute,
        kill_wait=survey.kill_wait,
    )


def written_keys(
    job: Job, adapter: Adapter, survey: Survey, environ: Mapping[str, str]
) -> dict[str, str]:
    """Return, as JSON and as the user wrote them, the keys that `resolve` rewrites.

    A later change starts from these.
    """
    given, file = job.options[adapter.namespace.name], job.file
    options = adapter.resolve(given, environ, job.resources, job.launch.priority)[0]
    keys = file.model_dump(include={"command", "gpus_per_node", "procs_per_node"})
    return {
        k: json.dumps(v) for k, v in (keys | {"options": {**survey.options, **options}}).items()
    }


def _absolute(given: str | None) -> str:
    path = str(Path(given or ".").absolute())
    if any("\ud800" <= character <= "\udfff" for character in path):
        raise BadInputError("the path of the working directory is not UTF-8; rename it")
    return path
