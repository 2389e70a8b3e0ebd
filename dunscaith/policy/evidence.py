"""What is known about an attempt's end, from the scheduler and from inside the allocation."""

import signal
from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum

from pydantic import AwareDatetime

from dunscaith.policy.fact import Fact, Stored
from dunscaith.spec.words import Cause


class Actor(StrEnum):
    """Who held or cancelled a job."""

    OWNER = "owner"  # through dunscaith
    RULE = "rule"
    USER = "user"  # the owner, through the scheduler's own commands
    ADMINISTRATOR = "administrator"
    SCHEDULER = "scheduler"


class Sign(Fact):
    """One thing that the scheduler said about a run, in its queue, accounts or logs."""

    cause: Cause
    detail: str
    at: AwareDatetime | None = None
    node: str | None = None
    actor: Actor | None = None
    # Set when the sign is about one attempt's step, not the whole run.
    attempt: int | None = None
    # The scheduler may record this event as a cancel by the administrator as well.
    explains_cancel: bool = False


class Failure(Stored):
    """A task, or one of torchrun's workers, that exited non-zero by itself."""

    node: str
    rank: int
    exit_code: int
    at: AwareDatetime
    log: str
    # Set in a job that has roles.
    pod: str = ""
    # Its last lines say that a peer went away, so another failure probably came first.
    follows_peer: bool = False
    gpu_out_of_memory: bool = False


class Outcome(StrEnum):
    EXITED_ZERO = "exited-zero"
    FAILED = "failed"
    NOT_STARTED = "not-started"
    UNHEALTHY = "unhealthy"
    KILLED = "killed"  # by its shim, because the attempt was over


class TaskReport(Fact):
    """A shim's last word. It is written only when every process of the task is dead."""

    task: int
    node: str
    outcome: Outcome
    failure: Failure | None = None
    message: str = ""
    # The task never started, because the supervisor did not answer its shim's UDP heartbeat.
    unanswered: bool = False
    signalled_at: AwareDatetime | None = None
    # When its last worker exited.
    exited_at: AwareDatetime | None = None
    # A worker had to be killed, since it neither finished nor failed.
    outlived: bool = False
    # The kernel killed a process of a warm start, which is in no step of the attempt's own.
    out_of_memory: bool = False
    # The shim stopped hearing the supervisor.
    orphaned: bool = False
    # It killed its task at the end of a lease that an heir's silence had cut short.
    expired: bool = False
    # It is an heir's, and no other shim's lease outlasts that heir's own by more than the slack.
    binding: bool = False

    def is_own_doing(self, leased: bool) -> bool:
        """Whether the task ended in a way that no lost node or network can account for."""
        if self.outcome is Outcome.FAILED:
            # Not every peer's error is recognised, and with a lease a lost node is the safer guess.
            return not leased and self.failure is not None and not self.failure.follows_peer
        return self.outcome is not Outcome.KILLED


class Findings(Fact):
    """What only the supervisor knows. It writes them down at once, in case it is killed."""

    lost: tuple[str, ...] = ()
    stalled: bool = False
    # A server that had been ready has stopped answering.
    hung: bool = False
    # The role that finished and created the done file, upon which the others were stopped.
    finisher: str = ""
    warned_at: AwareDatetime | None = None
    # How long before the limit that warning was due.
    grace: timedelta = timedelta()
    # When the tasks were told to stop because their owner wants the next attempt.
    interrupted_at: AwareDatetime | None = None
    # What the scheduler said when the tasks were told to stop, and what its launcher printed.
    signs: tuple[Sign, ...] = ()
    # Nodes on which a task never started, and those on which one was not ready in time.
    unheard: tuple[str, ...] = ()
    unready: tuple[str, ...] = ()


class SupervisorReport(Findings):
    """The supervisor's last word on an attempt."""

    at: AwareDatetime
    tasks: tuple[TaskReport, ...] = ()
    tasks_dead: bool = False
    # The scheduler told the supervisor itself to end.
    terminated: bool = False


class Note(Fact):
    """An attempt's end in brief, left with the scheduler while the record cannot be written."""

    attempt: int
    # Said in so many words, so that a note that was cut short cannot pass for it.
    succeeded: bool = False
    cause: Cause | None = None
    by_owner: bool = False
    # Every task exited 0, so a done file would make it a success.
    clean: bool = False
    # The node that was lost or unhealthy, or else the first failure.
    node: str = ""
    rank: int | None = None
    code: int | None = None
    gpu: bool = False
    at: AwareDatetime | None = None


@dataclass(frozen=True)
class Evidence:
    """Everything about one attempt that is over. `nodes` is empty if it was never claimed."""

    nodes: tuple[str, ...] = ()
    supervisor_node: str = ""
    task_count: int = 1
    tasks: tuple[TaskReport, ...] = ()
    supervisor: SupervisorReport | None = None
    # What is left of the supervisor's report where there is none.
    interim: Findings | None = None
    note: Note | None = None
    signs: tuple[Sign, ...] = ()
    done_file: bool = False
    stop_file: bool = False
    # The scheduler may have signalled the workers itself, and their shims too late to tell.
    overtaken: bool = False
    # Of the job: whether only the done file makes a success, the signal of which a worker dies
    # when it is stopped, and the causes that its rules cover.
    require_done: bool = False
    stop_signal: int = signal.SIGTERM
    covered: frozenset[Cause] = frozenset()
    # The scheduler's state for a run that has ended, in its own word.
    final_state: str | None = None
    # The queue still shows this run, so it would show a preemption.
    in_queue: bool = False
    restarted: bool = False
    supervisor_lost: bool = False
    # What the batch script and the launcher printed, and where that is.
    launch_output: str = ""
    launch_log: str = ""

    @property
    def findings(self) -> Findings:
        return self.supervisor or self.interim or Findings()


class Ending(Stored):
    """Why an attempt ended. No cause means success."""

    cause: Cause | None
    detail: str
    failure: Failure | None = None
    # Nodes that were lost or failed their health check.
    bad_nodes: tuple[str, ...] = ()
    actor: Actor | None = None
    # Inferred from what is missing: worth a short wait for late reports and accounting.
    inferred: bool = False

    @property
    def host_out_of_memory(self) -> bool:
        on_gpu = self.failure is not None and self.failure.gpu_out_of_memory
        return self.cause is Cause.OUT_OF_MEMORY and not on_gpu
