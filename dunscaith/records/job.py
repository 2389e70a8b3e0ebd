"""job.json: the job as it was resolved at submit. It holds no value of any variable."""

import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from functools import cached_property
from typing import Annotated

from pydantic import AwareDatetime, Field, JsonValue

from dunscaith.policy import custody
from dunscaith.policy.fact import Since, Stored
from dunscaith.policy.rules import Policy, Resilience, Rule
from dunscaith.spec.duration import Duration, format_duration

# In characters, so that with the id it fits a file name in any script.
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
    # Mebibytes a node, if it asks for an amount.
    memory: int | None = None
    # The adapter's own settings for it, which only the adapter reads.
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


class Server(Stored):
    """As `spec.server.Server` describes it."""

    probe: str
    ready_within: Duration
    key_names: tuple[str, ...]
    guarded: bool = False
    gated: Annotated[bool, Since(2)] = False
    hung_after: Annotated[Duration | None, Since(2)] = None


class Need(Stored):
    """A job or a sweep that must succeed first."""

    job: str
    # It need only finish.
    any_finish: bool = False


class Membership(Stored):
    sweep: str
    index: int
    params: dict[str, str]
    # The sweep's own, when this member was opened.
    revision: str = ""


class SweepTerms(Stored):
    size: int
    max_running: int
    max_failed: int | None


class ResolvedJob(Part):
    """With roles, `nodes` is their sum, and the rest of the job's own part is only a default."""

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
    # The service of which it is a replica.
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
    resilience: Resilience

    adapter: str
    cluster: str
    python: str
    rendezvous_host: str | None = None
    follow_ups: bool = True
    submit_from_compute: bool = True
    # The site allows no second job to recover it, so it may be requeued whatever its rules.
    same_job: Annotated[bool, Since(2)] = False
    # Seconds between the scheduler's last warning and its kill.
    kill_wait: int = 30

    after: Annotated[tuple[Need, ...], Since(2)] = ()
    member: Annotated[Membership | None, Since(2)] = None
    # A sweep runs nothing itself. The rest of it is what its members are written against.
    sweep: Annotated[SweepTerms | None, Since(2)] = None
    # Names its private files, once it has been changed.
    revision: Annotated[str, Since(2)] = ""

    def patched(self, changes: Mapping[str, JsonValue]) -> "ResolvedJob":
        """With these keys of its JSON replaced."""
        return ResolvedJob.model_validate({**self.model_dump(mode="json"), **changes})

    @property
    def is_deferred(self) -> bool:
        """Whether it may first be submitted when its owner is no longer there to see a refusal."""
        return bool(self.after or self.member or self.sweep)

    @property
    def allocation(self) -> tuple[object, ...]:
        """All that the scheduler is asked for, which only a new job of its can change."""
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
    def task_count(self) -> int:
        return self.nodes * self.tasks_per_node

    @property
    def local_checkpoint(self) -> str | None:
        return self.checkpoint if (self.checkpoint or "").startswith("/") else None

    @property
    def log_home(self) -> str | None:
        """Its own directory under `log_dir`."""
        name = re.sub(r"[^\w.+=-]|^[.-]", "_", self.name[:LONGEST_LOG_NAME])
        return self.log_dir and f"{self.log_dir}/{name}-{self.id}"

    @property
    def log_places(self) -> tuple[str, ...]:
        """What changes in these is no checkpoint, even if they lie under that."""
        return tuple(filter(None, (self.log_dir, self.log_home)))

    @property
    def has_deliveries(self) -> bool:
        """Whether something can still be owed when the job has finished."""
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
        """A change may have removed the rule that asked for the hold."""
        return self.rules[rule].hold_for if rule is not None and rule < len(self.rules) else None

    def lapse(self, opened_at: datetime, now: datetime) -> str | None:
        """Says so if its ttl has passed."""
        if self.ttl and (end := self.expiry(opened_at)) and now >= end:
            return f"its ttl of {format_duration(self.ttl)} has passed"
        return None

    def expiry(self, opened_at: datetime) -> datetime | None:
        return (self.ttl_from or opened_at) + self.ttl if self.ttl else None

    def host_name(self, node: str) -> str:
        return (self.rendezvous_host or "{node}").replace("{node}", node)

    def first_node(self, position: int) -> int:
        """Where a part's nodes begin among those of a claim."""
        return sum(part.nodes for part in self.parts[:position])

    def span(self, position: int) -> slice:
        return slice(self.first_node(position), self.first_node(position + 1))


def difference(old: Mapping[str, JsonValue], new: ResolvedJob) -> dict[str, JsonValue]:
    """The keys in which a job differs from the JSON of another."""
    return {key: value for key, value in new.model_dump(mode="json").items() if value != old[key]}
