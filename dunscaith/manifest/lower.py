"""Converts a manifest's keys to those of a job file."""

import re
from collections.abc import Iterable, Mapping
from math import ceil

from dunscaith.manifest.model import Manifest, ManifestRole, Sizing
from dunscaith.spec.built_in import LAUNCH, RESILIENCE
from dunscaith.spec.extensions import Resilience
from dunscaith.spec.job import Job, JobFile
from dunscaith.spec.launch import DEFAULT_DEBUG, Launch, Role
from dunscaith.spec.launchers.plan import LaunchPlan
from dunscaith.spec.namespace import Namespace
from dunscaith.spec.resources import Resources
from dunscaith.spec.rules import Recovery, Rule
from dunscaith.spec.settings import Settings
from dunscaith.spec.words import Action, Cause

FAILURES = (
    *(Cause.NON_ZERO_EXIT, Cause.OUT_OF_MEMORY, Cause.LAUNCH_FAILED, Cause.NODE_LOST),
    *(Cause.PREEMPTED, Cause.TIME_LIMIT, Cause.UNKNOWN),
)
# An image may have no bash.
IN_ANY_IMAGE = 'command -v bash >/dev/null && exec bash -E -c "$0"; exec sh -ec "$0"'
_SAME_KEYS = (
    *("description", "env_file", "secrets_file", "secrets", "volumes", "share", "outputs"),
    *("outputs_s3", "ttl", "queue", "priority"),
)


def launch(manifest: Manifest, settings: Settings) -> Launch:
    """Return the `launch` extension that a manifest describes, with the settings' defaults."""
    defaults = Launch().overlaid(settings.section(LAUNCH))
    image = manifest.image or defaults.image or settings.images.default
    given = {key: getattr(manifest, key) for key in _SAME_KEYS if key in manifest.model_fields_set}
    lowered = {
        "launcher": None,
        "image": image,
        "snapshot": manifest.workdir is not None,
        "debug": (defaults.debug or DEFAULT_DEBUG) if manifest.debug else None,
        "roles": tuple(_role(manifest, role, image) for role in manifest.roles),
    }
    return defaults.model_copy(update=given | lowered)


def job(
    manifest: Manifest,
    name: str,
    env: Mapping[str, str],
    launch: Launch,
    namespaces: Iterable[Namespace],
    settings: Settings,
) -> Job:
    """Return the job that the keys common to all kinds of manifest describe."""
    gpus = manifest.resources.gpu.number if manifest.resources.gpu else 0
    roles = tuple((role, plan(role.command, role.gpus_per_node or 0)) for role in launch.roles)
    first = roles[0][1] if roles else plan(shell(manifest.run, launch.image), gpus)
    restarts = manifest.max_restarts
    rules = [Rule(on=FAILURES, action=Action.RESUBMIT, budget=restarts)] if restarts else []
    file = JobFile(
        name=name,
        command=first.command,
        work_dir=manifest.workdir,
        nodes=sum(role.replicas for role in launch.roles) or manifest.nodes,
        gpus_per_node=gpus,
        recovery=Recovery(rules=tuple(rules)),
    )
    return Job(
        # A value from a flag was validated with the rest of the manifest.
        file=file.model_copy(update={"env": env}),
        launch=launch,
        resilience=Resilience().overlaid(settings.section(RESILIENCE)),
        options={each.name: settings.section(each) for each in namespaces},
        plan=first,
        name=name,
        resources=_resources(manifest.resources),
        roles=roles,
        implied_rules=len(rules),
    )


def shell(run: str | None, image: str | None) -> tuple[str, ...]:
    """Return the command that runs `run`, and stops at the first of its lines that fails."""
    text = run or ":"
    if image:
        return ("sh", "-c", IN_ANY_IMAGE, text)
    # runtime/shell/failures.bash knows a `run` by its -E, which a lone command does not need.
    return ("bash", "-E", "-c", text) if re.search(r"[;|\n]", text) else ("bash", "-c", text)


def plan(command: tuple[str, ...], gpus: int) -> LaunchPlan:
    """Plan one task on each node, with a worker for each GPU in case the command calls torchrun."""
    return LaunchPlan(command, 1, gpus or 1, None)


def _role(manifest: Manifest, role: ManifestRole, image: str | None) -> Role:
    sizing, image = manifest.resources.overlaid(role.resources), role.image or image
    return Role(
        name=role.name,
        command=shell(role.run or manifest.run, image),
        replicas=role.replicas,
        gpus_per_node=sizing.gpu.number if sizing.gpu else 0,
        env=role.env,
        image=image,
        **dict(_resources(sizing)),
    )


def _resources(sizing: Sizing) -> Resources:
    return Resources(
        gpu_type=sizing.gpu.type if sizing.gpu else None,
        cpus_per_node=ceil(sizing.cpu) if sizing.cpu else None,
        memory=ceil(sizing.memory * 1024) if sizing.memory else None,
    )
