"""Works out what submitting a job would do, and what would prevent it. Nothing is written."""

import os
import resource
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import field, replace
from pathlib import Path

from dunscaith.adapter import Adapter, Connection, Scheduler
from dunscaith.engine.host import Host
from dunscaith.engine.request import first_request
from dunscaith.errors import BadInputError
from dunscaith.frozen import frozen
from dunscaith.policy.grade import Grade, Grading
from dunscaith.records.job import Membership, Need, ResolvedJob, SweepTerms
from dunscaith.records.lookup import read_jobs
from dunscaith.records.paths import JobPaths
from dunscaith.records.secrets import ACCESS_KEY, SECRET_KEY, secret_files
from dunscaith.records.sweep import Blueprint, member_files
from dunscaith.spec.job import Job, MemberSpec, SweepSpec
from dunscaith.spec.model import Model
from dunscaith.spec.settings import Settings
from dunscaith.submitting import checks
from dunscaith.submitting.checkpoints import Use, checkpoint_obstacles
from dunscaith.submitting.examine import Examiner
from dunscaith.submitting.packing import first_pack, is_packed
from dunscaith.submitting.resolve import resolve, written_keys
from dunscaith.submitting.snapshot import Snapshot, plan_snapshot

# A job does not inherit these variables. They belong to the login host, to its shell, or to a job
# that the submitter is part of.
LOCAL_NAMES = frozenset(
    {
        *("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"),
        *("GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK", "TMPDIR", "XDG_RUNTIME_DIR"),
        *("HOSTNAME", "PWD", "OLDPWD", "SHLVL", "_", "ENVIRONMENT"),
        *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "ROLE_RANK", "ROLE_NAME"),
        *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"),
        *("MASTER_ADDR", "MASTER_PORT", "PYTHON_EXEC"),
    }
)
LOCAL_PREFIXES = ("SSH_", "DISPATCH_", "PET_", "TORCHELASTIC_", "PMI_", "PMIX_", "OMPI_COMM_")


@frozen
class Plan:
    job: ResolvedJob
    # The files of the job's private directory.
    private: Mapping[Path, Mapping[str, str]]
    script: str
    gradings: tuple[Grading, ...]
    obstacles: tuple[str, ...]
    warnings: tuple[str, ...]
    snapshot: Snapshot | None = None
    # As in `Job`.
    implied_rules: int = 0
    # From the survey of the cluster.
    signals_every_process: bool = False
    # A sweep's members, of which `script` is then the first to be queued, and the other files.
    members: Sequence[ResolvedJob] = ()
    files: Mapping[Path, bytes] = field(default_factory=dict)

    def approve(self, unenforced: Collection[int] = (), unverified: Collection[int] = ()) -> None:
        """Raise unless the job can start and each rule is enforced or has been accepted."""
        flawed = [each for each in self.gradings if each.position >= self.implied_rules]
        raise_objections(self.obstacles, flawed, len(self.job.rules), unenforced, unverified)


def raise_objections(
    obstacles: Iterable[str],
    gradings: Iterable[Grading],
    rule_count: int,
    unenforced: Collection[int],
    unverified: Collection[int],
) -> None:
    """Raise one error that lists every obstacle, and every flaw that has not been accepted.

    `unenforced` and `unverified` are the positions of the rules whose flaws the owner accepts.
    """
    accepted = {Grade.UNENFORCED: unenforced, Grade.UNVERIFIED: unverified}
    lines = list(obstacles)
    for kind, positions in accepted.items():
        beyond = [each for each in positions if not 0 <= each < rule_count]
        lines += [f"--accept-{kind} {each}: there is no rule {each}" for each in beyond]
    for each in gradings:
        lines += [
            f"rule {each.position} is {flaw.grade}: {flaw.reason}; {flaw.remedy}, or pass "
            f"--accept-{flaw.grade} {each.position}"
            for flaw in each.flaws
            if each.position not in accepted[flaw.grade]
        ]
    if lines:
        raise BadInputError("\n".join(dict.fromkeys(lines)))


