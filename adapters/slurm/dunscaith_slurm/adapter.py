"""The Slurm adapter's options, variables, logs and steps: all that needs no controller."""

import shutil
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path

from dunscaith.adapter import (
    Adapter,
    Allocation,
    Connection,
    Handle,
    Options,
    RankVariables,
    Request,
    Resources,
    ScriptJob,
    ScriptStart,
    ScriptWarning,
    Shape,
)
from dunscaith.errors import BadInputError, SchedulerError
from dunscaith.imports import with_own_path
from dunscaith.policy.evidence import Sign
from dunscaith.spec.model import Model
from dunscaith.spec.namespace import Namespace
from dunscaith.spec.resources import HIGHEST_PRIORITY
from dunscaith.spec.size import ALL
from dunscaith_slurm import arguments, logs, packs, resizing, script, variables
from dunscaith_slurm.batch import directives, reading, start
from dunscaith_slurm.commands import CLUSTER, Commands
from dunscaith_slurm.hostlist import expand
from dunscaith_slurm.options import SINGLETON, SlurmOptions, SlurmSettings
from dunscaith_slurm.scheduler import SlurmScheduler
from dunscaith_slurm.stored import read_options
from dunscaith_slurm.transport import TRANSPORTS, VARIABLE, check_pyslurm

# Slurm's commands see these and no other variable, since about 200 others change what they do.
KEPT_VARIABLES = (
    *("PATH", "LD_LIBRARY_PATH", "HOME", "USER", "LOGNAME", "PYTHONUSERBASE"),
    *("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET"),
)
NICE_STEP = 100


