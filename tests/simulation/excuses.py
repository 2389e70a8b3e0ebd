"""Every case in which a check lets a history pass although a guarantee is not kept.

Each excuse quotes the limit of the manual that it stands for, and lapses after its seconds.
`test_excuses.py` holds the quotations against the manual, and a run prints how often each was used.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tests.simulation.slurm import KILL_WAIT
from tests.simulation.terms import NODE_TIMEOUT

RECOVERY, SITES = "reference/recovery.md", "reference/sites.md"
PACKS = "reference/packs.md"
EXCUSES = []


@dataclass(frozen=True)
class Excuse:
    name: str
    seconds: float
    page: str
    limit: str
    # Takes the seconds, the history and whatever the check is about.
    test: Callable

    def fits(self, history, *subject):
        return bool(self.test(self.seconds, history, *subject))

    def grant(self, history, *subject):
        """Return whether the excuse fits, and count it. Call this only for a check that fails."""
        if fits := self.fits(history, *subject):
            history.excused[self.name] += 1
            history.world.note(f"excused: {self.name}")
        return fits


def excuse(seconds, page, limit):
    def register(test):
        EXCUSES.append(Excuse(test.__name__.replace("_", "-"), seconds, page, limit, test))
        return EXCUSES[-1]

    return register


# A job that nobody carries on. The owner then reconciles for RECONCILING seconds, and no more.

RECONCILING = 90


@excuse(RECONCILING, SITES, "`submit` fails, is killed or warns that no follow-up job is queued")
def submit_failed(seconds, history, submit):
    """Accept that the owner, who has seen `submit` fail, reconciles."""
    return submit.code != 0


@excuse(RECONCILING, SITES, "Slurm ends the job for good while no supervisor can run")
def ended_unsupervised(seconds, history, run):
    """Accept a stall if the supervisor had not started, was lost, or hung until Slurm killed it."""
    if run.state == "NODE_FAIL" and _is_recoverable_in_place(history, run):
        return False
    if run.state in ("COMPLETED", "FAILED") and run.leader not in run.successors:
        return run.reason == "JobLaunchFailure" or run.leader.cut_off
    if run.state == "FAILED" and history.slurm.rule == "no-sbatch":
        return True  # the first node has come back, and ended the batch script under a successor
    leader = run.leader
    is_unstarted = leader is None or not (leader.machine or run.children)
    if history.slurm.rule == "no-sbatch" and leader:
        is_unstarted |= run.ended_at <= run.started_at + first_second.seconds
    return is_unstarted or _was_stopped_at_the_last(run, leader)


@excuse(RECONCILING, SITES, "The supervisor is killed")
def supervisor_killed(seconds, history, run):
    """Accept a stall if the last supervisor was killed, by anything but Slurm ending its job."""
    return run.leader is not None and run.leader.crashed


@excuse(1, SITES, "the first second of your first job on nodes that cannot submit")
def first_second(seconds, history, run):
    """Accept a stall if the supervisor had not had its second to let Slurm requeue the job."""
    if history.slurm.rule != "no-sbatch" or run.job.requeueable or run.restarts or not run.script:
        return False
    upsets = (run.script.troubles, history.disk.sick, history.slurm.down)
    struck_at = min([*run.truths.values(), run.ended_at])
    return _time_without(upsets, run.started_at, struck_at) <= seconds


@excuse(RECONCILING, RECOVERY, "After an outage that outlasts the supervisor")
def outage_outlasts_supervisor(seconds, history, run):
    """Accept a stall if the root or the controller was out when the last supervisor went."""
    at = run.leader and run.leader.ended_at
    outages = (history.disk.sick, history.slurm.down)
    return at is not None and any(each.touch(at - 1, at) for each in outages)


@excuse(RECONCILING, PACKS, "loses its first node and its process on every other")
def pack_deserted(seconds, history, run):
    processes = (run.script, *run.successors)
    is_deserted = not any(each.alive and not each.cut_off for each in processes)
    return run.job.request.pack and run.script.cut_off and is_deserted


def _is_recoverable_in_place(history, run):
    return history.slurm.rule and history.guarantees.wants_follow_up(run.job)


def _was_stopped_at_the_last(run, process):
    killed_at = run.ended_at + KILL_WAIT
    return not process.crashed and process.troubles.touch(killed_at - 1, killed_at - 0.001)


def _time_without(upsets, start, end):
    spans, free = sorted(span for each in upsets for span in each.spans), 0
    for begun, ended in (*spans, (end, end)):
        free, start = free + max(min(begun, end) - start, 0), max(start, ended)
    return free


# An attempt that should have been ended. The check is made again once the seconds have passed.


@excuse(60, RECOVERY, "A hang or a failure is acted on late while the root cannot be written")
def root_cannot_be_written(seconds, history, execution):
    return _is_recent(seconds, history, history.disk.sick)


@excuse(60, RECOVERY, "The job's nodes must be able to send each other UDP.")
def no_udp(seconds, history, execution):
    return _is_recent(seconds, history, *execution.run.network.dropped.values())


@excuse(60, RECOVERY, "While the supervisor hangs, it enforces no timeout on its tasks")
def supervisor_hangs(seconds, history, execution):
    """Accept the same of the processes that take the place of one that has died."""
    others = () if execution.supervisor.alive else execution.run.successors
    return _is_recent(seconds, history, *(each.stalls for each in (execution.supervisor, *others)))


@excuse(65, RECOVERY, "a node that steps in for it needs Slurm to answer")
def nobody_can_step_in(seconds, history, execution):
    """Accept that a failure waits for a hung supervisor while the shim cannot make its pass."""
    shim = execution.shims[execution.culprit]
    is_older = shim.known_format < history.guarantees.ledgers[execution.job_id].format
    is_kept = shim.crashed or _is_recent(seconds, history, history.slurm.troubles, shim.stalls)
    return (is_older or is_kept) and _is_recent(seconds, history, execution.supervisor.stalls)


@excuse(60, RECOVERY, "Without a rule that retries `node-lost`, dunscaith trusts")
def loss_left_to_slurm(seconds, history, execution):
    """Accept a wait until Slurm has noticed a lost node, and for the seconds after that."""
    return not history.terms.leased and _is_loss_recent(seconds, history, execution.run)


@excuse(60, RECOVERY, "If no task outlives the supervisor's node, recovery waits")
def loss_unwitnessed(seconds, history, execution):
    """Accept the same wait where the supervisor is lost along with every task."""
    run = execution.run
    is_missed = any(
        node not in run.dead_nodes and shim.alive for node, shim in execution.shims.items()
    )
    return execution.supervisor.cut_off and not is_missed and _is_loss_recent(seconds, history, run)


def _is_loss_recent(seconds, history, run):
    """A controller that is down says nothing of a lost node, so the seconds follow its return."""
    lost_at = max(run.lost_at.values(), default=-math.inf)
    noticed_by = lost_at + history.slurm.node_timeout + seconds
    is_untold = run.lost_at and _is_recent(seconds, history, history.slurm.down)
    return history.world.time <= noticed_by or is_untold


def _is_recent(seconds, history, *upsets):
    now = history.world.time
    return any(each.touch(now - seconds, now) for each in upsets)


# A task that is alive at a time when it should not be.


@excuse(5, RECOVERY, "A first node that is cut off stops its attempt only when it reads")
def cut_off_cannot_read(seconds, history, execution, at):
    supervisor = execution.supervisor
    others = (each for each in execution.programs.values() if each.node != supervisor.node)
    if not supervisor.cut_off or any(_was_alive(each, at) for each in others):
        return False
    upsets = (history.disk.absent, supervisor.stalls)
    return supervisor.crashed or any(each.touch(at - seconds, at) for each in upsets)


def _was_alive(program, at):
    return program.alive or (program.died_at or -1) > at


# A cause that is not the true one. `truth` is the attempt's `Truth`.


@excuse(0.4, RECOVERY, "A stop signal that comes within 0.4 s after an exit 0")
def signal_just_after_exit(seconds, history, truth):
    execution = truth.execution
    at = execution.signalled_at
    return at is not None and min(at, execution.asked_at) <= execution.completed_at + seconds


@excuse(1, RECOVERY, "a command that finishes up to a second earlier counts as stopped")
def same_second_as_the_end(seconds, history, truth):
    execution, run = truth.execution, truth.execution.run
    times = (run.preempted_at, run.ended_at, *run.taken_out_at.values())
    is_close = any(at is not None and at <= execution.completed_at + seconds for at in times)
    return is_close and _may_lack_cgroups(history, truth)


@excuse(5, RECOVERY, "if Slurm forgets the job or takes a node out before a reconcile sees it")
def forgotten_without_cgroups(seconds, history, truth):
    """Accept it only if the supervisor could not report within the seconds."""
    run, decider, at = truth.execution.run, truth.decider, truth.execution.completed_at
    is_forgotten = run.ended_at is not None and run not in decider.in_queue
    is_forgotten |= any(node in run.taken_out_at for node in truth.execution.nodes)
    upsets = (truth.execution.supervisor.troubles, history.disk.sick, history.slurm.troubles)
    upsets += (*run.network.dropped.values(),)
    is_unreported = any(each.touch(at, at + seconds) for each in upsets)
    is_unreported |= any(lost_at <= at + seconds for lost_at in run.lost_at.values())
    return is_forgotten and is_unreported and _may_lack_cgroups(history, truth)


def _may_lack_cgroups(history, truth):
    span = (truth.execution.completed_at, history.world.time)
    findings = history.disk.get(history.paths.site("test"))[0] or b""
    is_unknown = b'"signals"' not in findings or history.disk.absent.touch(*span)
    is_unasked = is_unknown and history.slurm.troubles.touch(*span)
    return is_unasked or not history.slurm.cgroups


@excuse(5, RECOVERY, "A command whose node dies just as it succeeds runs again.")
def end_unheard(seconds, history, truth, at):
    """Accept that an end which no shim could file is lost with the node or its supervisor."""
    run, window = truth.execution.run, (at - NODE_TIMEOUT, at + seconds)
    upsets = (truth.execution.supervisor.troubles, *run.network.dropped.values())
    is_lost = any(lost_at <= at + seconds for lost_at in run.lost_at.values())
    return is_lost or any(each.touch(*window) for each in upsets)


@excuse(5, RECOVERY, "A note lasts only as long as Slurm remembers the job")
def note_not_kept(seconds, history, truth, at):
    """Accept that an end in an outage of the root is lost if Slurm could not keep it either."""
    run, decider, window = truth.execution.run, truth.decider, (at, at + seconds)
    if decider is truth.execution.supervisor or not history.disk.sick.touch(*window):
        return False
    is_over = run.ended_at is not None and run.ended_at <= at + seconds
    is_shown = run in decider.in_queue or run in decider.in_accounts
    is_untold = is_over or history.slurm.troubles.touch(*window) or "Owner" in run.job.note
    return is_untold or not is_shown


@excuse(60, RECOVERY, "a survivor that fails or stalls first can be taken for `non-zero-exit`")
def survivor_blamed(seconds, history, truth):
    """Accept it only for a survivor that died within the seconds after the loss."""
    execution, run = truth.execution, truth.execution.run
    if not run.lost_at:
        return False
    first, last = min(run.lost_at.values()), max(run.lost_at.values())
    survivors = (each for each in execution.programs.values() if each.died_at is not None)
    died = [each for each in survivors if first < each.died_at <= last + seconds]
    is_broken = truth.is_withheld and any(each.text for each in died)
    return is_broken or (died and history.terms.stalls)


@excuse(1, RECOVERY, "Slurm's reason for ending the second can be taken for the first's")
def runs_not_parted(seconds, history, later):
    """Accept it only if the later run started within the seconds of an outage of the root."""
    return history.disk.sick.touch(later.started_at - seconds, later.started_at)


# A cancel that a rule undoes.


@excuse(1, RECOVERY, "An administrator's `scancel` in the same second as a preemption, or the next")
def cancel_passes_for_preemption(seconds, history, run):
    times = (run.preempted_at, run.ended_at)
    return None not in times and int(run.ended_at) - int(run.preempted_at) <= seconds


@excuse(1, RECOVERY, "A `scancel` in the instant before dunscaith's own requeue is undone.")
def cancel_after_the_look(seconds, history, process, at):
    """Accept it within the seconds for which the process has run since it asked Slurm."""
    has_run = _time_without([process.stalls], process.looked_at, history.world.time)
    return at >= process.looked_at and has_run <= seconds


# What is left undone.


@excuse(
    1,
    RECOVERY,
    "`cancel` fails, and stops nothing, while the root is away or Slurm does not answer",
)
def cancel_cannot_reach(seconds, history, since):
    """Accept that `cancel` fails if the root was away, or Slurm failed, while it ran."""
    span = (since - seconds, history.world.time)
    return history.disk.absent.touch(*span) or history.slurm.troubles.touch(*span)


@excuse(600, RECOVERY, "That waits while no unfinished job's saved environment can reach Slurm.")
def held_twin_out_of_sight(seconds, history, job):
    """Accept a held twin in the queue, until the seconds after the stale way has been mended."""
    return job.request.held and history.neighbour and not history.guarantees.is_recorded(job)


# The one fault that is withheld, and not excused afterwards.


@excuse(400, RECOVERY, "dunscaith trusts Slurm's report that a job's processes are gone.")
def no_lease_no_cut(seconds, history):
    """Power a node off at once, which would otherwise be cut off and run on for the seconds."""
    return not history.terms.leased
