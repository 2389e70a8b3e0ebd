"""Decides what follows an attempt, from its cause, the job's rules and the job's history."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from datetime import timedelta
from math import ceil

from dunscaith.frozen import frozen
from dunscaith.policy.evidence import Actor, Ending
from dunscaith.policy.fact import Stored
from dunscaith.policy.nodes import CRASHES
from dunscaith.policy.rules import Policy
from dunscaith.policy.table import is_possible
from dunscaith.spec.words import Action, Cause, State

SHORT_LIFE = timedelta(minutes=1)
LONGEST_DELAY = 300
LONGEST_IDLE_DELAY = 30
ADMINISTRATORS_HOLD = "an administrator held it, which is never undone"
CHAINED = "the script has submitted itself, so that job carries on and this one does not"
OWN_NODE = "it had only a share of its node's memory, so it gets a node to itself"
# The rules decide these causes even if the owner has asked for the next attempt. A cancel must
# stand, and only a rule's lease makes sure that the tasks of a silent node are dead.
LEFT_TO_RULES = frozenset({Cause.CANCELLED, Cause.NODE_LOST, Cause.UNKNOWN})


@frozen
class History:
    """The job so far, including the attempt that has just ended."""

    # How often each rule has acted, by position.
    spent: Mapping[int, int] = field(default_factory=dict)
    # How long each attempt ran, oldest first.
    lifetimes: Sequence[timedelta] = ()
    memory: int | None = None
    # attemptsWithoutProgress attempts in a row have saved nothing.
    stuck: bool = False


@frozen
class Situation:
    """What can be done now. An obstacle is the reason that an action is impossible."""

    restart_obstacle: str | None = None
    requeue_obstacle: str | None = None
    already_requeued: bool = False
    holder: Actor | None = None
    # How long the allocation can be kept for a person to look at a crash.
    debug_seconds: int = 0
    # The owner has asked for the next attempt.
    interrupted: bool = False
    # The same fault has already ended an earlier attempt, and was charged to its rule's budget.
    is_counted: bool = False
    # The command never exits by itself, so the time limit is its normal end, as a ttl is.
    stays_up: bool = False
    # The command may name its checkpoints by the scheduler's id, which only a requeue keeps.
    keeps_id: bool = False
    # The script has submitted itself as a new job, beside which another attempt would run.
    chained: bool = False
    # Why the attempt could not go on from an earlier one's save, which the next could not either.
    started_over: str = ""
    # Its pack gave it less memory than a job of its own would have had.
    shared_memory: bool = False


class Decision(Stored):
    """What follows an ending. `action` is what is done, which may be the rule's action widened."""

    state: State
    action: Action | None = None
    rule: int | None = None
    spends: bool = False
    # The scheduler has requeued the job by itself, so there is no call to make.
    done: bool = False
    delay_seconds: int = 0
    memory: int | None = None
    # The job has failed, and keeps its allocation for this long.
    kept_seconds: int = 0
    note: str = ""


def decide(ending: Ending, policy: Policy, history: History, situation: Situation) -> Decision:
    if ending.cause is None:
        return Decision(state=State.SUCCEEDED)
    if situation.chained:
        state = State.CANCELLED if ending.cause is Cause.CANCELLED else State.FAILED
        return Decision(state=state, note=CHAINED)
    if situation.started_over and ending.cause is not Cause.CANCELLED:
        return Decision(state=State.ESCALATED, action=Action.ESCALATE, note=situation.started_over)
    if situation.interrupted and ending.cause not in LEFT_TO_RULES:
        action, note = _feasible_action(Action.RESTART, True, 0, False, situation)
        return _free_retry(action, note, history, situation)
    if situation.shared_memory and ending.host_out_of_memory:
        return _free_retry(Action.RESUBMIT, OWN_NODE, history, situation)
    if situation.debug_seconds and ending.cause in CRASHES:
        note = "debug stops a job at its first crash"
        return Decision(state=State.FAILED, kept_seconds=situation.debug_seconds, note=note)
    position = _rule_position(ending, policy)
    if veto := _veto(ending, position, policy, history, situation):
        return Decision(state=State.ESCALATED, action=Action.ESCALATE, rule=position, note=veto)
    if position is None and _is_unexplained_rerun(ending, policy, history):
        note = "the scheduler requeued it without saying why, and no rule runs it again"
        return Decision(state=State.FAILED, note=note)
    if position is None:
        return _without_rule(ending.cause, history, situation)
    memory = _memory(ending, policy, history)
    match action := policy.rules[position].action:
        case Action.ESCALATE:
            return Decision(state=State.ESCALATED, action=action, rule=position)
        case Action.HOLD:
            return Decision(state=State.HELD, action=action, rule=position, memory=memory)
        case Action.RESTART | Action.REQUEUE | Action.RESUBMIT:
            delay = back_off(history.lifetimes)
            grown = memory != history.memory
            possible = is_possible(ending.cause, action, policy.resilience.spare_nodes)
            action, note = _feasible_action(action, possible, delay, grown, situation)
            return Decision(
                state=State.HELD if situation.holder else State.PENDING,
                action=action,
                rule=position,
                spends=not situation.is_counted,
                done=action is Action.REQUEUE and situation.already_requeued,
                delay_seconds=delay,
                memory=memory,
                note=note,
            )


def in_same_job(decision: Decision, reason: str) -> Decision:
    """Turn a resubmit into a requeue, at a site that refuses a new job for this reason."""
    note = f"requeued, since no new job can be submitted: {reason}"
    return decision.model_copy(update={"action": Action.REQUEUE, "note": note})


