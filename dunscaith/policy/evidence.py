"""The types for what the scheduler and the allocation report about an attempt's end."""

import signal
from datetime import timedelta
from enum import StrEnum
from typing import Annotated
from urllib.parse import urlencode

from pydantic import AwareDatetime

from dunscaith.frozen import frozen
from dunscaith.policy.fact import Fact, Since, Stored
from dunscaith.policy.hangs import Hang
from dunscaith.policy.training import OptionalCounts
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
    # The scheduler may also record this event as a cancel by the administrator.
    explains_cancel: bool = False


class Blame(StrEnum):
    """What an error's text points at."""

    HARDWARE = "hardware"
    NODE = "node"  # unless the error follows the job to other nodes
    LINK = "link"  # at either end


class Symptom(Stored):
    """An error that points at the machine, by the name that `node.errors` has for it."""

    kind: Blame
    error: str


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
    # A batch job's script failed, and no rank in its steps is to blame.
    is_script: Annotated[bool, Since(3)] = False
    # Only reports keep this. An event has it in words, so that no fault raises a job's format.
    symptom: Annotated[Symptom | None, Since(3)] = None


class Outcome(StrEnum):
    EXITED_ZERO = "exited-zero"
    FAILED = "failed"
    NOT_STARTED = "not-started"
    UNHEALTHY = "unhealthy"
    KILLED = "killed"  # by its shim, because the attempt was over


class TaskReport(Fact):
    """A shim's final report on its task, written only when all the task's processes are dead."""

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
    # The OOM killer hit a warm-started process, which runs outside the attempt's own step.
    out_of_memory: bool = False
    # The shim stopped hearing the supervisor.
    orphaned: bool = False
    # The shim killed its task when its lease ended, which a silent heir had brought forward.
    expired: bool = False
    # The shim is an heir, so every other shim's lease ends at most SLACK after this shim's.
    binding: bool = False
    # Only in the task's own file.
    counts: OptionalCounts = None

    def is_own_doing(self, leased: bool) -> bool:
        """Tell whether the task ended in a way that no lost node or network can account for."""
        if self.outcome is Outcome.FAILED:
            # Not every peer's error is recognised, and with a lease a lost node is the safer guess.
            return not leased and self.failure is not None and not self.failure.follows_peer
        return self.outcome is not Outcome.KILLED


class Findings(Fact):
    """What only the supervisor knows of an attempt.

    The supervisor writes each finding down at once, in case it is killed.
    """

    lost: tuple[str, ...] = ()
    stalled: bool = False
    # Training has hung, or has stalled with some rank to blame.
    hang: Hang | None = None
    # A server that had been ready has stopped answering.
    hung: bool = False
    # The role that finished and created the done file, upon which the others were stopped.
    finisher: str = ""
    warned_at: AwareDatetime | None = None
    # A packed member has reached its own time limit.
    timed_out: bool = False
    # How long before the limit that warning was due.
    grace: timedelta = timedelta()
    # When the tasks were told to stop because their owner wants the next attempt.
    interrupted_at: AwareDatetime | None = None
    # When they were told to stop because no GPU had worked for `idleAfter`.
    idle_at: AwareDatetime | None = None
    # What the scheduler said when the tasks were told to stop, and what srun printed.
    signs: tuple[Sign, ...] = ()
    # The nodes on which a task never started, and those on which a task was not ready in time.
    unheard: tuple[str, ...] = ()
    unready: tuple[str, ...] = ()


class SupervisorReport(Findings):
    """The supervisor's final report on an attempt."""

    at: AwareDatetime
    tasks: tuple[TaskReport, ...] = ()
    tasks_dead: bool = False
    # The scheduler told the supervisor itself to end.
    terminated: bool = False


class Note(Fact):
    """An attempt's end in brief, left with the scheduler while the record cannot be written."""

    attempt: int
    # Stated explicitly, so that a truncated note cannot pass for a success.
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

    @property
    def text(self) -> str:
        return urlencode(self.model_dump(mode="json", exclude_defaults=True), safe=":")


@frozen
class Evidence:
    """Everything about one attempt that is over. `nodes` is empty if it was never claimed."""

    nodes: tuple[str, ...] = ()
    supervisor_node: str = ""
    task_count: int = 1
    tasks: tuple[TaskReport, ...] = ()
    supervisor: SupervisorReport | None = None
    # The findings that the supervisor wrote down, if it left no final report.
    interim: Findings | None = None
    note: Note | None = None
    signs: tuple[Sign, ...] = ()
    done_file: bool = False
    stop_file: bool = False
    # The step that a trainer saved after the warning of the time limit, if the hooks saw that.
    saved_step: int | None = None
    # The script has submitted itself as a new job.
    chained: bool = False
    # Why the hooks have ended the attempt before it could replace an earlier one's save.
    started_over: str = ""
    # The scheduler may have signalled the workers directly, before their shims could notice.
    overtaken: bool = False
    # From the job: whether a success needs the done file, the signal that stops a worker, and the
    # causes that the rules cover.
    require_done: bool = False
    stop_signal: int = signal.SIGTERM
    covered: frozenset[Cause] = frozenset()
    # Task 0 is a script, and the others are the monitors of its steps.
    is_batch: bool = False
    # The scheduler's state for a run that has ended, as the scheduler spells it.
    final_state: str | None = None
    # The queue still shows this run, so it would show a preemption.
    in_queue: bool = False
    restarted: bool = False
    supervisor_lost: bool = False
    # What the batch script and srun printed, and the path of that log.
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
    # Nodes that were lost, failed their health check, or gave an error that is a node's fault.
    bad_nodes: tuple[str, ...] = ()
    actor: Actor | None = None
    # The cause was inferred from missing evidence, so late reports or accounting may correct it.
    inferred: bool = False

    def without_symptom(self) -> "Ending":
        failure = self.failure and self.failure.model_copy(update={"symptom": None})
        return self.model_copy(update={"failure": failure})

    @property
    def faulty_nodes(self) -> tuple[str, ...]:
        """The bad nodes that can still run tasks, and will if no others can be had."""
        return self.bad_nodes if self.cause is Cause.NON_ZERO_EXIT and self.failure else ()

    @property
    def host_out_of_memory(self) -> bool:
        on_gpu = self.failure is not None and self.failure.gpu_out_of_memory
        return self.cause is Cause.OUT_OF_MEMORY and not on_gpu
