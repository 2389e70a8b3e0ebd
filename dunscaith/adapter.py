"""The protocol that a scheduler implements, and its look-up."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import Enum, IntEnum, auto
from functools import cache
from pathlib import Path
from typing import Protocol, runtime_checkable

from pydantic import JsonValue

from dunscaith.errors import SchedulerError
from dunscaith.policy.evidence import Actor, Sign
from dunscaith.records.events import Handle as Handle
from dunscaith.records.events import Rebuff as Rebuff
from dunscaith.records.job import Mount as Mount
from dunscaith.records.root import TOKEN as TOKEN
from dunscaith.spec.launch import Resources as Resources
from dunscaith.spec.model import Model
from dunscaith.spec.namespace import Namespace
from dunscaith.spec.words import Cause

DEFAULT_ADAPTER = "slurm"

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


@dataclass(frozen=True)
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


@dataclass(frozen=True)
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
    # In place of `after`: it starts when any of these has ended. Only a `Rewaiter` is given them.
    after_any: tuple[Handle, ...] = ()
    # The runtime would like SIGURG this long before the time limit, wherever that has moved to.
    notice: timedelta | None = None
    # With spares, the argv that every node runs when it stops hearing from the first. It is to
    # exit when its stdin has something to read again.
    sentinel: tuple[str, ...] = ()

    @property
    def parts(self) -> tuple["Request", ...]:
        return self.roles or (self,)


@dataclass(frozen=True)
class Shape:
    """What the job file makes of one part's nodes."""

    nodes: int
    spare_nodes: int
    gpus_per_node: int
    tasks_per_node: int
    workers_per_node: int
    # Nothing but `gpus_per_node` says how many workers its launcher starts.
    worker_for_each_gpu: bool


@dataclass(frozen=True)
class Visit:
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


@dataclass(frozen=True)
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


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Allocation:
    """The run that this process is part of."""

    handle: Handle
    restarts: int
    node: str
    # All that it began with, spares included, if the scheduler says.
    nodes: tuple[str, ...] = ()


@dataclass(frozen=True)
class RankVariables:
    """The names under which a task finds its place."""

    task: str
    local_task: str
    node_rank: str
    node: str
    launcher_address: str
    # Variables that the command gets from another one: whole, or as its share of a node's count.
    copies: Mapping[str, str] = field(default_factory=dict)
    shares: Mapping[str, str] = field(default_factory=dict)
    # Variables that would describe one submission or step, and are set for the whole job instead.
    job_name: str = ""
    restart_count: str = ""
    submit_host: str = ""


# The names of the steps of a supervisor's successor, and of the sentinels.
SUCCESSORS_STEP, SENTINELS_STEP = "supervisor", "sentinel"


class Scheduler(Protocol):
    """One user's view of one cluster. A call that gets no usable answer raises SchedulerError."""

    def survey(self) -> Survey: ...

    def confirm(self) -> None:
        """Raise unless this host reaches the cluster that the job was submitted to."""

    def obstacle(self, request: Request) -> str | None:
        """Why the request would never start, even if it were accepted."""

    def usable_nodes(self, request: Request) -> list[str]:
        """The nodes that are up and could carry the request."""

    def longest_time(self, request: Request) -> timedelta | None:
        """The longest time limit that the request may have, if there is one."""

    def gpus(self) -> list[Gpus]: ...

    def visit(self, visit: Visit) -> tuple[list[str], dict[str, str]]:
        """The argv, short of the visitor's own, and the environment that start it."""

    def script(self, request: Request) -> str: ...

    def submit(self, request: Request) -> Handle:
        """Submit the script that lies at `request.script`, or raise SubmitError."""

    def queue(self, cluster: str | None) -> list[Run]:
        """The user's jobs that bear a token, including those that ended lately."""

    def accounts(
        self, handles: Collection[Handle], names: Mapping[str, str], age: timedelta
    ) -> list[Run] | None:
        """Every run of these jobs of one cluster, or None where no accounts are kept.

        With no handles, searches for tokens that are at most `age` old. `names` gives each one's
        job name.
        """

    def launch_signs(self, run: Run) -> tuple[Sign, ...]:
        """What its nodes say of a run that was cancelled before its script started."""

    def batch_host(self, handle: Handle) -> str | None:
        """Return the node on which a running job's script was started, even if it is lost."""

    def steps(self, handle: Handle) -> Mapping[str, Collection[str]]:
        """Return the nodes of a job's running steps, by name. Empty if the scheduler cannot say."""

    def cancel(self, handle: Handle) -> None: ...

    def hold(self, handle: Handle) -> None: ...

    def release(self, handle: Handle) -> None: ...

    def requeue(self, handle: Handle) -> None: ...

    def forbid_requeue(self, handle: Handle) -> None: ...


