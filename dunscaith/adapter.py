"""The base classes that a scheduler's adapter implements, their types, and the look-up by name.

An `Adapter` knows a kind of scheduler and needs no connection. A `Scheduler` talks to one cluster.
A method that is not abstract has the default of a scheduler without that feature.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import field
from datetime import datetime, timedelta
from enum import Enum, IntEnum, auto
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import cast

from pydantic import JsonValue

from dunscaith.errors import SchedulerError
from dunscaith.frozen import frozen
from dunscaith.policy.custody import SubmitLimit as SubmitLimit
from dunscaith.policy.evidence import Actor, Sign
from dunscaith.policy.packing import Pack as Pack
from dunscaith.policy.packing import Room as Room
from dunscaith.records.events import Handle as Handle
from dunscaith.records.events import Rebuff as Rebuff
from dunscaith.records.job import Mount as Mount
from dunscaith.records.job import ScriptWarning as ScriptWarning
from dunscaith.records.root import TOKEN as TOKEN
from dunscaith.spec.model import Model
from dunscaith.spec.namespace import Namespace
from dunscaith.spec.resources import Resources as Resources
from dunscaith.spec.words import Cause

DEFAULT_ADAPTER = "slurm"
# The limits of a process that can pass to a job, as the module `resource` names them.
RLIMITS = ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "RSS", "STACK")

Options = Mapping[str, JsonValue]
"""A job's settings for one adapter, as the record stores them."""

Connection = Mapping[str, str]
"""The variables that the scheduler's commands need. They may hold a secret."""


class Phase(Enum):
    PENDING = auto()
    RUNNING = auto()
    ENDING = auto()  # told to end, and its processes may still be alive
    ENDED = auto()
    UNRECOGNISED = auto()


class Size(IntEnum):
    """How much a follow-up job asks for: the least with which the site lets it start."""

    SMALL = 0
    ONE_GPU = 1  # and the job's constraint
    ONE_NODE = 2  # as the job asks for each of its own, and for as long
    ALL_NODES = 3


@frozen
class Run:
    """One run of one of the scheduler's jobs, as its queue or its accounts show it."""

    handle: Handle
    token: str
    phase: Phase
    # The scheduler's own word for the state.
    state: str
    restarts: int = 0
    # With roles, those of each in turn. Two roles may share one.
    nodes: tuple[str, ...] = ()
    # Why it is pending, in plain words, and whether waiting cannot cure that.
    reason: str = ""
    blocked: bool = False
    # The scheduler has tried to start it, and found no room.
    passed_over: bool = False
    holder: Actor | None = None
    signs: tuple[Sign, ...] = ()
    # About the run before the latest restart.
    earlier_signs: tuple[Sign, ...] = ()
    # When it ended, or when its time is up.
    end: datetime | None = None
    # What was last given to `leave_note`.
    note: str = ""
    # By its name, which a job of the user's may have too.
    is_pack: bool = False


@frozen
class Request:
    """One submission, with everything that goes into its script."""

    name: str
    token: str
    options: Options
    # The runtime's argv. A supervisor reads NUL-terminated words on its stdin. For each part they
    # are how many follow, the command that starts its step, `--`, and its own command.
    runtime: tuple[str, ...]
    script: Path
    log: Path
    work_dir: str
    # A follow-up's runtime is started again for as long as it fails, and its log may be away.
    follow_up: bool = False
    command: tuple[str, ...] = ()
    nodes: int = 1
    spare_nodes: int = 0
    gpus_per_node: int = 0
    tasks_per_node: int = 1
    workers_per_node: int = 1
    time_limit: timedelta = timedelta()
    memory: int | None = None
    requeueable: bool = False
    # No attempt has started yet, so the user's own conditions for starting still apply.
    first: bool = True
    after: Handle | None = None
    delay_seconds: int = 0
    held: bool = False
    exclude: tuple[str, ...] = ()
    # Each is this request with a role's own shape. They start and end together.
    roles: tuple["Request", ...] = ()
    # Of a follow-up.
    size: Size = Size.SMALL
    # In place of `after`: it starts when any of these has ended.
    after_any: tuple[Handle, ...] = ()
    # The runtime would like SIGURG this long before the time limit, wherever that has moved to.
    notice: timedelta | None = None
    # With spares, the argv that every node runs when it stops hearing from the first. It is to
    # exit when its stdin has something to read again.
    sentinel: tuple[str, ...] = ()
    # The command runs once, as a batch script. It is to have the submitter's `variables`.
    is_batch: bool = False
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    # The job is this pack, and the shape above is that of one of its members.
    pack: Pack | None = None

    @property
    def parts(self) -> tuple["Request", ...]:
        return self.roles or (self,)