def connect(
    adapter: Adapter,
    settings: Settings,
    options: Model | None = None,
    environ: Mapping[str, str] = os.environ,
) -> tuple[Connection, Scheduler]:
    """Connect to the scheduler from this shell, with a job's options or else the settings'."""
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
    after: Sequence[Need] = (),
) -> Plan:
    """Resolve a job, or each member of a sweep, and check it against the cluster."""
    adapter = host.adapter(adapter_name)
    left_out: tuple[str | Path, ...] = (host.root.paths.directory, *job.secret_files)
    left_out += tuple(filter(None, [job.launch.log_dir]))
    snapshot = plan_snapshot(job.file.work_dir or ".", left_out) if job.launch.snapshot else None
    members = job.sweep.members if job.sweep else (MemberSpec({}, job),)
    connection, scheduler = connect_all(adapter, settings, members, environ)
    examiner, jobs = Examiner(host, scheduler, is_probe), []
    for index, (params, each, _) in enumerate(members):
        resolved = resolve(each, settings, key, adapter, examiner.survey, environ)
        if index == 0 and adapter.is_singleton(resolved.options):
            after = [*after, *_namesakes(host, job.name, {need.job for need in after})]
        member = Membership(sweep="", index=index, params=dict(params)) if job.sweep else None
        resolved = resolved.model_copy(update={"after": tuple(after), "member": member})
        jobs.append(examiner.examine(each, resolved)[0])
    paths, request = host.root.paths.job(jobs[0].id), first_request(jobs[0], host.root.paths)
    rlimits = scheduler.propagated_rlimits(request)
    # A secret is not inherited, since that copy would still be there when the secret is removed.
    passed_on = _inherited_variables(environ, adapter, jobs[0].is_batch)
    variables = {k: v for k, v in passed_on.items() if k not in jobs[0].secret_names}
    inheritance = {paths.connection: connection, paths.limits: _inherited_limits(rlimits)}
    if job.script:
        inheritance[paths.script] = job.script._asdict()

    def private(each: Job) -> dict[Path, Mapping[str, str]]:
        as_written = written_keys(each, adapter, examiner.survey, environ)
        return inheritance | changeable_files(each, paths, variables, as_written)

    whole = jobs[0]
    if job.sweep:
        packed = is_packed(host, scheduler, job.sweep, jobs)
        whole = _sweeps_own_job(jobs[0], job.name, job.sweep, packed)
        request = first_pack(host, scheduler, whole, jobs) if packed else request
    uses = [Use(each.job.file.checkpoint, each.counterpart) for each in members]
    plan = Plan(
        job=whole,
        private={
            **private(job),
            **role_files(job, paths),
            **secret_files(jobs[0], paths, 1, _secrets(job)),
        },
        script=scheduler.script(request),
        gradings=tuple(examiner.gradings),
        obstacles=(
            *examiner.obstacles,
            *checks.remote_dependencies(host, whole),
            *checks.broken_dependencies(host, jobs[0]),
            *checkpoint_obstacles(host.root, whole, uses),
            *checks.shared_result_file(host, jobs, [each.params for each in members]),
            *(checks.too_old_python(host, whole) if whole.after_each else ()),
        ),
        warnings=tuple(examiner.warnings),
        snapshot=snapshot,
        implied_rules=job.implied_rules,
        signals_every_process=examiner.survey.signals_every_process,
        files={paths.source: job.source.encode()} if job.source else {},
    )
    if job.sweep is None:
        return plan
    blueprints = (
        Blueprint(params, resolved, by_name(private(each) | role_files(each, paths)), counterpart)
        for (params, each, counterpart), resolved in zip(members, jobs, strict=True)
    )
    files = member_files(paths, whole, by_name(private(job)), blueprints)
    if job.sweep.template:
        files[paths.sweep_template] = job.sweep.template.encode()
    return replace(plan, members=jobs, files={**plan.files, **files})