@runtime_checkable
class NoteKeeper(Protocol):
    """A scheduler that can keep a few words with a job, in its queue and in its accounts."""

    def leave_note(self, run: Run, name: str, roles: int, note: str) -> None:
        """`name` and `roles` are as in the request. The note is a URL's query."""


@runtime_checkable
class Rewaiter(Protocol):
    """A scheduler in which a job can wait for the first of several others to end."""

    def await_any(self, handle: Handle, others: Sequence[Handle]) -> None:
        """Replace the `after_any` of a job. Raises if it has started."""


@runtime_checkable
class Forecaster(Protocol):
    """A scheduler that plans when its pending jobs will start."""

    def estimated_start(self, handle: Handle) -> datetime | None: ...


class Adapter(Protocol):
    namespace: Namespace
    rank_variables: RankVariables
    # The scheduler's stand-in for crontab, and the lines that go before an entry in it.
    crontab: str

    def crontab_directives(self, options: Model) -> list[str]: ...

    def locate(self, environ: Mapping[str, str], options: Model, transport: str) -> Connection:
        """Find the scheduler from this shell, or raise SchedulerError."""

    def resolve(
        self, options: Model, environ: Mapping[str, str], resources: Resources, priority: int | None
    ) -> tuple[Options, int | None]:
        """Freeze a job's options. Also returns the mebibytes a node that they ask for."""

    def connect(self, connection: Connection, cluster: str | None, uid: int) -> Scheduler: ...

    def owns_variable(self, name: str) -> bool:
        """Whether a variable is the scheduler's, and so must not pass from one job to another."""

    def read_batch_log(self, text: str, job: str, restarts: int) -> tuple[tuple[Sign, ...], str]:
        """The signs in one run's part of a batch log, and the rest of that part."""

    def read_step_log(self, text: str) -> tuple[tuple[Sign, ...], str]: ...

    def is_passing(self, step_log: str) -> bool:
        """Whether a step was refused for a reason that may soon be gone."""

    def allocation(self, environ: Mapping[str, str], cluster: str) -> Allocation: ...

    def step(
        self,
        launcher: Sequence[str],
        attempt: int,
        nodes: Sequence[str],
        environ: Mapping[str, str],
    ) -> tuple[list[str], dict[str, str]]:
        """The argv, short of the task's own, and the environment that start one part's tasks."""


@runtime_checkable
class Fitter(Protocol):
    """An adapter whose options can ask for what the keys of a job file ask for too."""

    def fit(self, options: Options, shape: Shape) -> tuple[Options, int]:
        """Fit frozen options to a part, or raise BadInputError. Also returns its GPUs a node."""


@runtime_checkable
class OptionsReader(Protocol):
    """An adapter whose frozen options are more than its section of the settings."""

    def thaw(self, options: Options) -> Options:
        """As the settings would have them."""

    def dependencies(self, options: Options) -> list[str]:
        """The ids of the scheduler's jobs that the user's own options make it wait for."""


@runtime_checkable
class MemoryAdvisor(Protocol):
    """An adapter whose extension says how much memory a job gets."""

    def ask_for_memory(self, options: Options, mebibytes: int | None) -> str | None:
        """The KEY=VALUE that asks for so much on each node, or for more than these options get."""


@runtime_checkable
class NodeStepper(Protocol):
    """An adapter that can run something on each node of an allocation, beside its tasks."""

    def node_step(
        self, launcher: Sequence[str], name: str, nodes: Sequence[str], environ: Mapping[str, str]
    ) -> tuple[list[str], dict[str, str]]:
        """As `step`, for one process on each node, whatever becomes of the others."""


@runtime_checkable
class Outlaster(Protocol):
    """An adapter whose allocation, if it has spares, goes on without its first node."""

    def outlasting(self, launcher: Sequence[str]) -> list[str]:
        """The launcher of tasks that the scheduler leaves alone when it takes a node out."""


@cache
def find_adapter(name: str) -> Adapter:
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