@frozen
class Shape:
    """What the job file makes of one part's nodes."""

    nodes: int
    spare_nodes: int
    gpus_per_node: int
    tasks_per_node: int
    workers_per_node: int
    # Nothing but `gpus_per_node` says how many workers its launcher starts.
    worker_for_each_gpu: bool
    is_batch: bool = False


@frozen
class ScriptJob:
    """A batch job whose command is about to start."""

    options: Options
    # The variables of dunscaith's own batch script, and those with which it was submitted.
    environ: Mapping[str, str]
    connection: Connection
    # The submitter's variables, and those that the job and dunscaith set.
    inherited: Mapping[str, str]
    given: Mapping[str, str]
    # The id of the sweep that it is a member of.
    sweep: str = ""
    # Whether it runs in a pack, and on which node.
    is_packed: bool = False
    node: str = ""
    # Where its script was when it was submitted.
    path: str = ""


@frozen
class ScriptStart:
    """What the scheduler itself would have given a batch job's command."""

    variables: Mapping[str, str]
    # The paths of its `input`, `output` and `error`, where it has named them.
    files: Mapping[str, str] = field(default_factory=dict)
    appends: bool = False
    # In a pack, the variables that it is to copy, each with the variable of its step that has it.
    from_step: Mapping[str, str] = field(default_factory=dict)
    # How it starts steps, if it can. `node.batch.relay` and `node.batch.monitor` describe the keys.
    steps: Mapping[str, JsonValue] = field(default_factory=dict)
    # By program, regular expressions and their replacements, for its "arguments" and its "output".
    rewrites: Mapping[str, Mapping[str, Mapping[str, str]]] = field(default_factory=dict)


@frozen
class ExecStep:
    """One more process on a node of a running job."""

    handle: Handle
    node: str
    # The position of the role whose share of the node it uses.
    role: int | None = None
    terminal: bool = False
    # For a scheduler that starts containers by itself.
    image: str | None = None
    mounts: tuple[Mount, ...] = ()
    work_dir: str = "/"
    # A container of this name is unpacked only once on the node, and stays there.
    container: str | None = None


@frozen
class Gpus:
    """The GPUs of one type. `free` leaves out those of nodes that are down."""

    type: str
    most_per_node: int
    total: int
    free: int
    partitions: tuple[str, ...]


class SubmitError(Exception):
    def __init__(self, rebuff: Rebuff, message: str) -> None:
        super().__init__(message)
        self.rebuff = rebuff


@frozen
class DryRun:
    """The scheduler's answer to a request that is only tested, as by `sbatch --test-only`."""

    refusal: str | None = None
    # The job would be given whole nodes, however little it asks for.
    whole_nodes: bool = False


@frozen
class Shortfall:
    """A rule of the site that an accepted job does not meet, so that it would never start."""

    reason: str
    # If False, the scheduler may yet round the request up, or go by another rule.
    is_certain: bool


@frozen
class Survey:
    """What a cluster is like."""

    cluster: str
    accounting: bool
    memory_enforced: bool
    # Seconds between the scheduler's last warning and its kill.
    kill_wait: int
    version: str
    # The causes that cannot occur here.
    never: frozenset[Cause] = frozenset()
    # What the adapter has learnt of the site, to be kept under each job's own options.
    options: Options = field(default_factory=dict)
    # Its own signals go to each of a task's processes, and not to the first alone.
    signals_every_process: bool = False
    # Why no step can start in a job that has lost its first node, where none can.
    takeover_obstacle: str | None = None


@frozen
class Allocation:
    """The run that this process is part of."""

    handle: Handle
    restarts: int
    node: str
    # All that it began with, spares included, if the scheduler says.
    nodes: tuple[str, ...] = ()


