"""The `resilience` extension: how a job is kept running."""

from datetime import timedelta
from functools import partial
from signal import Signals
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    WithJsonSchema,
    model_validator,
)

from dunscaith.spec.duration import Duration, format_duration
from dunscaith.spec.model import (
    NOT_EMPTY,
    NOTHING_IS_NONE,
    Argv,
    Count,
    Line,
    Model,
    PositiveCount,
)
from dunscaith.spec.size import Mebibytes
from dunscaith.spec.spelling import one_of
from dunscaith.spec.words import IDLE, NO_SIGNAL, State


class GrowMemory(Model):
    factor: StrictFloat = Field(
        gt=1, allow_inf_nan=False, description="what to multiply the memory by, such as 1.5"
    )
    max: Mebibytes = Field(description="the most memory to ask for, such as 480G")


def _url(text: str) -> str:
    if "://" not in text:
        raise ValueError("write an Apprise URL, which has the form service://address")
    return text


_Topic = Annotated[State | Literal["idle"], BeforeValidator(partial(one_of, words=(*State, IDLE)))]


class Notify(Model):
    on: Annotated[tuple[_Topic, ...], NOT_EMPTY] = Field(
        default=(State.HELD, State.FAILED, State.ESCALATED), json_schema_extra={"minItems": 1}
    )
    command: Argv = ()
    urls: tuple[Annotated[Line, AfterValidator(_url)], ...] = Field(default=(), repr=False)

    @model_validator(mode="after")
    def _has_recipient(self) -> Self:
        if not self.command and not self.urls:
            raise ValueError("give it a command, urls or both")
        return self


_STOP_SIGNALS = [*sorted(Signals.__members__.keys() - {"SIGKILL", "SIGSTOP"}), NO_SIGNAL]


def _catchable_signal(name: object) -> object:
    if name in ("SIGKILL", "SIGSTOP"):
        raise ValueError("name a signal that a program can catch, such as SIGUSR1")
    if name not in _STOP_SIGNALS:
        raise ValueError("write a signal's full name, such as SIGUSR1 or SIGTERM, or none")
    return name


_SIGNALS = WithJsonSchema({"enum": _STOP_SIGNALS})


def _at_least(minimum: timedelta, duration: timedelta) -> timedelta:
    if duration < minimum:
        raise ValueError(f"write a duration of at least {format_duration(minimum)}")
    return duration


_Grace = Annotated[Duration, AfterValidator(partial(_at_least, timedelta(seconds=1)))]
_NodeTimeout = Annotated[Duration, AfterValidator(partial(_at_least, timedelta(seconds=2)))]


def _off_is_zero(value: object) -> object:
    return "0s" if value in ("off", "never", "none", 0) else value


_SaveEvery = Annotated[
    Duration,
    BeforeValidator(_off_is_zero),
    WithJsonSchema({"anyOf": [{"type": "string"}, {"enum": [False, 0]}]}),
]


def _module(name: str) -> str:
    if not all(map(str.isidentifier, name.split("."))):
        raise ValueError("write a module's name as import takes it, such as torch._dynamo")
    return name


class Resilience(Model):
    stop_signal: Annotated[str, BeforeValidator(_catchable_signal), _SIGNALS] | None = None
    grace: _Grace | None = None
    stall_after: Annotated[Duration | None, NOTHING_IS_NONE] = None
    idle_after: Annotated[Duration | None, NOTHING_IS_NONE] = None
    spare_nodes: Count = 0
    node_timeout: _NodeTimeout = timedelta(seconds=20)
    health_check: Argv = ()
    grow_memory: GrowMemory | None = None
    fatal_exit_codes: tuple[Annotated[StrictInt, Field(ge=1, le=255)], ...] = ()
    notify: Notify | None = None
    require_done: StrictBool = False
    attempts_without_progress: PositiveCount | None = None
    preload: tuple[Annotated[Line, AfterValidator(_module)], ...] = ()
    hooks: StrictBool = True
    resume_args: tuple[Line, ...] = ()
    rescue: StrictBool | None = None
    save_every: _SaveEvery | None = None
