"""A job's rules, and what follows from them before anything goes wrong."""

from datetime import timedelta
from typing import Annotated, Literal

from pydantic import Field

from dunscaith.frozen import frozen
from dunscaith.policy.fact import Since, Stored
from dunscaith.spec.duration import Duration
from dunscaith.spec.size import Mebibytes
from dunscaith.spec.words import IDLE, NO_SIGNAL, Action, Cause, State

# The supervisor never survives these causes, so another process has to see them.
UNSUPERVISED = frozenset({Cause.NODE_LOST, Cause.CANCELLED, Cause.UNKNOWN})
# The supervisor usually sees these, but they can also strike before it starts or as it is killed.
HALF_SUPERVISED = frozenset({Cause.PREEMPTED, Cause.LAUNCH_FAILED, Cause.TIME_LIMIT})


class Rule(Stored):
    on: tuple[Cause, ...]
    action: Action
    budget: int | None = None
    hold_for: Duration | None = Field(default=None, alias="for")


class GrowMemory(Stored):
    factor: float
    max: Mebibytes


class Notify(Stored):
    on: tuple[State | Literal["idle"], ...] = (State.HELD, State.FAILED, State.ESCALATED)
    command: tuple[str, ...] = ()
    # Always empty, since the URLs are secrets and are kept in a private file.
    urls: tuple[()] = ()

    @property
    def least_format(self) -> int:
        return 3 if IDLE in self.on else 1


class Resilience(Stored):
    stop_signal: str | None = None
    grace: Duration | None = None
    stall_after: Duration | None = None
    spare_nodes: int = 0
    node_timeout: Duration = timedelta(seconds=20)
    health_check: tuple[str, ...] = ()
    grow_memory: GrowMemory | None = None
    fatal_exit_codes: tuple[int, ...] = ()
    notify: Notify | None = None
    require_done: Annotated[bool, Since(2)] = False
    attempts_without_progress: Annotated[int | None, Since(2)] = None
    preload: Annotated[tuple[str, ...], Since(2)] = ()
    hooks: Annotated[bool, Since(3)] = True
    resume_args: Annotated[tuple[str, ...], Since(3)] = ()
    rescue: Annotated[bool | None, Since(3)] = None
    save_every: Annotated[Duration | None, Since(3)] = None
    idle_after: Annotated[Duration | None, Since(3)] = None

    @property
    def least_format(self) -> int:
        return 2 if self.stop_signal == NO_SIGNAL else 1


@frozen
class Policy:
    rules: tuple[Rule, ...]
    resilience: Resilience

    def position(self, cause: Cause) -> int | None:
        """Return the position of the rule that covers a cause, if any does."""
        return next((i for i, rule in enumerate(self.rules) if cause in rule.on), None)

    @property
    def covered(self) -> frozenset[Cause]:
        return frozenset(cause for rule in self.rules for cause in rule.on)

    @property
    def requeueable(self) -> bool:
        """Whether the scheduler may put the job back in its queue."""
        return any(
            rule.action is Action.REQUEUE or Cause.REQUEUED in rule.on for rule in self.rules
        )

    @property
    def leased(self) -> bool:
        """Whether another attempt can follow a lost node, whose tasks must then be dead."""
        return self.retries(Cause.NODE_LOST)

    @property
    def reruns(self) -> bool:
        """Whether any rule leads to another attempt, at once or after a hold."""
        return any(rule.action is not Action.ESCALATE for rule in self.rules)

    @property
    def takes_over(self) -> bool:
        """Whether the job goes on in its allocation when the supervisor's own node is lost."""
        return self.restarts(Cause.NODE_LOST) and self.resilience.spare_nodes > 0

    def retries(self, cause: Cause) -> bool:
        position = self.position(cause)
        return position is not None and self.rules[position].action is not Action.ESCALATE

    def restarts(self, cause: Cause) -> bool:
        position = self.position(cause)
        return position is not None and self.rules[position].action is Action.RESTART
