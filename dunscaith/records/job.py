"""job.json: the job as it was resolved at submit. It holds no value of any variable."""

from datetime import datetime
from functools import cached_property

from pydantic import Field, JsonValue

from dunscaith.policy.fact import Fact
from dunscaith.policy.rules import Policy
from dunscaith.spec.duration import Duration
from dunscaith.spec.extensions import Launch, Resilience
from dunscaith.spec.rules import Rule


class TorchrunWiring(Fact):
    program_at: int | None
    wraps_workers: bool
    restarts: bool
    c10d: bool = Field(alias="c10d")


class ResolvedJob(Fact):
    id: str
    name: str
    created: datetime
    key: str | None = None

    command: tuple[str, ...]
    env_names: tuple[str, ...] = ()
    work_dir: str
    nodes: int
    gpus_per_node: int = 0
    tasks_per_node: int = 1
    workers_per_node: int = 1
    torchrun: TorchrunWiring | None = None
    time_limit: Duration
    # Mebibytes a node, if the job asks for an amount.
    memory: int | None = None
    checkpoint: str | None = None
    rules: tuple[Rule, ...] = ()
    launch: Launch
    resilience: Resilience

    adapter: str
    cluster: str
    # The adapter's own settings for this job, which only it reads.
    options: dict[str, JsonValue]
    python: str
    rendezvous_host: str | None = None
    follow_ups: bool = True
    submit_from_compute: bool = True
    # Seconds between the scheduler's last warning and its kill.
    kill_wait: int = 30

    @cached_property
    def policy(self) -> Policy:
        return Policy(self.rules, self.resilience)

    @property
    def task_count(self) -> int:
        return self.nodes * self.tasks_per_node
