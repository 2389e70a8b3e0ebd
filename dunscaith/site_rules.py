"""What a scheduler implements besides `adapter.Scheduler`, where a site can make rules for it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from dunscaith.adapter import Handle, Request

# The limits of a process that can pass to a job, as the module `resource` names them.
LIMITS = ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "RSS", "STACK")


@dataclass(frozen=True)
class Forecast:
    """What the scheduler says of a request that it has only been shown."""

    refusal: str | None = None
    # It would be given whole nodes, however little it asks for.
    whole_nodes: bool = False


@dataclass(frozen=True)
class Bar:
    """What keeps a sound job from being submitted here."""

    reason: str
    # The user has as many jobs as they may, so it lifts when one of them ends.
    is_count: bool = False


@dataclass(frozen=True)
class Shortfall:
    """A job that was accepted does not meet a rule of the site's, and so would never start."""

    reason: str
    # Otherwise the scheduler may yet round the request up, or go by another rule.
    is_certain: bool


@runtime_checkable
class Governed(Protocol):
    """A call that gets no usable answer raises SchedulerError."""

    def forecast(self, request: Request) -> Forecast: ...

    def refusal(self, request: Request) -> str | None:
        """Why it would not be taken, now or later."""

    def bar(self, request: Request) -> Bar | None:
        """A lack of nodes is none, and nor is a trouble that passes."""

    def second_job_bar(self, request: Request) -> Bar | None:
        """The limit that this job would reach, so that no other could be queued beside it."""

    def shortfall(self, handle: Handle) -> Shortfall | None: ...

    def allow_requeue(self, handle: Handle) -> None:
        """Returns only if the job can now be requeued."""

    def amend(self, handle: Handle, request: Request) -> None:
        """Give a job that has been requeued this request's memory and nodes to leave out."""

    def partition(self, request: Request) -> str:
        """The nodes that it names as a group, if any. Asks nothing."""

    def constraints(self) -> list[str]:
        """Those that a job could name."""

    def passed_limits(self, request: Request) -> Collection[str]:
        """Those of `LIMITS` that a task would have from its submitter, and not from its node."""

    def configured_cluster(self) -> str | None:
        """This host's, if its own files say. Asks nothing."""
