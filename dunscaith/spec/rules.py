"""The recovery policy: which action follows which cause."""

from datetime import timedelta
from functools import partial
from typing import Annotated

from pydantic import BeforeValidator, Field, StrictInt, ValidationInfo, field_validator

from dunscaith.spec.duration import Duration
from dunscaith.spec.model import NOT_EMPTY, Model
from dunscaith.spec.spelling import one_of
from dunscaith.spec.words import Action, Cause

_CAUSES = tuple(Cause)


def _cause(word: object) -> str:
    if word in ("none", "duplicate"):
        raise ValueError("remove it, since it cannot end an attempt that recovery could act on")
    return one_of(word, _CAUSES)


class Rule(Model):
    on: Annotated[tuple[Annotated[Cause, BeforeValidator(_cause)], ...], NOT_EMPTY] = Field(
        description="the causes that the rule covers, such as [preempted, node-lost]",
        json_schema_extra={"minItems": 1},
    )
    action: Annotated[Action, BeforeValidator(partial(one_of, words=tuple(Action)))] = Field(
        description=f"one of {', '.join(Action)}"
    )
    budget: StrictInt | None = Field(default=None, validate_default=True)
    hold_for: Duration | None = Field(default=None, alias="for")

    @field_validator("budget")
    @classmethod
    def _budget_suits_action(cls, budget: int | None, info: ValidationInfo) -> int | None:
        action: Action | None = info.data.get("action")
        if action and action.has_budget and (budget is None or budget < 1):
            raise ValueError(f"say how many times to {action}, at least 1")
        if action and not action.has_budget and budget is not None:
            raise ValueError(f"remove it, since {action} has no budget")
        return budget

    @field_validator("hold_for")
    @classmethod
    def _deadline_needs_hold(
        cls, deadline: timedelta | None, info: ValidationInfo
    ) -> timedelta | None:
        if deadline is not None and info.data.get("action", Action.HOLD) is not Action.HOLD:
            raise ValueError("remove it, since only hold has a deadline")
        return deadline or None


class Recovery(Model):
    rules: tuple[Rule, ...] = ()