def _namesakes(host: Host, name: str, left_out: Collection[str]) -> list[Need]:
    """Return a need for each unfinished job or sweep that has this name."""
    others = read_jobs(host.root, host.root.markers())[0]
    return [
        Need(job=each.id, any_finish=True)
        for each in others
        if each.job.name == name and not (each.state.finished or each.id in left_out)
    ]


def changeable_files(
    job: Job, paths: JobPaths, inheritance: Mapping[str, str], as_written: Mapping[str, str]
) -> dict[Path, Mapping[str, str]]:
    """Return the private files that a change of the job replaces."""
    urls = job.resilience.notify.urls if job.resilience.notify else ()
    return {
        paths.environment: {**inheritance, **job.file.env},
        paths.notify_urls: {str(index): url for index, url in enumerate(urls)},
        paths.written: as_written,
    }


def _inherited_variables(
    environ: Mapping[str, str], adapter: Adapter, is_batch: bool
) -> dict[str, str]:
    """Return the variables that pass to a job. A script gets all of a login shell's."""
    if is_batch and not adapter.is_inside_job(environ):
        return {name: value for name, value in environ.items() if not name.startswith("DISPATCH_")}
    return {
        name: value
        for name, value in environ.items()
        if not (name in LOCAL_NAMES or name.startswith(LOCAL_PREFIXES))
        and not adapter.owns_variable(name)
    }


def _inherited_limits(names: Iterable[str]) -> dict[str, str]:
    """Return this process's umask, and its soft limits of these `adapter.RLIMITS`."""
    os.umask(umask := os.umask(0o077))  # it can be read only by setting it
    kinds = (f"RLIMIT_{name}" for name in names)
    soft = {kind: str(resource.getrlimit(getattr(resource, kind))[0]) for kind in kinds}
    return {"umask": f"{umask:03o}", **soft}


def role_files(job: Job, paths: JobPaths) -> dict[Path, Mapping[str, str]]:
    return {paths.role_environment(role.name): role.env for role, _ in job.roles}


def by_name(files: Mapping[Path, Mapping[str, str]]) -> dict[str, Mapping[str, str]]:
    return {path.name: values for path, values in files.items()}


def _secrets(job: Job) -> dict[str, str]:
    bucket = job.launch.outputs_s3
    keys = {ACCESS_KEY: bucket.access_key, SECRET_KEY: bucket.secret_key} if bucket else {}
    return {**job.launch.secrets, **keys}


def connect_all(
    adapter: Adapter, settings: Settings, members: Sequence[MemberSpec], environ: Mapping[str, str]
) -> tuple[Connection, Scheduler]:
    """Connect to the members' cluster. Raise if their options lead to more than one."""
    given = (job.options[adapter.namespace.name] for _, job, _ in members)
    options = {repr(each): each for each in given}
    (connection, scheduler), *others = (
        connect(adapter, settings, o, environ) for o in options.values()
    )
    if any(other != connection for other, _ in others):
        raise BadInputError("the members of a sweep run on one cluster; submit one for each")
    return connection, scheduler


def _sweeps_own_job(first: ResolvedJob, name: str, sweep: SweepSpec, packed: bool) -> ResolvedJob:
    """Make a sweep's own job from its first member, without what the engine would act on."""
    size = len(sweep.members)
    terms = SweepTerms(
        size=size,
        max_running=sweep.max_running,
        max_failed=sweep.max_failed,
        after_each=sweep.after_each,
        packed=packed,
    )
    quiet = first.resilience.model_copy(update={"notify": None})
    own = {"name": name, "sweep": terms, "member": None, "resilience": quiet}
    return first.model_copy(update=own | {"ttl": None, "queue": True, "checkpoint": None})
