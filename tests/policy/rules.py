"""Policies from a few words."""

from dunscaith.policy.rules import Policy, Resilience, Rule
from tests.cluster.researcher import rule


def policy(*rules, **resilience):
    """Build a policy. Each rule is given as its causes and then its action, or in full."""
    written = (rule(*each.rsplit(" ", 1)) if isinstance(each, str) else each for each in rules)
    return Policy(tuple(map(Rule.model_validate, written)), Resilience.model_validate(resilience))
