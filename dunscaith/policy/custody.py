"""Decide who looks after a job once the present process is gone.

A supervisor cannot act on the loss of its own node, and a job that waits for others has no process
at all. So somebody else has to make the next pass. `submit` asks who that will be, in order to
grade the rules and to warn, and each pass asks in order to arrange it.
"""

from enum import Enum, Flag, auto

from dunscaith.frozen import frozen
from dunscaith.policy.rules import HALF_SUPERVISED, UNSUPERVISED, Policy


class Duty(Flag):
    """What a later pass may have to do for a job."""

    NONE = 0
    # Apply a rule whose cause can end the supervisor too.
    RECOVER = auto()
    # Send a notification or an upload.
    DELIVER = auto()
    # Submit a job that waits outside the queue, for other jobs or for a slot in its sweep.
    START = auto()
    # Repeat what the last pass could not finish.
    RETRY = auto()


class Custodian(Enum):
    """Who makes the next pass, in order of preference."""

    UNNEEDED = auto()
    # The cron entry on a login node.
    WATCHER = auto()
    FOLLOW_UP = auto()
    # The scheduler requeues the job when its node fails, and its next supervisor makes the pass.
    REQUEUE = auto()
    # Nothing happens until somebody runs `dunscaith reconcile` or `wait`.
    OWNER = auto()


@frozen
class SubmitLimit:
    """A rule of the site that keeps this host from submitting a valid job."""

    reason: str
    # The user has as many jobs as they may, so the limit lifts when one of them ends.
    is_count: bool = False


FORBIDDEN = SubmitLimit("the settings allow no submitting from a compute node")


@frozen
class Site:
    """What a cluster allows, as far as the caller knows. The defaults are the usual case."""

    # Finding the watcher costs a read of the root, so a pass leaves this False and looks last.
    has_watcher: bool = False
    # False if the settings forbid follow-up jobs, or if the scheduler has refused this job's.
    allows_follow_up: bool = True
    # The limit on submitting from a compute node.
    limit: SubmitLimit | None = None
    allows_requeue: bool = True

    @property
    def is_full(self) -> bool:
        """Whether a job can be submitted only after another has ended."""
        return self.limit is not None and self.limit.is_count

    @property
    def never_submits(self) -> bool:
        """Whether a compute node cannot submit, however long it waits."""
        return self.limit is not None and not self.limit.is_count

    @property
    def takes_follow_up(self) -> bool:
        return self.allows_follow_up and self.limit is None


def duties(
    policy: Policy,
    *,
    has_deliveries: bool = False,
    is_deferred: bool = False,
    is_finished: bool = False,
    needs_retry: bool = False,
) -> Duty:
    """Return what may have to be done for a job after the present process has gone.

    `is_deferred` says that the job is to wait outside the queue. `needs_retry` says that the
    process is leaving with work undone, which is all that a finished job can still need.
    """
    found = Duty.NONE
    if needs_retry and (policy.rules or has_deliveries):
        found |= Duty.RETRY
    if is_finished:
        return found
    if policy.covered & (UNSUPERVISED | HALF_SUPERVISED):
        found |= Duty.RECOVER
    if has_deliveries:
        found |= Duty.DELIVER
    if is_deferred:
        found |= Duty.START
    return found


def custodian(owed: Duty, site: Site) -> Custodian:
    """Choose who makes the pass that performs these duties.

    A requeue takes whole nodes, so it is not worth a delivery or a retry. It can start a waiting
    job only if the requeued supervisor is able to submit one.
    """
    if not owed:
        return Custodian.UNNEEDED
    if site.has_watcher:
        return Custodian.WATCHER
    if site.takes_follow_up:
        return Custodian.FOLLOW_UP
    requeue_helps = Duty.RECOVER in owed or (Duty.START in owed and not site.never_submits)
    return Custodian.REQUEUE if site.allows_requeue and requeue_helps else Custodian.OWNER


def can_rely_on_follow_up(site: Site, *, is_queued: bool, is_blocked: bool) -> bool:
    """Tell whether a starting supervisor can count on a follow-up job, or must allow a requeue.

    `is_queued` says that one has been submitted, and `is_blocked` that it can never start. One
    that is not queued yet counts too, unless the user has reached their number of jobs. Where no
    compute node submits, even one that starts could not queue the next attempt.
    """
    return not (is_blocked or site.never_submits or (site.is_full and not is_queued))


def must_stay(site: Site, *, is_refused: bool, is_followed: bool) -> bool:
    """Tell whether a supervisor has to stay until it has queued the next attempt.

    It need not if a follow-up job will do that, or if trying again would change nothing.
    """
    return not (site.has_watcher or is_followed or is_refused or site.never_submits)