class SlurmAdapter(Adapter):
    namespace = Namespace("slurm", SlurmOptions, SlurmSettings, reading.read_keys)
    rank_variables = RankVariables(
        task="SLURM_PROCID",
        local_task="SLURM_LOCALID",
        node_rank="SLURM_NODEID",
        node="SLURMD_NODENAME",
        launcher_address="SLURM_LAUNCH_NODE_IPADDR",
        job_id="SLURM_JOB_ID",
        cpus="SLURM_CPUS_ON_NODE",
        copies=variables.COPIES,
        member_copies=variables.MEMBER_COPIES,
        shares=variables.SHARES,
        job_name="SLURM_JOB_NAME",
        restart_count="SLURM_RESTART_COUNT",
        submit_host="SLURM_SUBMIT_HOST",
        step_guard=variables.STEP_GUARD,
    )
    crontab = "scrontab"
    survives_first_node = True

    def crontab_directives(self, options: Model) -> list[str]:
        return script.scrontab_directives(read_options(_stored(_settings(options), "memory")))

    def locate(self, environ: Mapping[str, str], options: Model, transport: str) -> Connection:
        if transport not in TRANSPORTS:
            raise BadInputError(f"the settings' transport must be {' or '.join(TRANSPORTS)}")
        settings = _settings(options)
        names = (*KEPT_VARIABLES, *settings.keep_env)
        connection = with_own_path({}) | {name: environ[name] for name in names if name in environ}
        # A relative entry would mean something else to cron.
        path = [each for each in environ.get("PATH", "").split(":") if each.startswith("/")]
        connection["PATH"] = ":".join(path)
        if not shutil.which("sbatch", path=connection["PATH"]):
            raise SchedulerError(
                "no cluster adapter: sbatch is not on PATH; run this on a Slurm login node, "
                "or try the job here with --adapter local"
            )
        if "SLURM_CONF" in connection:
            connection["SLURM_CONF"] = str(Path(connection["SLURM_CONF"]).absolute())
        if transport == "pyslurm":
            check_pyslurm(Commands(connection, None))
        named = {CLUSTER: settings.cluster} if settings.cluster else {}
        return connection | named | {VARIABLE: transport}

    def resolve(
        self, options: Model, environ: Mapping[str, str], resources: Resources, priority: int | None
    ) -> tuple[Options, int | None]:
        settings = _settings(options)
        given = {key: getattr(resources, key) for key in Resources.model_fields}
        if priority and (qos := settings.priority_qos.get(str(priority))):
            given["qos"] = qos
        elif priority:
            # Only an administrator may go below 0, so that is the highest.
            given["nice"] = (HIGHEST_PRIORITY - priority) * NICE_STEP
        settings = settings.model_copy(update={k: v for k, v in given.items() if v is not None})
        for key in ("account", "partition", "qos"):
            name = f"SBATCH_{key.upper()}"
            if getattr(settings, key) is None and (value := environ.get(name, "").strip()):
                if not value.isprintable():
                    raise BadInputError(f"${name} holds a control character; unset it")
                settings = settings.model_copy(update={key: value})
        # These are kept as options, which every release knows how to pass on.
        extra = arguments.min_time_option(settings)
        if settings.memory == ALL:
            extra.append(script.ALL_MEMORY)
        settings = settings.model_copy(update={"sbatch_args": (*settings.sbatch_args, *extra)})
        if settings.memory == ALL:
            return _stored(settings, "memory"), None
        return _stored(settings), settings.memory

    def fit(self, options: Options, shape: Shape) -> tuple[Options, int]:
        settings, gpus = (directives if shape.is_batch else arguments).fit(
            read_options(options), shape
        )
        kept = {key: value for key, value in options.items() if key != "directives"}
        return {**kept, **settings.model_dump(mode="json", exclude_defaults=True)}, gpus

    def pack_obstacle(self, member: Request) -> str | None:
        return packs.obstacle(member)

    def wants_own_job(self, options: Options, text: str) -> bool:
        return packs.wants_own_job(options, text)

    def member_variables(self, sweep: str, index: int, deadline: datetime | None) -> dict[str, str]:
        return packs.member_variables(sweep, index, deadline)

    def named(self, srun: Sequence[str], name: str) -> list[str]:
        return [*srun, f"--job-name={name}"]

    def is_singleton(self, options: Options) -> bool:
        return SINGLETON in read_options(options).directives

    def script_warning(self, options: Options) -> ScriptWarning | None:
        return directives.warning(read_options(options))

    def as_settings(self, options: Options) -> Options:
        settings_keys, others = dict(options), []
        for each in read_options(options).sbatch_args:
            if each == script.ALL_MEMORY:
                settings_keys["memory"] = ALL
            elif found := script.MIN_TIME.fullmatch(each):
                settings_keys["minTime"] = f"{found[1]}m"
            else:
                others.append(each)
        return {**settings_keys, "sbatchArgs": [*others]} if "sbatchArgs" in options else options

    def ask_for_memory(self, options: Options, mebibytes: int | None, cpus: int = 0) -> str | None:
        return resizing.ask_for_memory(read_options(options), mebibytes, cpus)

    def names_memory(self, options: Options) -> bool:
        return resizing.names_memory(read_options(options))

    def ask_for_cpus(self, options: Options, count: int) -> str | None:
        return resizing.ask_for_cpus(read_options(options), count)

    def gpus_in_all(self, options: Options, nodes: int) -> int | None:
        return directives.gpus_in_all(read_options(options), nodes)

    def takes_gpu_count(self, options: Options) -> bool:
        return resizing.takes_gpu_count(read_options(options))

    def shortest_time(self, options: Options) -> timedelta:
        found = filter(None, map(script.MIN_TIME.fullmatch, read_options(options).sbatch_args))
        return timedelta(minutes=next((int(each[1]) for each in found), 0))

    def dependencies(self, options: Options) -> list[str]:
        return arguments.dependencies(read_options(options))

    def connect(self, connection: Connection, cluster: str | None, uid: int) -> SlurmScheduler:
        kept = dict(connection)
        transport = TRANSPORTS[kept.pop(VARIABLE, "commands")]
        return SlurmScheduler(Commands(kept, cluster), uid, transport)

    def owns_variable(self, name: str) -> bool:
        return name.startswith(variables.PREFIXES)

    def is_inside_job(self, environ: Mapping[str, str]) -> bool:
        return "SLURM_JOB_ID" in environ

    def read_batch_log(self, text: str, job: str, restarts: int) -> tuple[tuple[Sign, ...], str]:
        return logs.read_batch_log(text, job, restarts)

    def read_step_log(self, text: str) -> tuple[tuple[Sign, ...], str]:
        return logs.read_step_log(text)

    def is_transient(self, step_log: str) -> bool:
        return logs.TRANSIENT_REFUSAL.search(step_log) is not None

    def lacks_room(self, step_log: str) -> bool:
        return logs.NO_ROOM.search(step_log) is not None

    def allocation(self, environ: Mapping[str, str], cluster: str) -> Allocation:
        if "SLURM_JOB_ID" not in environ:
            raise SchedulerError("this script runs only as a Slurm job")
        here = environ.get("SLURM_CLUSTER_NAME", cluster)
        return Allocation(
            Handle(id=environ["SLURM_JOB_ID"], cluster=None if here == cluster else here),
            int(environ.get("SLURM_RESTART_COUNT", 0)),
            environ["SLURMD_NODENAME"],
            expand(environ.get("SLURM_JOB_NODELIST", "")),
        )

    def step(
        self,
        srun: Sequence[str],
        attempt: int,
        nodes: Sequence[str],
        environ: Mapping[str, str],
    ) -> tuple[list[str], dict[str, str]]:
        program, *options = srun
        place = (f"--job-name=attempt-{attempt}", f"--nodelist={','.join(nodes)}")
        argv = [program, *place, *options, "--"]
        return argv, variables.for_step(environ, options)

    def script_start(self, job: ScriptJob) -> ScriptStart:
        return start.script_start(job)

    def no_kill(self, srun: Sequence[str]) -> list[str]:
        return [*srun, "--no-kill"]

    def node_step(
        self, srun: Sequence[str], name: str, nodes: Sequence[str], environ: Mapping[str, str]
    ) -> tuple[list[str], dict[str, str]]:
        # Of an option that is given twice, srun takes the last.
        shape = (f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}")
        own = (f"--job-name={name}", *script.NODE_STEP, *script.SHARED_STEP)
        return self.step([*srun, *shape, *own], 0, nodes, environ)


def _settings(options: Model) -> SlurmSettings:
    return SlurmSettings().overlaid(options)


def _stored(settings: SlurmSettings, *without: str) -> Options:
    """Return the options for the record. The cluster is left out, since the connection has it."""
    left_out = {"cluster", "min_time", *without}
    return settings.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude=left_out)