@frozen
class RankVariables:
    """The names under which a task finds its place."""

    task: str
    local_task: str
    node_rank: str
    node: str
    launcher_address: str
    job_id: str = ""
    # The number of CPUs that the task's step has on its node.
    cpus: str = ""
    # Variables that the command gets from another one: whole, or as its share of a node's count.
    copies: Mapping[str, str] = field(default_factory=dict)
    member_copies: Mapping[str, str] = field(default_factory=dict)  # in a pack
    shares: Mapping[str, str] = field(default_factory=dict)
    # Variables that would describe one submission or step, and are set for the whole job instead.
    job_name: str = ""
    restart_count: str = ""
    submit_host: str = ""
    # Variables that keep a task other than the first from starting a step on the whole job.
    step_guard: Mapping[str, str] = field(default_factory=dict)


# The names of the steps of a supervisor's successor, of the sentinels, and of a pack's other nodes.
SUCCESSORS_STEP, SENTINELS_STEP, PACK_STEP = "supervisor", "sentinel", "pack"


class Scheduler(ABC):
    """One user's view of one cluster. A call that gets no usable answer raises SchedulerError."""

    # Whether a site can limit what is submitted, so that a requeue may have to replace a new job.
    has_site_rules = False

    # The cluster

    @abstractmethod
    def survey(self) -> Survey: ...

    @abstractmethod
    def confirm(self) -> None:
        """Raise unless this host reaches the cluster that the job was submitted to."""

    def configured_cluster(self) -> str | None:
        """Return the cluster that this host's own files name, without calling the scheduler."""
        return None

    def gpus(self) -> list[Gpus]:
        return []

    def constraints(self) -> list[str]:
        """Return the node features that a job could ask for."""
        return []

    # A request, before it is submitted

    @abstractmethod
    def obstacle(self, request: Request) -> str | None:
        """Return why the request would never start, even if it were accepted."""

    @abstractmethod
    def usable_nodes(self, request: Request) -> list[str]:
        """Return the nodes that are up and could run the request, less any that it names."""

    def longest_time(self, request: Request) -> timedelta | None:
        """Return the longest time limit that the request may have, if there is one."""
        return None

    def partition(self, request: Request) -> str:
        """Return the partition that the request names, without calling the scheduler."""
        return ""

    def propagated_rlimits(self, request: Request) -> Collection[str]:
        """Return the `RLIMITS` that a task would get from its submitter, and not from its node."""
        return RLIMITS

    def dry_run(self, request: Request) -> DryRun:
        """Test a request without submitting it."""
        return DryRun()

    def refusal(self, request: Request) -> str | None:
        """Return why the request would be refused, now and also once all nodes are up."""
        return None

    def submit_limit(self, request: Request) -> SubmitLimit | None:
        """Return the limit that keeps this host from submitting the request now.

        Neither a lack of nodes nor a transient error is a limit.
        """
        return None

    def second_job_limit(self, request: Request) -> SubmitLimit | None:
        """Return the limit that would refuse any second job while this one is queued."""
        return None

    @abstractmethod
    def script(self, request: Request) -> str: ...

    @abstractmethod
    def submit(self, request: Request) -> Handle:
        """Submit the script that lies at `request.script`, or raise SubmitError."""

    # Questions about jobs

    @abstractmethod
    def queue(self, cluster: str | None) -> list[Run]:
        """Return the user's jobs that bear a token, including those that ended lately."""

    @abstractmethod
    def accounts(
        self, handles: Collection[Handle], names: Mapping[str, str], age: timedelta
    ) -> list[Run] | None:
        """Return every run of these jobs of one cluster, or None where no accounts are kept.

        With no handles, search for the tokens in `names` that are at most `age` old. `names` maps
        each token to its job name.
        """

    def shortfall(self, handle: Handle) -> Shortfall | None:
        """Return the rule of the site that keeps a pending job from ever starting."""
        return None

    def estimated_start(self, handle: Handle) -> datetime | None:
        return None

    def launch_signs(self, run: Run) -> tuple[Sign, ...]:
        """Return what the nodes say of a run that was cancelled before its script started."""
        return ()

    def batch_host(self, handle: Handle) -> str | None:
        """Return the node on which a running job's script was started, even if it is lost."""
        return None

    def steps(self, handle: Handle) -> Mapping[str, Collection[str]]:
        """Return the nodes of a job's running steps, by name. Empty if the scheduler cannot say."""
        return {}

    # Packs

    def pack_room(self, member: Request) -> Room | None:
        """Return how many members like this the site can run, or None if it has no packs."""
        return None

    def is_draining(self, node: str) -> bool:
        return False

    def member_srun(self, member: Request, pack: Pack, allocation: Allocation) -> list[str]:
        """Return the argv of srun for a member, with its share of this node of a running pack."""
        raise SchedulerError("this scheduler has no packs")

    # Changes to jobs

    @abstractmethod
    def cancel(self, handle: Handle) -> None: ...

    @abstractmethod
    def hold(self, handle: Handle) -> None: ...

    @abstractmethod
    def release(self, handle: Handle) -> None: ...

    @abstractmethod
    def requeue(self, handle: Handle) -> None: ...

    @abstractmethod
    def forbid_requeue(self, handle: Handle) -> None: ...

    def allow_requeue(self, handle: Handle) -> None:
        """Make a job requeueable, or raise."""
        raise SchedulerError(f"job {handle.id} cannot be requeued")

    def amend(self, handle: Handle, request: Request) -> None:
        """Give a pending job the request's memory and excluded nodes, where that can be done."""
        return

    @abstractmethod
    def await_any(self, handle: Handle, others: Sequence[Handle]) -> None:
        """Replace the `after_any` of a pending job. Raise if it has started."""

    def leave_note(self, run: Run, name: str, roles: int, note: str) -> None:
        """Store a short note with a job, in the queue and in the accounts, or raise.

        `name` and `roles` are as in the job's request. The note is a URL's query string.
        """
        raise SchedulerError("this scheduler keeps no notes")

    @abstractmethod
    def exec_step(self, step: ExecStep) -> tuple[list[str], dict[str, str]]:
        """Return the argv and the environment that start the step. The caller adds its command."""