def back_off(lifetimes: Sequence[timedelta]) -> int:
    """Return the seconds to wait before the next attempt.

    There is no wait after the first attempt. The wait doubles with each short attempt in a row.
    """
    streak = 0
    for lifetime in lifetimes[1:]:
        streak = streak + 1 if lifetime < SHORT_LIFE else 0
    return min(1 << streak, LONGEST_DELAY) if streak else 0


def _free_retry(action: Action, note: str, history: History, situation: Situation) -> Decision:
    """Start the next attempt at once, with no rule, and spend no budget."""
    if situation.holder is Actor.ADMINISTRATOR:
        return Decision(state=State.ESCALATED, action=Action.ESCALATE, note=ADMINISTRATORS_HOLD)
    return Decision(
        state=State.HELD if situation.holder else State.PENDING,
        action=action,
        done=action is Action.REQUEUE and situation.already_requeued,
        memory=history.memory,
        note=note,
    )


def _rule_position(ending: Ending, policy: Policy) -> int | None:
    """Return the position of the rule that applies to an ending, if any does."""
    position = policy.position(ending.cause) if ending.cause else None
    if position is None and ending.cause is Cause.REQUEUED and ending.inferred:
        # The scheduler restarts a job only because a rule allowed it to, so that rule pays.
        actions = [rule.action for rule in policy.rules]
        if Action.REQUEUE in actions:
            return actions.index(Action.REQUEUE)
        # Where a requeue stands in for a new job, its cause is a lost node or a preemption.
        stood_for = map(policy.position, (Cause.NODE_LOST, Cause.PREEMPTED))
        return next((at for at in stood_for if at is not None and actions[at].has_budget), None)
    return position


def _veto(
    ending: Ending, position: int | None, policy: Policy, history: History, situation: Situation
) -> str | None:
    """Return the reason to escalate whatever the rule says, if there is one."""
    code = ending.failure.exit_code if ending.failure else None
    if ending.cause is Cause.NON_ZERO_EXIT and code in policy.resilience.fatal_exit_codes:
        return f"exit code {code} is one of fatalExitCodes"
    retries = ending.cause is Cause.REQUEUED
    if history.stuck and (
        retries if position is None else policy.rules[position].action.has_budget
    ):
        count = policy.resilience.attempts_without_progress
        attempts = "the attempt" if count == 1 else f"{count} attempts in a row"
        return f"no progress: {attempts} saved nothing new (attemptsWithoutProgress)"
    if position is None or (rule := policy.rules[position]).action is Action.ESCALATE:
        return None
    if ending.cause is Cause.CANCELLED and ending.actor is not Actor.USER:
        who = "an administrator" if ending.actor else "someone who may be an administrator"
        return f"{who} cancelled it, which is never undone"
    if situation.holder is Actor.ADMINISTRATOR:
        return ADMINISTRATORS_HOLD
    is_spent = rule.budget is not None and history.spent.get(position, 0) >= rule.budget
    if is_spent and not situation.is_counted:
        return f"the rule for {', '.join(rule.on)} has spent its budget of {rule.budget}"
    return None


def _is_unexplained_rerun(ending: Ending, policy: Policy, history: History) -> bool:
    """Tell whether a job that could be requeued only in place of a follow-up would run again."""
    has_run = any(history.lifetimes[-1:])
    return ending.cause is Cause.REQUEUED and ending.inferred and has_run and not policy.requeueable


def _without_rule(cause: Cause, history: History, situation: Situation) -> Decision:
    if cause is Cause.CANCELLED:
        return Decision(state=State.CANCELLED)
    if cause is Cause.TIME_LIMIT and situation.stays_up:
        return Decision(state=State.CANCELLED, note="it has reached its time limit")
    if cause is Cause.REQUEUED:
        return Decision(
            state=State.HELD if situation.holder else State.PENDING,
            action=Action.REQUEUE,
            done=True,
            memory=history.memory,
        )
    return Decision(state=State.FAILED, note=f"no rule covers {cause}")


def _memory(ending: Ending, policy: Policy, history: History) -> int | None:
    """Return the next attempt's memory, grown after a host out-of-memory if growMemory is set."""
    growth, memory = policy.resilience.grow_memory, history.memory
    if growth is None or memory is None or not ending.host_out_of_memory:
        return memory
    return max(memory, min(ceil(memory * growth.factor), growth.max))


def _feasible_action(
    action: Action, possible: bool, delay: int, grown: bool, situation: Situation
) -> tuple[Action, str]:
    """Return the action that can carry out a retry, and why it differs from the rule's action."""
    obstacle = None
    if grown:
        obstacle = "more memory needs a new allocation"
    elif situation.already_requeued:
        return Action.REQUEUE, "the scheduler had already requeued it"
    elif not possible:
        obstacle = f"{action} cannot follow this cause"
    elif situation.holder:
        obstacle = "the next attempt is held"
    elif delay > LONGEST_IDLE_DELAY:
        obstacle = f"the back-off of {delay}s is spent in the queue"
    elif action is Action.RESTART:
        obstacle = situation.restart_obstacle
    elif action is Action.REQUEUE:
        obstacle = situation.requeue_obstacle
    if obstacle is None or action is Action.RESUBMIT:
        return action, ""
    can_requeue = not (grown or situation.holder or situation.requeue_obstacle)
    if situation.keeps_id and can_requeue:
        return (
            Action.REQUEUE,
            "" if action is Action.REQUEUE else f"{action} became requeue: {obstacle}",
        )
    return Action.RESUBMIT, f"{action} became resubmit: {obstacle}"
