"""The model of job.json: the job as it was resolved at submit, without any variable's value."""

import json
import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from functools import cached_property
from hashlib import sha256
from typing import Annotated

from pydantic import AwareDatetime, Field, JsonValue

from dunscaith.node.shell import runs_shell
from dunscaith.policy import custody
from dunscaith.policy.fact import Since, Stored
from dunscaith.policy.rules import Policy, Resilience, Rule
from dunscaith.spec.duration import Duration, format_duration
from dunscaith.spec.words import BATCH

# In characters. With the job's id added, this fits a file name in any alphabet.
LONGEST_LOG_NAME = 50


class TorchrunWiring(Stored):
    program_at: int | None
    wraps_workers: bool
    restarts: bool
    c10d: bool = Field(alias="c10d")


class LauncherWiring(Stored):
    """As `spec.launchers.plan.Launcher` describes it."""

    name: str
    flags_at: int
    config_file: str | None
    supplies_mode: bool
    supplies_count: bool

    @property
    def least_format(self) -> int:
        return 1 if self.name in ("accelerate", "deepspeed") else 3


class Part(Stored):
    """Nodes that run one command: a role, or all of a job that has no roles."""

    role: str = ""
    command: tuple[str, ...]
    nodes: int
    gpus_per_node: int = 0
    tasks_per_node: int = 1
    workers_per_node: int = 1
    torchrun: TorchrunWiring | None = None
    launcher: Annotated[LauncherWiring | None, Since(2)] = None
    image: str | None = None
    # Mebibytes for each node, if the part asks for an amount.
    memory: int | None = None
    # The adapter's settings for the part, which only the adapter reads.
    options: dict[str, JsonValue]


class Mount(Stored):
    source: str
    target: str
    read_only: bool = False


class Containers(Stored):
    """How the job's images are entered."""

    runtime: str
    program: str
    gpu_flag: str
    mounts: tuple[Mount, ...] = ()
    # Where the job's outputs are mounted.
    outputs: str | None = None


class Destination(Stored):
    url: str
    region: str | None = None


class Start(Stored):
    launcher: str | None = None
    setup: tuple[str, ...] = ()
    prepare_job: Annotated[tuple[str, ...], Since(2)] = ()
    prepare_node: Annotated[tuple[str, ...], Since(2)] = ()
    clean_up_node: Annotated[tuple[str, ...], Since(2)] = ()
    # The name by which the command runs the script that was stored at submit.
    script: Annotated[str | None, Since(3)] = None
    result_file: Annotated[str | None, Since(3)] = None

    @property
    def least_format(self) -> int:
        return 3 if self.launcher == BATCH else 1


class ScriptWarning(Stored):
    """The signal that a script has asked for before its time limit, as by `--signal`."""

    signal: int
    lead: Duration
    # It goes to the script itself, and not to the tasks of its steps.
    to_script: bool


class Server(Stored):
    """The stored form of `spec.server.Server`."""

    probe: str
    ready_within: Duration
    key_names: tuple[str, ...]
    guarded: bool = False
    gated: Annotated[bool, Since(2)] = False
    hung_after: Annotated[Duration | None, Since(2)] = None


class Need(Stored):
    """A job or a sweep that must succeed first."""

    job: str
    # The other job need only finish, in whatever state.
    any_finish: bool = False


class Membership(Stored):
    sweep: str
    index: int
    params: dict[str, str]
    # The sweep's revision when this member was opened.
    revision: str = ""
    packed: Annotated[bool, Since(3)] = False


class SweepTerms(Stored):
    size: int
    max_running: int
    max_failed: int | None
    # The members run as steps of shared allocations, and have no jobs of their own.
    packed: Annotated[bool, Since(3)] = False
    # The sweep in which each member has a counterpart that must succeed first.
    after_each: Annotated[str | None, Since(3)] = None