class Adapter(ABC):
    """What can be known of a kind of scheduler without a connection to a cluster."""

    namespace: Namespace
    rank_variables: RankVariables
    # The command that edits the user's crontab, or the scheduler's replacement for it.
    crontab = "crontab"
    # Whether an allocation with spare nodes goes on when its first node is lost.
    survives_first_node = False

    # On the login node

    def crontab_directives(self, options: Model) -> list[str]:
        """Return the lines that go before an entry in `crontab`."""
        return []

    @abstractmethod
    def locate(self, environ: Mapping[str, str], options: Model, transport: str) -> Connection:
        """Find the scheduler from this shell, or raise SchedulerError."""

    @abstractmethod
    def connect(self, connection: Connection, cluster: str | None, uid: int) -> Scheduler: ...

    @abstractmethod
    def owns_variable(self, name: str) -> bool:
        """Tell whether a variable is the scheduler's, and so must not pass on to another job."""

    def is_inside_job(self, environ: Mapping[str, str]) -> bool:
        """Tell whether these are the variables of one of the scheduler's jobs."""
        return any(map(self.owns_variable, environ))

    # A job's options

    def resolve(
        self, options: Model, environ: Mapping[str, str], resources: Resources, priority: int | None
    ) -> tuple[Options, int | None]:
        """Return a job's options for the record, and the mebibytes a node that they ask for."""
        return {}, None

    def fit(self, options: Options, shape: Shape) -> tuple[Options, int]:
        """Reconcile stored options with a part's shape, and return them with its GPUs a node.

        Raise BadInputError if the two contradict each other.
        """
        return options, shape.gpus_per_node

    def as_settings(self, options: Options) -> Options:
        """Turn stored options back into the adapter's section of the settings."""
        return options

    def dependencies(self, options: Options) -> list[str]:
        """Return the ids of the scheduler's jobs that the user's own options wait for."""
        return []

    def ask_for_memory(self, options: Options, mebibytes: int | None, cpus: int = 0) -> str | None:
        """Return the KEY=VALUE that asks for this much memory a node. None asks for all."""
        return None

    def names_memory(self, options: Options) -> bool:
        """Tell whether a job asks for memory, where it could have left that to the site."""
        return False

    def ask_for_cpus(self, options: Options, count: int) -> str | None:
        """Return the KEY=VALUE that gives a job only so many CPUs a node, if one does."""
        return None

    def gpus_in_all(self, options: Options, nodes: int) -> int | None:
        """Return the GPUs of a script on so many nodes, unless it has a count for each node."""
        return None

    def takes_gpu_count(self, options: Options) -> bool:
        """Tell whether a new `gpusPerNode` would agree with a job's options."""
        return False

    def shortest_time(self, options: Options) -> timedelta:
        """Return the shortest time limit that agrees with the options."""
        return timedelta()

    def pack_obstacle(self, member: Request) -> str | None:
        """Return the option that keeps a job from running as a step of a pack, if it has one."""
        return None

    def wants_own_job(self, options: Options, text: str) -> bool:
        """Tell whether a job with this script or command is packed only if its owner says so."""
        return False

    def is_singleton(self, options: Options) -> bool:
        """Tell whether a batch job is to wait for the unfinished jobs that have its name."""
        return False

    def script_warning(self, options: Options) -> ScriptWarning | None:
        """Return the signal that a batch job's own options ask for before its time limit."""
        return None

    # Logs

    @abstractmethod
    def read_batch_log(self, text: str, job: str, restarts: int) -> tuple[tuple[Sign, ...], str]:
        """Return the signs in one run's part of a batch log, and the rest of that part."""

    @abstractmethod
    def read_step_log(self, text: str) -> tuple[tuple[Sign, ...], str]:
        """Return the signs in the output of a step's srun, and the rest of it."""

    def is_transient(self, step_log: str) -> bool:
        """Tell whether a step was refused for a reason that may soon be gone."""
        return False

    def lacks_room(self, step_log: str) -> bool:
        """Tell whether a member's step was given up, since other steps held what it needs."""
        return False

    # Inside an allocation

    @abstractmethod
    def allocation(self, environ: Mapping[str, str], cluster: str) -> Allocation: ...

    @abstractmethod
    def step(
        self,
        srun: Sequence[str],
        attempt: int,
        nodes: Sequence[str],
        environ: Mapping[str, str],
    ) -> tuple[list[str], dict[str, str]]:
        """Return the argv and the environment that start one part's tasks.

        The caller adds the task's own command.
        """

    @abstractmethod
    def node_step(
        self, srun: Sequence[str], name: str, nodes: Sequence[str], environ: Mapping[str, str]
    ) -> tuple[list[str], dict[str, str]]:
        """Do as `step` does, for one process on each node, whose failure ends no other."""

    def script_start(self, job: ScriptJob) -> ScriptStart:
        return ScriptStart({**job.environ, **job.inherited, **job.given})

    def named(self, srun: Sequence[str], name: str) -> list[str]:
        """Add a name for the step to the argv of srun, in place of the one that `step` gives."""
        return [*srun]

    def member_variables(self, sweep: str, index: int, deadline: datetime | None) -> dict[str, str]:
        """Return the scheduler's variables that must describe a packed member, and not its pack."""
        return {}

    def no_kill(self, srun: Sequence[str]) -> list[str]:
        """Add to the argv of srun what lets tasks survive another node's failure: `--no-kill`."""
        return [*srun]


@cache
def find_adapter(name: str) -> Adapter:
    if name == DEFAULT_ADAPTER:  # it comes with dunscaith, and a search reads every package
        return cast(Adapter, import_module(f"dunscaith_{name}").ADAPTER)
    from importlib.metadata import entry_points

    for entry in entry_points(group="dunscaith.adapters", name=name):
        adapter: Adapter = entry.load()
        return adapter
    installed = " or ".join(adapter_names())
    raise SchedulerError(f'no cluster adapter: none called "{name}" is installed; use {installed}')


def adapter_names() -> list[str]:
    from importlib.metadata import entry_points

    return sorted(entry_points(group="dunscaith.adapters").names)


def namespaces() -> Iterator[Namespace]:
    """The extensions of all installed adapters, loaded only if they are asked for."""
    for name in adapter_names():
        yield find_adapter(name).namespace
