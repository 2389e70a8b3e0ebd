"""The job file's top level, and the job that it describes together with the settings."""

import re
from collections.abc import Callable, Mapping
from dataclasses import field, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, NamedTuple, Self

from pydantic import AfterValidator, Field

from dunscaith.frozen import frozen
from dunscaith.spec.duration import Duration
from dunscaith.spec.extensions import Resilience
from dunscaith.spec.launch import Launch, Role
from dunscaith.spec.launchers.plan import LaunchPlan
from dunscaith.spec.model import (
    NOT_EMPTY,
    NOTHING_IS_NONE,
    Argv,
    Count,
    Model,
    PositiveCount,
    Text,
    matching,
)
from dunscaith.spec.resources import Resources
from dunscaith.spec.rules import Recovery
from dunscaith.spec.server import Server
from dunscaith.spec.variables import Variables

if TYPE_CHECKING:  # a supervisor loads nothing that reads job files
    from dunscaith.spec.source import Source
    from dunscaith.spec.template import Template

_PLACE = r"/[^\u0000]*|s3://[A-Za-z0-9._-]+(/[^?#\u0000-\u001f]*)?"


def _checkpoint(place: str) -> str:
    if place.startswith("/"):
        return place
    if not place.startswith("s3://"):
        raise ValueError("write an absolute path or an s3://bucket/prefix URL")
    bucket, _, prefix = place.removeprefix("s3://").partition("/")
    if "@" in bucket or ":" in bucket:
        raise ValueError("write s3://bucket/prefix, with no credentials and no port")
    if "?" in place or "#" in place:
        raise ValueError("write s3://bucket/prefix, with no query and no fragment")
    if not re.fullmatch(r"[A-Za-z0-9._-]+", bucket) or not prefix.isprintable():
        raise ValueError("write s3://bucket/prefix, with a bucket's name and no control characters")
    return place


class JobFile(Model):
    name: Annotated[Text | None, NOTHING_IS_NONE] = None
    command: Annotated[Argv, NOT_EMPTY] = Field(
        description="the program and its arguments, such as [python, train.py]",
        json_schema_extra={"minItems": 1},
    )
    env: Variables = Field(default={}, repr=False)
    work_dir: Annotated[Text | None, NOTHING_IS_NONE] = None
    nodes: PositiveCount = Field(description="how many nodes to run on, at least 1")
    gpus_per_node: Count = 0
    procs_per_node: Count = 0
    time_limit: Duration = timedelta(0)
    checkpoint: Annotated[Text, AfterValidator(_checkpoint), matching(_PLACE)] | None = None
    recovery: Recovery = Field(default_factory=Recovery)


class MemberSpec(NamedTuple):
    params: Mapping[str, str]
    job: "Job"
    # With `--after-each`, the index of the earlier sweep's member that this one waits for.
    counterpart: int | None = None


class Script(NamedTuple):
    """A batch script that was submitted in place of a job file."""

    text: str
    # Its absolute path, or "" for standard input.
    path: str

    @property
    def interpreter(self) -> list[str]:
        """The program of its first line, and that program's one argument if it has any."""
        return self.text.partition("\n")[0][2:].strip().split(None, 1)


@frozen
class SweepSpec:
    members: tuple[MemberSpec, ...] = field(repr=False)
    max_running: int
    max_failed: int | None
    pack: bool | None = None
    after_each: str | None = None
    # None if the members were not made from one file.
    template: "Template | None" = field(default=None, repr=False, compare=False)


@frozen
class Job:
    """A job file combined with the settings. Each extension overrides the settings' key by key."""

    file: JobFile
    launch: Launch
    resilience: Resilience
    options: Mapping[str, Model]
    plan: LaunchPlan
    # The file's `name`, or else its base name.
    name: str
    resources: Resources = field(default_factory=Resources)
    # Each role has the job's command, GPUs and image filled in where it names none.
    roles: tuple[tuple[Role, LaunchPlan], ...] = ()
    server: Server | None = None
    # True for a manifest of kind box or dev, whose command never ends by itself.
    stays_up: bool = False
    # How many of the first rules the user did not write. A flaw in those is only a warning.
    implied_rules: int = 0
    script: Script | None = field(default=None, repr=False)
    # The files that its secrets came from, which a snapshot leaves out.
    secret_files: tuple[str, ...] = field(default=(), compare=False)
    # What its file said, unless that cannot be read a second time.
    source: "Source | None" = field(default=None, repr=False, compare=False)
    # If this is set, the other fields except `name` are those of the sweep's first member.
    sweep: SweepSpec | None = None

    def __repr__(self) -> str:
        members = f", members={len(self.sweep.members)}" if self.sweep else ""
        command = list(self.file.command)
        return f"Job(name={self.name!r}, command={command}, nodes={self.file.nodes}{members})"

    def changed(self, change: Callable[["Job"], "Job"]) -> "Job":
        """Return the job after a change, which is made to each of a sweep's members too."""
        if self.sweep is None:
            return change(self)
        members = tuple(each._replace(job=change(each.job)) for each in self.sweep.members)
        return replace(change(self), sweep=replace(self.sweep, members=members))

    def read_from(self, path: str) -> Self:
        """Return the job with `secret_files` set, given the path of its own job file."""
        launch, notify = self.launch, self.resilience.notify
        has_secret = launch.secrets or launch.outputs_s3 or (notify and notify.urls)
        own = "/dev/stdin" if path == "-" else path
        files = (launch.secrets_file, own if has_secret else None)
        return replace(self, secret_files=tuple(filter(None, files)))