class ResolvedJob(Part):
    """A job as it is stored and run.

    With roles, `nodes` is the sum of their nodes, and the other fields of Part are only defaults.
    """

    id: str
    name: str
    description: str = ""
    created: AwareDatetime
    key: str | None = None

    roles: tuple[Part, ...] = ()
    env_names: tuple[str, ...] = ()
    secret_names: tuple[str, ...] = ()
    work_dir: str
    log_dir: Annotated[str | None, Since(2)] = None
    snapshot: bool = False
    containers: Containers | None = None
    upload: Destination | None = None
    server: Server | None = None
    # A box or a dev, whose command has no end of its own.
    stays_up: Annotated[bool, Since(2)] = False
    # The id of the service that this job is a replica of.
    service: str | None = None
    time_limit: Duration
    ttl: Duration | None = None
    # Where the ttl began, if not at each opening.
    ttl_from: AwareDatetime | None = None
    queue: bool = True
    debug: Duration | None = None
    checkpoint: str | None = None
    rules: tuple[Rule, ...] = ()
    launch: Start
    script_warning: Annotated[ScriptWarning | None, Since(3)] = None
    resilience: Resilience

    adapter: str
    cluster: str
    python: str
    rendezvous_host: str | None = None
    follow_ups: bool = True
    submit_from_compute: bool = True
    # The site allows no second job for recovery, so this job is requeueable whatever its rules.
    same_job: Annotated[bool, Since(2)] = False
    # Seconds between the scheduler's last warning and its kill.
    kill_wait: int = 30

    after: Annotated[tuple[Need, ...], Since(2)] = ()
    member: Annotated[Membership | None, Since(2)] = None
    # Set for a sweep, which runs nothing itself. Its members are stored as differences from its
    # other fields.
    sweep: Annotated[SweepTerms | None, Since(2)] = None
    # The suffix of the job's private files, once the job has been updated.
    revision: Annotated[str, Since(2)] = ""

    def patched(self, changes: Mapping[str, JsonValue]) -> "ResolvedJob":
        """Return a copy with these keys of its JSON replaced."""
        return ResolvedJob.model_validate({**self.model_dump(mode="json"), **changes})

    @property
    def is_deferred(self) -> bool:
        """Whether the job may first be submitted later, when its owner cannot see a refusal."""
        return bool(self.after or self.member or self.sweep)

    @property
    def is_packed(self) -> bool:
        """Whether the job is a sweep's member that runs in the sweep's packs."""
        return self.member is not None and self.member.packed

    @property
    def pack_kind(self) -> str:
        """A digest that is the same for the members that can share a pack."""
        text = json.dumps(self.allocation, sort_keys=True, default=str)
        return sha256(text.encode()).hexdigest()[:16]

    @property
    def after_each(self) -> str | None:
        return self.sweep.after_each if self.sweep else None

    @property
    def earlier_ids(self) -> list[str]:
        """The jobs and sweeps that this one comes after, as a whole or member by member."""
        return [*(need.job for need in self.after), *filter(None, [self.after_each])]

    @property
    def allocation(self) -> tuple[object, ...]:
        """Everything that the scheduler is asked for. Changing any of it needs a new Slurm job."""
        counts = (self.nodes, self.gpus_per_node, self.tasks_per_node, self.workers_per_node)
        extras = (self.resilience.spare_nodes, self.requeueable)
        return (*counts, self.memory, self.time_limit, self.options, *extras)

    @cached_property
    def policy(self) -> Policy:
        return Policy(self.rules, self.resilience)

    @property
    def requeueable(self) -> bool:
        return self.same_job or self.policy.requeueable

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.roles or (self,)

    @property
    def is_batch(self) -> bool:
        """Whether the command runs once, as sbatch would run it, and starts its own steps."""
        return self.launch.launcher == BATCH

    @property
    def hides_trainer(self) -> bool:
        """Whether the trainer is behind a shell or is one role's, and so is not the command."""
        return bool(self.is_batch or self.roles or runs_shell(self.command))

    @property
    def task_count(self) -> int:
        """The number of shims. A batch job has the script's, and a monitor on each node."""
        return self.nodes + 1 if self.is_batch else self.nodes * self.tasks_per_node

    @property
    def local_checkpoint(self) -> str | None:
        return self.checkpoint if (self.checkpoint or "").startswith("/") else None

    @property
    def log_home(self) -> str | None:
        """The job's own directory under `log_dir`."""
        name = re.sub(r"[^\w.+=-]|^[.-]", "_", self.name[:LONGEST_LOG_NAME])
        return self.log_dir and f"{self.log_dir}/{name}-{self.id}"

    @property
    def log_places(self) -> tuple[str, ...]:
        """The log directories, whose changes are no save even if they lie under `checkpoint`."""
        return tuple(filter(None, (self.log_dir, self.log_home)))

    @property
    def has_deliveries(self) -> bool:
        """Whether a notification or an upload can still be due when the job has finished."""
        return bool(self.resilience.notify or self.upload)

    def duties(self, **circumstances: bool) -> custody.Duty:
        """Return what a later pass may have to do for this job, as `custody.duties` does."""
        return custody.duties(self.policy, has_deliveries=self.has_deliveries, **circumstances)

    def site(self, limit: custody.SubmitLimit | None = None) -> custody.Site:
        """Return what the settings allowed at submit, together with a limit found since then."""
        limit = limit if self.submit_from_compute else custody.FORBIDDEN
        return custody.Site(allows_follow_up=self.follow_ups, limit=limit)

    def shares_cluster(self, other: "ResolvedJob") -> bool:
        return (self.adapter, self.cluster) == (other.adapter, other.cluster)

    def hold_limit(self, rule: int | None) -> timedelta | None:
        """Return how long a rule's hold may last. An update may have removed the rule."""
        return self.rules[rule].hold_for if rule is not None and rule < len(self.rules) else None

    def lapse(self, opened_at: datetime, now: datetime) -> str | None:
        """Return the reason to end the job if its ttl has passed, or else None."""
        if self.ttl and (end := self.expiry(opened_at)) and now >= end:
            return f"its ttl of {format_duration(self.ttl)} has passed"
        return None

    def expiry(self, opened_at: datetime) -> datetime | None:
        return (self.ttl_from or opened_at) + self.ttl if self.ttl else None

    def host_name(self, node: str) -> str:
        return (self.rendezvous_host or "{node}").replace("{node}", node)

    def first_node(self, position: int) -> int:
        """Return the index of a part's first node among the nodes of a claim."""
        return sum(part.nodes for part in self.parts[:position])

    def span(self, position: int) -> slice:
        """Return the slice of a claim's nodes that belongs to a part."""
        return slice(self.first_node(position), self.first_node(position + 1))


def difference(old: Mapping[str, JsonValue], new: ResolvedJob) -> dict[str, JsonValue]:
    """Return the keys, with their new values, in which a job differs from the JSON of another."""
    return {key: value for key, value in new.model_dump(mode="json").items() if value != old[key]}
