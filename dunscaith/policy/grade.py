"""Grades each of a job's rules against what a cluster can do."""

from collections.abc import Iterator
from enum import StrEnum

from dunscaith.frozen import frozen
from dunscaith.policy.custody import FORBIDDEN, Site
from dunscaith.policy.rules import UNSUPERVISED, Policy, Rule
from dunscaith.policy.table import POSSIBLE, is_possible
from dunscaith.spec.words import Action, Cause

# These causes end no run, so neither a supervisor nor a follow-up job is there to see them.
QUIET = frozenset({Cause.HELD, Cause.RELEASED, Cause.NO_CAPACITY})
WATCHER_REMEDY = "run `dunscaith cron install`"


class Grade(StrEnum):
    ENFORCED = "enforced"
    UNENFORCED = "unenforced"
    UNVERIFIED = "unverified"


@frozen
class Capabilities:
    accounting: bool = True
    memory_enforced: bool = True
    never: frozenset[Cause] = frozenset()
    watcher: bool = False
    submit_from_compute: bool = True
    # Why no follow-up job can be queued here, if none can.
    follow_up_obstacle: str | None = None
    # Where no new job can be submitted, the scheduler can requeue the existing job instead.
    same_job: bool = False
    # Why a job cannot go on in its allocation without its first node, if it cannot.
    takeover_obstacle: str | None = None

    @property
    def site(self) -> Site:
        """The same facts, as `custody.custodian` takes them."""
        return Site(
            has_watcher=self.watcher,
            allows_follow_up=self.follow_up_obstacle is None,
            limit=None if self.submit_from_compute else FORBIDDEN,
            allows_requeue=self.same_job,
        )


@frozen
class Flaw:
    grade: Grade
    reason: str
    remedy: str


@frozen
class Grading:
    position: int
    rule: Rule
    flaws: tuple[Flaw, ...]
    # What each of the rule's causes leads to on this cluster.
    becomes: tuple[tuple[Cause, str], ...]

    @property
    def grade(self) -> Grade:
        return self.flaws[0].grade if self.flaws else Grade.ENFORCED


def grade(policy: Policy, capabilities: Capabilities) -> tuple[Grading, ...]:
    return tuple(
        Grading(
            position,
            rule,
            (*_unenforced(rule, policy, capabilities), *_unverified(rule, capabilities)),
            tuple((cause, _becomes(cause, rule, policy)) for cause in rule.on),
        )
        for position, rule in enumerate(policy.rules)
    )


def _unenforced(rule: Rule, policy: Policy, here: Capabilities) -> Iterator[Flaw]:
    if here.takeover_obstacle and policy.takes_over and Cause.NODE_LOST in rule.on:
        reason = f"restart cannot follow the loss of the first node: {here.takeover_obstacle}"
        yield Flaw(Grade.UNENFORCED, reason, "use resubmit")
    for cause in rule.on:
        if is_possible(cause, rule.action, policy.resilience.spare_nodes):
            continue
        if rule.action in POSSIBLE[cause]:
            reason = f"{rule.action} after {cause} needs a spare node"
            yield Flaw(Grade.UNENFORCED, reason, "set resilience's spareNodes, or use resubmit")
        else:
            others = " or ".join(action for action in Action if action in POSSIBLE[cause])
            yield Flaw(Grade.UNENFORCED, f"{rule.action} cannot follow {cause}", f"use {others}")


def _unverified(rule: Rule, here: Capabilities) -> Iterator[Flaw]:
    if absent := [cause for cause in rule.on if cause in here.never]:
        reason = f"this scheduler never reports {' or '.join(absent)}"
        yield Flaw(Grade.UNVERIFIED, reason, "leave that out of the rule")
    if Cause.OUT_OF_MEMORY in rule.on and not here.memory_enforced:
        reason = "this cluster does not enforce memory limits, so it never reports out-of-memory"
        yield Flaw(Grade.UNVERIFIED, reason, "cover non-zero-exit instead")
    if Cause.CANCELLED in rule.on and rule.action is not Action.ESCALATE and not here.accounting:
        reason = "without accounting your cancel looks like an administrator's, which escalates"
        yield Flaw(Grade.UNVERIFIED, reason, "use escalate")
    if not here.watcher:
        for reason in _unwatched(rule, here):
            yield Flaw(Grade.UNVERIFIED, reason, WATCHER_REMEDY)


def _unwatched(rule: Rule, here: Capabilities) -> Iterator[str]:
    """Yield each reason why a rule needs a watcher at this site."""
    for cause in rule.on:
        if cause in QUIET - here.never:
            yield f"nobody is watching the queue to see {cause}"
        elif cause is Cause.NODE_LOST and here.same_job:
            continue  # the scheduler requeues it, and its next supervisor sees why
        elif cause in UNSUPERVISED and here.follow_up_obstacle:
            yield f"nobody is left to see {cause}: {here.follow_up_obstacle}"
    if rule.hold_for is not None:
        yield "nobody is watching to see the hold's deadline pass"
    if rule.action in (Action.RESUBMIT, Action.HOLD) and not (
        here.submit_from_compute or here.same_job
    ):
        yield "this site allows no submitting from a compute node"


def _becomes(cause: Cause, rule: Rule, policy: Policy) -> str:
    """Describe what a rule really does after one of its causes."""
    if not is_possible(cause, rule.action, policy.resilience.spare_nodes):
        return "only recorded" if cause in (Cause.HELD, Cause.RELEASED) else Action.RESUBMIT
    if rule.action.has_budget and cause is Cause.OUT_OF_MEMORY and policy.resilience.grow_memory:
        return "resubmit with more memory"
    return rule.action
