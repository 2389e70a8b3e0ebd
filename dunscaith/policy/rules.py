"""A job's rules, and what follows from them before anything goes wrong."""

from dataclasses import dataclass

from dunscaith.spec.extensions import Resilience
from dunscaith.spec.rules import Rule
from dunscaith.spec.words import Action, Cause

# The supervisor never outlives these, so someone else has to see them.
UNSUPERVISED = frozenset({Cause.NODE_LOST, Cause.CANCELLED, Cause.UNKNOWN})
# The supervisor usually sees these, but they can also strike before it starts or as it is killed.
HALF_SUPERVISED = frozenset({Cause.PREEMPTED, Cause.LAUNCH_FAILED, Cause.TIME_LIMIT})


@dataclass(frozen=True)
class Policy:
    rules: tuple[Rule, ...]
    resilience: Resilience

    def position(self, cause: Cause) -> int | None:
        """The position of the rule that covers this cause."""
        return next((i for i, rule in enumerate(self.rules) if cause in rule.on), None)

    @property
    def requeueable(self) -> bool:
        """Whether the scheduler may put the job back in its queue."""
        return any(
            rule.action is Action.REQUEUE or Cause.REQUEUED in rule.on for rule in self.rules
        )

    @property
    def leased(self) -> bool:
        """Whether another attempt can follow a lost node, whose tasks must then be dead."""
        position = self.position(Cause.NODE_LOST)
        return position is not None and self.rules[position].action is not Action.ESCALATE

    @property
    def wants_follow_up(self) -> bool:
        causes = {cause for rule in self.rules for cause in rule.on}
        return bool(causes & (UNSUPERVISED | HALF_SUPERVISED))
